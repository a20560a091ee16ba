//! The two TLS connections of a relay, and the authority that the guest trusts.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{self, Poll};

use anyhow::{Context, Result, ensure};
use coppice_uplink::{Authority, HOST_NAME};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::server::Acceptor;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

const HTTP_1: &[u8] = b"http/1.1";
/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 22;

/// Whether a client's first bytes ask that host for TLS in which it can speak HTTP/1.1. `None` if they
/// are too few to tell.
pub fn is_https_to(name: &str, mut start: &[u8]) -> Option<bool> {
    if *start.first()? != HANDSHAKE {
        return Some(false);
    }
    let mut acceptor = Acceptor::default();
    while !start.is_empty() {
        let Ok(_) = acceptor.read_tls(&mut start) else { return Some(false) };
        let Ok(accepted) = acceptor.accept() else { return Some(false) };
        if let Some(accepted) = accepted {
            let hello = accepted.client_hello();
            let is_http = hello.alpn().is_none_or(|mut offers| offers.any(|it| it == HTTP_1));
            let asked = hello.server_name();
            return Some(is_http && asked.is_some_and(|asked| asked.eq_ignore_ascii_case(name)));
        }
    }
    None
}

pub fn new_authority() -> Result<Authority> {
    let key = KeyPair::generate()?;
    let certificate = authority_parameters().self_signed(&key)?.pem();
    Ok(Authority { certificate, key: key.serialize_pem() })
}

/// Stored guests trust a certificate with this name, so it must never change.
fn authority_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = common_name("Coppice secrets");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

fn common_name(text: &str) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    name.push(DnType::CommonName, text);
    name
}

/// What answers the guest as the host `name`.
pub fn acceptor(authority: &Authority, name: &str) -> Result<TlsAcceptor> {
    let issuer = Issuer::new(authority_parameters(), KeyPair::from_pem(&authority.key)?);
    let mut parameters = CertificateParams::new([name.into()])?;
    parameters.distinguished_name = common_name("A host of secrets");
    parameters.not_before = OffsetDateTime::now_utc() - Duration::days(7);
    parameters.not_after = OffsetDateTime::now_utc() + Duration::days(7);
    parameters.is_ca = IsCa::ExplicitNoCa;
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    parameters.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    let chain = vec![parameters.signed_by(&key, &issuer)?.into()];
    let builder = ServerConfig::builder_with_provider(provider());
    let mut config = builder
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key.into())?;
    config.alpn_protocols = vec![HTTP_1.into()];
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

/// Fails unless the server's certificate is for `name`, and leads to `ca` or else to one that this host
/// trusts.
pub async fn connect(
    name: &str,
    ca: Option<&str>,
    socket: TcpStream,
) -> Result<impl AsyncRead + AsyncWrite + use<>> {
    static HOSTS_OWN: LazyLock<Arc<RootCertStore>> =
        LazyLock::new(|| roots(rustls_native_certs::load_native_certs().certs));
    let roots = match ca {
        Some(ca) => roots(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten()),
        None => HOSTS_OWN.clone(),
    };
    ensure!(!roots.is_empty(), "there is no certificate to check its own against");
    let builder = ClientConfig::builder_with_provider(provider());
    let mut config = builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![HTTP_1.into()];
    let name = ServerName::try_from(if name == HOST_NAME { "localhost" } else { name })?.to_owned();
    let connector = TlsConnector::from(Arc::new(config));
    let stream = connector.connect(name, socket).await.context("its TLS cannot be trusted")?;
    let (reader, writer) = tokio::io::split(stream);
    Ok(tokio::io::join(Lenient(reader), writer))
}

/// Many servers close without telling TLS, which clients let pass. HTTP still knows a short body.
struct Lenient<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for Lenient<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer).map(|read| match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            other => other,
        })
    }
}

#[allow(deprecated, reason = "the other provider is a far larger body of C to build")]
fn provider() -> Arc<CryptoProvider> {
    crypto::ring::default_provider().into()
}

fn roots(all: impl IntoIterator<Item = CertificateDer<'static>>) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(all);
    roots.into()
}
