//! How gateways and nodes prove to each other who they are.
//!
//! Each kind has one certificate from the fleet's own authority, for a name that is in no DNS.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig, crypto};
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub const NODE: &str = "node.coppice.internal";
pub const GATEWAY: &str = "gateway.coppice.internal";

pub struct Identity {
    pub acceptor: TlsAcceptor,
    pub connector: TlsConnector,
}

impl Identity {
    /// From `ca.crt`, `tls.crt` and `tls.key`, as a Secret has them.
    pub fn read(folder: &Path) -> Result<Self> {
        Self::build(folder).with_context(|| format!("cannot use the certificates in {folder:?}"))
    }

    fn build(folder: &Path) -> Result<Self> {
        let certificates = |name| -> Result<Vec<_>> {
            let all = CertificateDer::pem_file_iter(folder.join(name)).and_then(Iterator::collect);
            all.context(name)
        };
        let mut roots = RootCertStore::empty();
        certificates("ca.crt")?.into_iter().try_for_each(|root| roots.add(root))?;
        let roots = Arc::new(roots);
        let chain = certificates("tls.crt")?;
        let key = PrivateKeyDer::from_pem_file(folder.join("tls.key")).context("tls.key")?;

        #[allow(deprecated, reason = "the other provider is a far larger body of C to build")]
        let provider = Arc::new(crypto::ring::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(chain.clone(), key.clone_key())?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }
}
