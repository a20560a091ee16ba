//! Requests, and taking them off a stream.

use std::io::{self, Read, Write};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use coppice_api::routes::Operation;
use coppice_api::{bad_request, frames, json};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

const MAX_HEAD: usize = 16 << 10;
const MAX_HEADERS: usize = 64;
const MAX_BODY: usize = 32 << 20;
/// The most that the bodies of all requests under way may take, other than small ones.
const MAX_BODIES: usize = 1 << 30;
const SMALL_BODY: usize = 64 << 10;
pub const BUSY: &str = "the bodies of the requests under way would be over the limit of 1 GiB";
pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

/// A request, with its body unless that is an upload.
#[derive(Debug, PartialEq)]
pub struct Request {
    /// Such as `GET`.
    pub method: String,
    /// The path's segments, decoded.
    pub path: Vec<String>,
    /// Its body.
    pub body: Vec<u8>,
    /// Another may follow it.
    pub keep_alive: bool,
}

impl Request {
    /// Its route, if that is under `/v1`.
    pub fn operation(&self) -> Option<Operation> {
        Operation::find(&self.method, &self.path)
    }

    /// Its body, as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> coppice_api::Result<T> {
        json::parse(&self.body)
            .map_err(|why| bad_request(format_args!("the request's body is wrong: {why}")))
    }

    pub(crate) fn no_route(&self) -> coppice_api::Error {
        let path = format!("/{}", self.path.join("/"));
        let why = format_args!("there is no route {} {path:?}", self.method);
        coppice_api::ErrorKind::NotFound.because(why)
    }
}

/// What only the routes that stream need of a request.
#[derive(Debug, Default)]
pub struct Extras {
    /// What follows the `?`.
    pub query: String,
    /// It asks for the streaming form.
    pub upgrade: bool,
    /// The client waits to be told to send the body.
    pub expects_continue: bool,
    /// Its body is an upload, and is left to be read as it arrives.
    pub unread: Option<Length>,
    _share: Share,
}

/// A request's part of [`MAX_BODIES`].
#[derive(Debug, Default)]
pub struct Share(usize);

static SHARED_OUT: AtomicUsize = AtomicUsize::new(0);

impl Share {
    pub fn take(body_len: usize) -> Result<Self, End> {
        let len = if body_len > SMALL_BODY { body_len } else { 0 };
        let add = |sum| Some(sum + len).filter(|&sum| sum <= MAX_BODIES);
        SHARED_OUT.fetch_update(Relaxed, Relaxed, add).map(|_| Self(len)).map_err(|_| End::Busy)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        SHARED_OUT.fetch_sub(self.0, Relaxed);
    }
}

/// How long an upload is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    /// So many bytes.
    Bytes(u64),
    /// Its chunks will tell.
    Chunked,
}

impl From<Length> for Option<u64> {
    fn from(length: Length) -> Self {
        match length {
            Length::Bytes(len) => Some(len),
            Length::Chunked => None,
        }
    }
}

/// Why there is no next request.
#[derive(Debug)]
pub enum End {
    /// The client has no more.
    Closed,
    /// The stream cannot be followed past this, so the reply is the last.
    Refused(String),
    /// The same, for a body that there is no room for just now.
    Busy,
}

/// Takes requests off a stream, however they are cut up or run together.
#[derive(Default)]
pub struct Reader {
    buffer: Vec<u8>,
}

impl Reader {
    /// Waits for the next request.
    pub fn next(&mut self, stream: &mut (impl Read + Write)) -> Result<(Request, Extras), End> {
        let head = loop {
            match parse_head(&self.buffer).map_err(End::Refused)? {
                Some(head) if head.len <= MAX_HEAD => break head,
                None if self.buffer.len() <= MAX_HEAD => self.fill(stream)?,
                _ => {
                    return Err(End::Refused(
                        "the request's head is over the limit of 16 KiB".into(),
                    ));
                }
            }
        };
        let end = head.len + head.body_len;
        let _share = Share::take(head.body_len)?;
        if head.extras.expects_continue && self.buffer.len() < end {
            stream.write_all(CONTINUE).map_err(|_| End::Closed)?;
        }
        while self.buffer.len() < end {
            self.fill(stream)?;
        }
        let rest = self.buffer.split_off(end);
        let mut body = std::mem::replace(&mut self.buffer, rest);
        body.drain(..head.len);
        Ok((Request { body, ..head.request }, Extras { _share, ..head.extras }))
    }

    /// Reads what follows the last request.
    pub fn read_on(&mut self, stream: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
        if self.buffer.is_empty() {
            return stream.read(buffer);
        }
        let len = self.buffer.as_slice().read(buffer)?;
        self.buffer.drain(..len);
        Ok(len)
    }

    /// What has arrived after the last request.
    pub fn into_rest(self) -> Vec<u8> {
        self.buffer
    }

    /// The buffer grows with what arrives, never with what is promised.
    fn fill(&mut self, stream: &mut impl Read) -> Result<(), End> {
        let len = self.buffer.len();
        self.buffer.resize(len + len.clamp(1 << 10, 256 << 10), 0);
        let read = stream.read(&mut self.buffer[len..]);
        self.buffer.truncate(len + read.as_ref().map_or(0, |&count| count));
        match read.map_err(|error| error.kind()) {
            Ok(1..) | Err(io::ErrorKind::Interrupted) => Ok(()),
            // The stream's timeout applies only inside a request.
            Err(io::ErrorKind::WouldBlock) if len == 0 => Ok(()),
            _ if self.buffer.trim_ascii().is_empty() => Err(End::Closed),
            _ => Err(End::Refused("the request is incomplete".into())),
        }
    }
}

