//! The metadata service's requests and answers.

use std::sync::Arc;
use std::time::Duration;

use httparse::{Request, Status};
use serde_json::Value;

use super::tokens::Key;
use super::{Metadata, MmdsConfig};

/// For the head and the body together.
pub(super) const MAX_REQUEST: usize = 4096;
const MAX_HEADERS: usize = 32;
const TOKEN_PATH: &str = "/latest/api/token";
const TOKEN_HEADERS: [&str; 2] = ["X-metadata-token", "X-aws-ec2-metadata-token"];
const LIFETIME_HEADERS: [&str; 2] =
    ["X-metadata-token-ttl-seconds", "X-aws-ec2-metadata-token-ttl-seconds"];
const MAX_LIFETIME_SECONDS: u64 = 6 * 3600;
const BAD_REQUEST: &str = "400 Bad Request";

pub(super) struct Service {
    metadata: Arc<Metadata>,
    tokens_required: bool,
    text_only: bool,
    /// Made for the first token.
    key: Option<Key>,
}

pub(super) struct Reply {
    pub bytes: Vec<u8>,
    /// The connection ends after it.
    pub last: bool,
}

struct Answer {
    status: &'static str,
    content_type: &'static str,
    /// Further lines of the head.
    headers: String,
    body: String,
}

impl Service {
    pub fn new(config: &MmdsConfig, metadata: Arc<Metadata>) -> Self {
        let &MmdsConfig { tokens_required, text_only, .. } = config;
        Self { metadata, tokens_required, text_only, key: None }
    }

    pub fn revoke_tokens(&mut self) {
        self.key = None;
    }

    /// Takes the first request out of `received` and answers it, unless more of it is to come.
    pub fn answer(&mut self, received: &mut Vec<u8>) -> Option<Reply> {
        let refuse = |why: &str| Some(text(BAD_REQUEST, why).encode(true));
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = Request::new(&mut headers);
        let len = match request.parse(received) {
            Ok(Status::Complete(head)) => match header(&request, &["Content-Length"]) {
                None => head,
                Some((_, body)) => head.saturating_add(body.parse().unwrap_or(usize::MAX)),
            },
            Ok(Status::Partial) => received.len() + 1,
            Err(error) => return refuse(&format!("The request is malformed: {error}.")),
        };
        if len > MAX_REQUEST {
            return refuse("The request is over the limit of 4 KiB.");
        }
        if len > received.len() {
            return None;
        }
        let path = path(request.path.unwrap_or_default());
        let answer = match request.method {
            Some("GET") => self.read(&request, &path),
            Some("PUT") if path == TOKEN_PATH => self.issue_token(&request),
            Some("PUT") => not_found(),
            _ => Answer {
                headers: "Allow: GET, PUT\r\n".into(),
                ..text("405 Method Not Allowed", "There are only GET and PUT.")
            },
        };
        let closes = header(&request, &["Connection"])
            .is_some_and(|(_, value)| value.eq_ignore_ascii_case("close"));
        let reply = answer.encode(closes || request.version == Some(0));
        received.drain(..len);
        Some(reply)
    }

    fn read(&self, request: &Request<'_, '_>, path: &str) -> Answer {
        let is_valid = |(_, token)| self.key.as_ref().is_some_and(|key| key.accepts(token));
        let token = header(request, &TOKEN_HEADERS).map(is_valid);
        let mut counters = self.metadata.counters.lock();
        counters.missing_tokens += u64::from(token.is_none());
        counters.invalid_tokens += u64::from(token == Some(false));
        drop(counters);
        if self.tokens_required && token != Some(true) {
            return text("401 Unauthorized", "A valid X-metadata-token is needed.");
        }

        let wants_json = header(request, &["Accept"])
            .is_some_and(|(_, types)| types.contains("application/json"));
        match self.metadata.get().pointer(path) {
            None => not_found(),
            Some(value) if wants_json && !self.text_only => {
                Answer { content_type: "application/json", ..text("200 OK", &value.to_string()) }
            }
            Some(Value::String(value)) => text("200 OK", value),
            Some(Value::Object(fields)) => {
                let entry = |(name, value): (&String, &Value)| {
                    format!("{name}{}", if value.is_object() { "/" } else { "" })
                };
                text("200 OK", &fields.iter().map(entry).collect::<Vec<_>>().join("\n"))
            }
            Some(_) => text("501 Not Implemented", "Only objects and strings can be read as text."),
        }
    }

    fn issue_token(&mut self, request: &Request<'_, '_>) -> Answer {
        if header(request, &["X-Forwarded-For"]).is_some() {
            return text(BAD_REQUEST, "No token is issued through a proxy.");
        }
        let lifetime =
            header(request, &LIFETIME_HEADERS).map(|(name, value)| (name, value.parse()));
        let Some((name, Ok(seconds @ 1..=MAX_LIFETIME_SECONDS))) = lifetime else {
            return text(BAD_REQUEST, "X-metadata-token-ttl-seconds must be from 1 to 21600.");
        };
        self.key = self.key.take().or_else(Key::random);
        let Some(key) = &self.key else {
            return text("500 Internal Server Error", "The host has no random bytes.");
        };
        let token = key.issue(Duration::from_secs(seconds));
        Answer { headers: format!("{name}: {seconds}\r\n"), ..text("200 OK", &token) }
    }
}

impl Answer {
    fn encode(self, last: bool) -> Reply {
        let Self { status, content_type, headers, body } = self;
        let connection = if last { "close" } else { "keep-alive" };
        let len = body.len();
        let whole = format!(
            "HTTP/1.1 {status}\r\nServer: Coppice\r\nConnection: {connection}\r\n{headers}\
             Content-Type: {content_type}\r\nContent-Length: {len}\r\n\r\n{body}"
        );
        Reply { bytes: whole.into(), last }
    }
}

fn text(status: &'static str, body: &str) -> Answer {
    Answer { status, content_type: "text/plain", headers: String::new(), body: body.into() }
}

fn not_found() -> Answer {
    text("404 Not Found", "There is nothing at this path.")
}

/// The first of the headers `names` that is there, and its value.
fn header<'a>(
    request: &Request<'_, 'a>,
    names: &[&'static str],
) -> Option<(&'static str, &'a str)> {
    names.iter().find_map(|&name| {
        let found = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
        Some((name, str::from_utf8(found.value).unwrap_or_default().trim()))
    })
}

/// A request's target as a JSON pointer: with no host, and no slash doubled or at the end.
fn path(target: &str) -> String {
    let has_host = target.strip_prefix("http://");
    let segments = has_host.unwrap_or(target).split('/').skip(usize::from(has_host.is_some()));
    segments.filter(|segment| !segment.is_empty()).flat_map(|segment| ["/", segment]).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn replies(bytes: &[u8], step: usize) -> Vec<Vec<u8>> {
        let mut service = Service::new(&MmdsConfig::default(), Arc::default());
        let mut received = Vec::new();
        let mut replies = Vec::new();
        for piece in bytes.chunks(step) {
            received.extend(piece);
            while let Some(reply) = service.answer(&mut received) {
                replies.push(reply.bytes);
                if reply.last {
                    return replies;
                }
            }
        }
        replies
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_stream_reads_the_same_however_it_is_cut(at in 0..60_usize, byte: u8, step in 1..9_usize) {
            let mut bytes = b"PUT /a/b HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}GET / HTTP/1.1\r\n\r\n".to_vec();
            prop_assert_eq!(replies(&bytes, step).len(), 2);
            bytes[at] = byte;
            prop_assert_eq!(replies(&bytes, step).len(), replies(&bytes, bytes.len()).len());
        }
    }
}
