//! `HOST[:PORT]/REPOSITORY[:TAG][@DIGEST]`, and the addresses that a registry sends us to.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use coppice_api::reference::{HUB, HUB_API, is_host};
use coppice_rootfs::Digest;
use ureq::http::Uri;

/// Every part is safe in an address.
#[derive(Debug, PartialEq)]
pub struct Reference {
    /// The scheme, host and port.
    pub origin: Uri,
    /// Its name there.
    pub repository: String,
    /// By default `latest`.
    pub tag: String,
    /// What its manifest must hash to.
    pub digest: Option<Digest>,
}

impl Reference {
    /// Loopback is plain HTTP, unless `https://` leads the text.
    pub fn parse(text: &str, plain_http: bool) -> Result<Self> {
        let secure = text.strip_prefix("https://");
        let text = secure.unwrap_or(text);
        let (text, digest) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let digest = digest.map(|text| Digest::try_from(text.to_owned())).transpose();
        let (host, rest) = text
            .split_once('/')
            .filter(|(host, _)| is_host(host))
            .filter(|(host, _)| !host.ends_with(':') && made_of(host, ".-:[]"))
            .context("name the registry too, as in HOST[:PORT]/REPOSITORY[:TAG]")?;
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let word = |word: &str| {
            made_of(word, "._-")
                && word.trim_matches(['.', '_', '-']) == word
                && word.to_ascii_lowercase() == word
        };
        ensure!(
            repository.split('/').all(word),
            "a repository is words of lower-case letters, digits, '.', '_' and '-', joined by '/'"
        );
        ensure!(
            made_of(tag, "._-") && tag.len() <= 128 && !tag.starts_with(['.', '-']),
            "a tag is up to 128 letters, digits, '.', '_' and '-', and starts with no '.' or '-'"
        );
        let host = if host == HUB { HUB_API } else { host };
        let at = |scheme| format!("{scheme}://{host}").parse::<Uri>().context("its host is wrong");
        let plain = secure.is_none() && (plain_http || is_loopback(&at("http")?));
        Ok(Self {
            origin: at(if plain { "http" } else { "https" })?,
            repository: repository.into(),
            tag: tag.into(),
            digest: digest.map_err(anyhow::Error::msg)?,
        })
    }
}

fn made_of(text: &str, punctuation: &str) -> bool {
    let allowed =
        |character: char| character.is_ascii_alphanumeric() || punctuation.contains(character);
    !text.is_empty() && text.chars().all(allowed)
}

pub fn is_loopback(address: &Uri) -> bool {
    let host = address.host().unwrap_or_default();
    let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || ip.is_ok_and(|ip| ip.is_loopback())
}

pub fn is_secure(address: &Uri) -> bool {
    address.scheme_str() == Some("https")
}

/// The host and port, with no user or query, either of which may hold a secret.
pub fn host(address: &Uri) -> String {
    let host = address.host().unwrap_or_default().to_ascii_lowercase();
    match address.port_u16() {
        Some(port) if port != if is_secure(address) { 443 } else { 80 } => format!("{host}:{port}"),
        _ => host,
    }
}

pub fn same_origin(one: &Uri, other: &Uri) -> bool {
    one.scheme() == other.scheme() && host(one) == host(other)
}

/// The address that `location` means in a reply from `base`.
pub fn resolve(base: &Uri, location: &str) -> Result<Uri> {
    let scheme = base.scheme_str().unwrap_or_default();
    let host = host(base);
    let absolute = match location.split_once('/') {
        Some((first, _)) if first.ends_with(':') => location.into(),
        Some(("", rest)) if rest.starts_with('/') => format!("{scheme}:{location}"),
        Some(("", _)) => format!("{scheme}://{host}{location}"),
        _ => {
            let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
            format!("{scheme}://{host}{folder}/{location}")
        }
    };
    absolute.parse().with_context(|| format!("{host} sent an address that is not valid"))
}

/// Adds to the query of `address`.
pub fn with_query(address: &Uri, pairs: &[(&str, &str)]) -> Result<Uri> {
    let mut text = address.to_string();
    for (key, value) in pairs {
        let joint = if text.contains('?') { '&' } else { '?' };
        text += &format!("{joint}{key}={}", coppice_api::escape(value));
    }
    Ok(text.parse()?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use coppice_api::reference::in_full;

    use super::*;

    #[test]
    fn only_loopback_and_the_flag_give_plain_http() {
        for (text, flag, origin) in [
            ("registry.example/a/b:v1", false, "https://registry.example/"),
            ("registry.example:5000/a", true, "http://registry.example:5000/"),
            ("127.0.0.1.example/a", false, "https://127.0.0.1.example/"),
            ("localhost/a", false, "http://localhost/"),
            ("[::1]:5000/a", false, "http://[::1]:5000/"),
            ("https://127.0.0.1:5000/a", false, "https://127.0.0.1:5000/"),
        ] {
            assert_eq!(Reference::parse(text, flag).unwrap().origin.to_string(), origin);
        }
        for text in ["a", "a/b", "x.y/", "x.y/../a", "x.y/A", "x.y/a:", "x.y/a@b", "http://x.y/a"] {
            assert!(Reference::parse(text, false).is_err(), "{text}");
        }
    }

    #[test]
    fn an_image_with_no_host_is_on_docker_hub() {
        for (text, full) in [
            ("python:3.13", "docker.io/library/python:3.13"),
            ("team/app", "docker.io/team/app:latest"),
            ("index.docker.io/debian", "docker.io/library/debian:latest"),
            ("localhost:5000/app", "localhost:5000/app:latest"),
            ("https://[::1]:5000/app", "https://[::1]:5000/app:latest"),
            ("x.example/app@sha256:0", "x.example/app@sha256:0"),
        ] {
            assert_eq!(in_full(text), full);
        }
        let Reference { origin, repository, .. } =
            Reference::parse(&in_full("debian"), false).unwrap();
        assert_eq!((host(&origin), &*repository), (HUB_API.into(), "library/debian"));
    }

    #[test]
    fn locations_may_be_relative() {
        let base = "https://one.example:443/v2/a/b?x".parse().unwrap();
        for (location, expected) in [
            ("http://two.example/c", "http://two.example/c"),
            ("//two.example/c", "https://two.example/c"),
            ("/c?to=http://d/", "https://one.example/c?to=http://d/"),
            ("c/d", "https://one.example/v2/a/c/d"),
        ] {
            assert_eq!(resolve(&base, location).unwrap().to_string(), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_reference_leaves_its_repository(rest in "[a/.:?#% \n]{0,8}") {
            if let Ok(reference) = Reference::parse(&format!("x.example/{rest}"), false) {
                let path = format!("/{}/{}/", reference.repository, reference.tag);
                prop_assert!(!path.contains("/.") && !path.contains("//") && made_of(&path, "/."));
            }
        }
    }
}
