//! What the network helper needs to put secrets in a guest's requests. `docs/secrets.md` has the rules.

use std::fmt;

use coppice_api::{ErrorKind, Result, SecretInfo, SecretRequest, bad_request};
use serde::{Deserialize, Serialize};

use crate::Policy;

/// These three keep a secret within one message.
const MAX_VALUE: usize = 8 << 10;
const MAX_HOSTS: usize = 32;
const MAX_CA: usize = 24 << 10;

/// A value, and where it may be sent.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Secret {
    /// It is fit for an HTTP header.
    pub value: String,
    /// Only names.
    pub hosts: Policy,
    /// The certificates, in PEM, that those hosts' must lead to, if not the host's own.
    pub ca: Option<String>,
}

/// What signs the certificates that a guest is shown in place of those of secrets' hosts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    /// In PEM.
    pub certificate: String,
    /// In PEM.
    pub key: String,
}

impl Secret {
    /// What a guest sends in place of the secret with this name.
    pub fn placeholder(name: &str) -> String {
        format!("coppice-secret-{name}-placeholder")
    }

    /// Describes it.
    pub fn info(&self, name: &str) -> SecretInfo {
        let hosts = self.hosts.entries().into_iter().map(String::from).collect();
        SecretInfo { name: name.into(), hosts, placeholder: Self::placeholder(name) }
    }
}

/// No error repeats the value.
impl TryFrom<SecretRequest> for Secret {
    type Error = coppice_api::Error;

    fn try_from(SecretRequest { value, hosts, ca }: SecretRequest) -> Result<Self> {
        // As `echo` or an editor leaves it.
        let value = value.trim_start_matches('\u{feff}').trim();
        if value.is_empty() || value.len() > MAX_VALUE || value.contains(char::is_control) {
            return Err(bad_request("a secret's value is one line, of up to 8 KiB"));
        }
        if !(1..=MAX_HOSTS).contains(&hosts.len()) {
            return Err(bad_request(format_args!("a secret has 1 to {MAX_HOSTS} hosts")));
        }
        let is_pem = |ca: &String| {
            ca.len() <= MAX_CA
                && ca.contains("-----BEGIN CERTIFICATE-----")
                && !ca.contains("KEY--")
        };
        if !ca.as_ref().is_none_or(is_pem) {
            return Err(bad_request("a secret's ca is up to 24 KiB of certificates, in PEM"));
        }
        let hosts = Policy::of_names(&hosts).map_err(|why| ErrorKind::BadRequest.caused_by(why))?;
        let ca = ca.map(|ca| ca.trim_start_matches('\u{feff}').into());
        Ok(Self { value: value.into(), hosts, ca })
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a secret for {:?}", self.hosts.entries())
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an authority")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(value: &str, host: &str) -> Result<Secret> {
        SecretRequest { value: value.into(), hosts: vec![host.into()], ca: None }.try_into()
    }

    #[test]
    fn a_value_is_one_line_however_it_was_saved_and_goes_only_to_names() {
        assert_eq!(secret("\u{feff}sk-1 2\r\n\n", "API.example.com:443").unwrap().value, "sk-1 2");
        for value in ["", "\n", "sk-1\r\nHost: other", &"x".repeat(MAX_VALUE + 1)] {
            let error = secret(value, "example.com").unwrap_err().to_string();
            assert!(error.contains("one line") && !error.contains("sk-1"), "{error}");
        }
        for host in ["*", "*:443", "10.0.0.1", "0.0.0.0/0", "public a.example", "https://a.example"]
        {
            assert!(secret("sk-1", host).is_err(), "{host}");
        }
    }
}
