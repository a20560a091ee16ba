//! What becomes of a request's head on its way to a secret's host.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_uplink::Secret;
use http::header::{ACCEPT_ENCODING, AUTHORIZATION, HOST};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderValue, Method};
use memchr::memmem;

/// Keeps a head of many placeholders from growing without bound.
const MAX_HEAD: usize = 256 << 10;

/// What has been put in a request.
#[derive(Default)]
pub struct Used {
    pub names: Vec<String>,
    /// The forms other than their own in which their values were sent.
    pub encoded: Vec<Vec<u8>>,
}

/// Fails unless it asks for `name` alone. A server of many hosts would pass it on to any that it names.
pub fn check_host(head: &Parts, name: &str) -> Result<()> {
    let is_ours = |authority: &Authority| {
        !authority.as_str().contains('@') && authority.host().eq_ignore_ascii_case(name)
    };
    let mut hosts = head.headers.get_all(HOST).iter();
    let host = hosts.next().and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_plain = hosts.next().is_none() && head.method != Method::CONNECT;
    ensure!(
        is_plain && host.as_ref().is_some_and(is_ours) && head.uri.authority().is_none_or(is_ours),
        "a request asks for another host"
    );
    Ok(())
}

/// Puts the secrets' values in place of their placeholders, in every header but `Host`.
pub fn fill_in(head: &mut Parts, secrets: &[(String, Secret)]) -> Result<Used> {
    let mut used = Used::default();
    let mut room = MAX_HEAD;
    for (header, value) in head.headers.iter_mut().filter(|(header, _)| *header != HOST) {
        let basic = (header == AUTHORIZATION).then(|| basic_credentials(value)).flatten();
        let text = basic.as_deref().unwrap_or(value.as_bytes());
        let Some(mut filled) = replace(text, secrets, &mut used.names, &mut room)? else {
            continue;
        };
        if basic.is_some() {
            let encoded = BASE64_STANDARD.encode(filled);
            filled = format!("Basic {encoded}").into();
            used.encoded.push(encoded.into());
        }
        *value = filled.try_into()?;
    }
    if !used.names.is_empty() {
        // Or a value that the reply repeats could not be found in it.
        head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    Ok(used)
}

fn basic_credentials(value: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
    BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))
}

/// `None` if it has no placeholder.
fn replace(
    mut text: &[u8],
    secrets: &[(String, Secret)],
    used: &mut Vec<String>,
    room: &mut usize,
) -> Result<Option<Vec<u8>>> {
    let mut filled = Vec::new();
    loop {
        let found = secrets.iter().filter_map(|(name, secret)| {
            let placeholder = Secret::placeholder(name);
            let start = memmem::find(text, placeholder.as_bytes())?;
            Some((start..start + placeholder.len(), name, secret))
        });
        let Some((place, name, secret)) = found.min_by_key(|(place, ..)| place.start) else {
            return Ok((!filled.is_empty()).then(|| [&filled, text].concat()));
        };
        ensure!(secret.value.len() <= *room, "a request has too many placeholders");
        *room -= secret.value.len();
        filled.extend(text[..place.start].iter().chain(secret.value.as_bytes()));
        text = &text[place.end..];
        if !used.contains(name) {
            used.push(name.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACEHOLDER: &str = "coppice-secret-KEY-placeholder";

    fn head(target: &str, headers: &[(&str, &str)]) -> Parts {
        let add = |request: http::request::Builder, &(name, value)| request.header(name, value);
        headers.iter().fold(http::Request::get(target), add).body(()).unwrap().into_parts().0
    }

    fn key(value: &str) -> [(String, Secret); 1] {
        [("KEY".into(), Secret { value: value.into(), hosts: Default::default(), ca: None })]
    }

    #[test]
    fn a_value_goes_in_headers_and_in_basic_credentials_and_nowhere_else() {
        let basic =
            |password| format!("Basic {}", BASE64_STANDARD.encode(format!("me:{password}")));
        let twice = format!("{PLACEHOLDER}, {PLACEHOLDER}!");
        let other = "coppice-secret-OTHER-placeholder";
        let headers = [
            ("a", &*twice),
            ("b", other),
            ("host", PLACEHOLDER),
            ("authorization", &basic(PLACEHOLDER)),
        ];
        let mut head = head(&format!("/{PLACEHOLDER}"), &headers);
        assert_eq!(fill_in(&mut head, &key("sk-1")).unwrap().names, ["KEY"]);
        let values = headers.map(|(name, _)| head.headers[name].to_str().unwrap());
        assert_eq!(values, ["sk-1, sk-1!", other, PLACEHOLDER, &basic("sk-1")]);
        assert!(head.uri.path().contains(PLACEHOLDER));
    }

    #[test]
    fn a_head_cannot_grow_without_bound() {
        let mut head = head("/", &[("a", &PLACEHOLDER.repeat(1000))]);
        assert!(fill_in(&mut head, &key(&"x".repeat(8000))).is_err());
    }

    #[test]
    fn a_request_for_any_other_host_is_refused() {
        let is_let_by = |target, hosts: &[&str]| {
            let headers: Vec<_> = hosts.iter().map(|host| ("host", *host)).collect();
            check_host(&head(target, &headers), "a.example").is_ok()
        };
        assert!(
            is_let_by("/", &["A.example:8443"]) && is_let_by("https://a.example/", &["a.example"])
        );
        assert!(!is_let_by("https://b.example/", &["a.example"]));
        for hosts in
            [&[][..], &["b.example"], &["a.example", "b.example"], &["b.example@a.example"]]
        {
            assert!(!is_let_by("/", hosts), "{hosts:?}");
        }
    }
}
