//! Reaching a monitor through a gateway.

use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use http::Uri;
use socket2::{SockRef, Socket, TcpKeepalive};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

const CONNECT_LIMIT: Duration = Duration::from_secs(30);
/// Finds a gateway that has vanished, and keeps the routers on the way from forgetting a long call.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));

/// A gateway's URL, and a key for it.
pub struct Gateway {
    url: Uri,
    key: String,
    tls: Option<TlsConnector>,
}

impl Gateway {
    /// Checks the form of both. For `https`, the system's roots are trusted.
    pub fn new(url: &str, key: &str) -> io::Result<Self> {
        let wrong = |what: &str| io::Error::new(io::ErrorKind::InvalidInput, what);
        let not_a_url = || wrong("a gateway's URL is like https://host or http://host:7780");
        let url: Uri = url.trim().parse().map_err(|_| not_a_url())?;
        let has_user = url.authority().is_some_and(|it| it.as_str().contains('@'));
        let tls = match url.scheme_str() {
            _ if has_user || url.query().is_some() => return Err(not_a_url()),
            Some("http") => None,
            Some("https") => Some(connector().map_err(io::Error::other)?),
            _ => return Err(not_a_url()),
        };
        let key = key.trim();
        if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(wrong("the API key has a character that no key has"));
        }
        Ok(Self { url, key: key.into(), tls })
    }

    pub(crate) fn head(&self, method: &str, path: &str) -> String {
        let prefix = self.url.path().trim_end_matches('/');
        let host = self.url.authority().map_or("", |authority| authority.as_str());
        let key = &self.key;
        format!(
            "{method} {prefix}{path} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {key}\r\n"
        )
    }

    pub(crate) fn connect(&self) -> io::Result<Socket> {
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let usual_port = if self.tls.is_some() { 443 } else { 80 };
        let mut connected = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in (host, self.url.port_u16().unwrap_or(usual_port)).to_socket_addrs()? {
            connected = connected.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_LIMIT));
        }
        let stream = connected?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        match &self.tls {
            Some(tls) => encrypt(tls, host, stream).map(Socket::from),
            None => Ok(stream.into()),
        }
    }
}

impl fmt::Display for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.url.to_string().trim_end_matches('/'))
    }
}

/// Leaves out the key.
impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn connector() -> Result<TlsConnector, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[allow(deprecated, reason = "the other provider is a far larger body of C to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into())
}

/// A plain socket whose bytes a thread carries over TLS, so that other threads can read it, write it
/// and hang it up at once.
fn encrypt(tls: &TlsConnector, host: &str, stream: TcpStream) -> io::Result<UnixStream> {
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    let (ours, theirs) = UnixStream::pair()?;
    stream.set_nonblocking(true)?;
    theirs.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mut plain, mut encrypted) = runtime.block_on(async {
        let handshake = tls.connect(name, tokio::net::TcpStream::from_std(stream)?);
        let encrypted = tokio::time::timeout(CONNECT_LIMIT, handshake).await??;
        io::Result::Ok((tokio::net::UnixStream::from_std(theirs)?, encrypted))
    })?;
    // However this ends, `ours` sees the connection close.
    let relay = move || runtime.block_on(tokio::io::copy_bidirectional(&mut plain, &mut encrypted));
    thread::Builder::new().name("tls".into()).spawn(relay)?;
    Ok(ours)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_and_a_key_are_taken_as_people_paste_them() {
        let gateway = Gateway::new(" http://[::1]:7780/coppice/\n", "e2b_0a\r\n").unwrap();
        let head = "GET /coppice/v1/images HTTP/1.1\r\nHost: [::1]:7780\r\nAuthorization: Bearer e2b_0a\r\n";
        assert_eq!(gateway.head("GET", "/v1/images"), head);
        assert_eq!(format!("{gateway:?}"), "http://[::1]:7780/coppice");
        for url in ["host:7780", "ftp://host", "http://me:secret@host", "http://host/?a"] {
            assert!(Gateway::new(url, "key").is_err(), "{url}");
        }
        assert!(Gateway::new("http://host", "a\r\nInjected: b").is_err());
    }
}
