//! The HTTP proxy that a company's hosts reach the Internet through.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

/// Each of its settings, so that both fit in a message.
const MAX_BYTES: usize = 8 << 10;

/// An HTTP proxy, which carries sandboxes' TCP connections to public hosts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Proxy {
    /// A name in lower case, or an address.
    pub host: String,
    /// Its port.
    pub port: u16,
    /// The hosts that are reached without it, as in `NO_PROXY`.
    pub exempt: String,
    /// For HTTP's basic scheme.
    credentials: Option<String>,
}

/// What is wrong with a [`Proxy`]'s settings. It does not repeat them, since they may hold a password.
#[derive(Debug, thiserror::Error)]
#[error(
    "a proxy is http://[USER:PASSWORD@]HOST[:PORT], and it and its exceptions have up to 8 KiB each"
)]
pub struct ProxyError;

impl Proxy {
    /// From `http://[USER:PASSWORD@]HOST[:PORT]`, and a list of hosts with commas between.
    pub fn new(url: &str, exempt: &str) -> Result<Self, ProxyError> {
        let fits = url.len().max(exempt.len()) <= MAX_BYTES && !exempt.contains(char::is_control);
        let is_http = |url: &Uri| url.scheme_str().is_none_or(|scheme| scheme == "http");
        let url = url.trim().parse().ok().filter(|url| fits && is_http(url)).ok_or(ProxyError)?;
        let authority = url.authority().filter(|it| !it.host().is_empty()).ok_or(ProxyError)?;
        let has_port = !authority.as_str().ends_with(authority.host());
        let encode =
            |(user, _)| BASE64_STANDARD.encode(percent_decode_str(user).collect::<Vec<_>>());
        Ok(Self {
            host: authority.host().trim_matches(['[', ']']).to_ascii_lowercase(),
            port: if has_port { authority.port_u16().ok_or(ProxyError)? } else { 80 },
            exempt: exempt.to_ascii_lowercase().replace(' ', ""),
            credentials: authority.as_str().rsplit_once('@').map(encode),
        })
    }

    /// What asks it for a tunnel to `HOST:PORT`.
    pub fn request(&self, to: &str) -> String {
        let mut request = format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n");
        request.extend(
            self.credentials.iter().map(|it| format!("Proxy-Authorization: Basic {it}\r\n")),
        );
        request + "\r\n"
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the proxy at {}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_read_as_curl_reads_it_or_is_refused() {
        let proxy = Proxy::new("HTTP://me:p%40ss@[FD00::1]:3128/", "").unwrap();
        assert_eq!((&*proxy.host, proxy.port), ("fd00::1", 3128));
        assert!(proxy.request("a:1").ends_with("Basic bWU6cEBzcw==\r\n\r\n"));
        assert_eq!(Proxy::new("proxy.example:8080", "").unwrap().port, 8080);
        for url in
            ["", "socks5://a:1", "https://a", "http://a:99999", "http://:1", "/a", "http://a\r\nb"]
        {
            assert!(Proxy::new(url, "").is_err(), "{url}");
        }
    }
}