struct Head {
    request: Request,
    len: usize,
    body_len: usize,
    extras: Extras,
}

fn parse_head(bytes: &[u8]) -> Result<Option<Head>, String> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut headers);
    let status = parsed.parse(bytes).map_err(|error| format!("malformed HTTP: {error}"))?;
    let httparse::Status::Complete(len) = status else { return Ok(None) };

    let target = parsed.path.unwrap_or_default();
    let mut request = Request {
        method: parsed.method.unwrap_or_default().into(),
        path: segments(target),
        body: Vec::new(),
        keep_alive: parsed.version == Some(1),
    };
    let is_upload = request.method == "PUT" && request.operation() == Some(Operation::WriteFile);
    let query = target.split_once('?').unwrap_or_default().1.into();
    let mut length = None;
    let mut extras = Extras { query, ..Extras::default() };
    let mut set_length = |new| match length.replace(new) {
        Some(other) if other != new => Err("malformed HTTP: two Content-Length headers disagree"),
        _ => Ok(()),
    };
    for header in parsed.headers.iter() {
        let value = String::from_utf8_lossy(header.value).trim().to_ascii_lowercase();
        match header.name.to_ascii_lowercase().as_str() {
            "content-length" => set_length(content_length(&value, is_upload)?)?,
            "transfer-encoding" if is_upload && value == "chunked" => set_length(Length::Chunked)?,
            "transfer-encoding" if value != "identity" => {
                return Err("Transfer-Encoding is not supported: send a Content-Length".into());
            }
            "upgrade" => extras.upgrade = value == frames::PROTOCOL,
            "expect" => extras.expects_continue = value == "100-continue",
            "connection" if value.contains("close") => request.keep_alive = false,
            _ => {}
        }
    }
    let length = length.unwrap_or(Length::Bytes(0));
    let body_len = match length {
        Length::Bytes(len) if !is_upload => len as usize,
        _ => 0,
    };
    extras.unread = is_upload.then_some(length);
    Ok(Some(Head { request, len, body_len, extras }))
}

fn content_length(value: &str, is_upload: bool) -> Result<Length, String> {
    if value.is_empty() || !value.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("malformed HTTP: the Content-Length {value:?} is not a number"));
    }
    let length = value.parse().ok().filter(|&length| is_upload || length <= MAX_BODY as u64);
    length
        .map(Length::Bytes)
        .ok_or_else(|| format!("a body of {value} bytes is over the limit of 32 MiB"))
}

fn segments(target: &str) -> Vec<String> {
    // Some clients send a whole URL.
    let path = target
        .strip_prefix("http://")
        .map_or(target, |url| url.split_once('/').unwrap_or_default().1);
    let path = path.split('?').next().unwrap_or_default();
    let segments = path.split('/').filter(|segment| !segment.is_empty());
    segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy().into()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Hands out its bytes `step` at a time.
    struct Trickle<'a> {
        bytes: &'a [u8],
        step: usize,
    }

    impl Read for Trickle<'_> {
        fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
            let len = buf.len().min(self.step);
            self.bytes.read(&mut buf[..len])
        }
    }

    impl Write for Trickle<'_> {
        fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
            Ok(buf.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn read_all(bytes: &[u8], step: usize) -> (Vec<Request>, String) {
        let mut stream = Trickle { bytes, step };
        let mut reader = Reader::default();
        let mut requests = vec![];
        loop {
            match reader.next(&mut stream) {
                Ok((request, _)) => requests.push(request),
                Err(end) => return (requests, format!("{end:?}")),
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn pipelined_requests_arrive_whole_however_they_are_cut(
            sent in prop::collection::vec(("\\PC{1,9}", prop::collection::vec(any::<u8>(), 0..3000)), 1..4),
            step in 1..2000_usize,
        ) {
            let mut bytes = Vec::new();
            for (segment, body) in &sent {
                let path = percent_encoding::utf8_percent_encode(segment, percent_encoding::NON_ALPHANUMERIC);
                bytes.extend(format!("PUT /{path}?q HTTP/1.1\r\ncontent-LENGTH: {}\r\n\r\n", body.len()).bytes());
                bytes.extend(body);
            }
            let expected = sent.into_iter().map(|(segment, body)| {
                Request { method: "PUT".into(), path: vec![segment], body, keep_alive: true }
            });
            prop_assert_eq!(read_all(&bytes, step), (expected.collect(), "Closed".into()));
        }

        #[test]
        fn a_damaged_stream_reads_the_same_however_it_is_cut(at in 0..60_usize, byte: u8, step in 1..9_usize) {
            let mut bytes = b"PUT /a/b HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}GET / HTTP/1.1\r\n\r\n".to_vec();
            bytes[at] = byte;
            prop_assert_eq!(read_all(&bytes, step).0, read_all(&bytes, usize::MAX).0);
        }
    }
}
