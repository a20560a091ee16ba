//! Cuts a stream of bytes into HTTP responses.

use std::io::{self, ErrorKind, Read};

const MAX_HEAD: usize = 64 << 10;
const MAX_BODY: usize = 1 << 30;

/// One HTTP response, whatever its status.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Response {
    /// The status code.
    pub status: u16,
    /// The body, which may be empty.
    pub body: Vec<u8>,
}

/// Reads responses one at a time, keeping any bytes that belong to the next.
#[derive(Debug, Default)]
pub struct ResponseReader {
    pending: Vec<u8>,
}

impl ResponseReader {
    /// Blocks until the next response is whole. An interim `100 Continue` counts as one.
    pub fn read(&mut self, stream: &mut impl Read) -> io::Result<Response> {
        self.read_start(stream, usize::MAX)
    }

    /// [`read`](Self::read), which leaves the chunks after `enough` bytes in the stream.
    pub(crate) fn read_start(
        &mut self,
        stream: &mut impl Read,
        enough: usize,
    ) -> io::Result<Response> {
        let head = loop {
            if let Some(head) = Head::parse(&self.pending)? {
                break head;
            }
            self.fill(stream)?;
        };
        self.pending.drain(..head.length);
        let mut body = Vec::new();
        if let Some(length) = head.body_length {
            self.take(stream, length, &mut body)?;
        } else {
            while body.len() < enough && self.take_chunk(stream, &mut body)? {}
        }
        Ok(Response { status: head.status, body })
    }

    /// What has arrived after the last response.
    pub(crate) fn into_rest(self) -> Vec<u8> {
        self.pending
    }

    fn fill(&mut self, stream: &mut impl Read) -> io::Result<()> {
        let mut chunk = [0; 4096];
        match stream.read(&mut chunk) {
            Ok(0) => return Err(closed()),
            Ok(length) => self.pending.extend_from_slice(&chunk[..length]),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn take(
        &mut self,
        stream: &mut impl Read,
        length: usize,
        body: &mut Vec<u8>,
    ) -> io::Result<()> {
        let missing = length.saturating_sub(self.pending.len());
        body.extend(self.pending.drain(..length - missing));
        if missing > 0 && stream.take(missing as u64).read_to_end(body)? < missing {
            return Err(closed());
        }
        Ok(())
    }

    /// Returns whether more follow.
    fn take_chunk(&mut self, stream: &mut impl Read, body: &mut Vec<u8>) -> io::Result<bool> {
        let (line, length) = loop {
            match httparse::parse_chunk_size(&self.pending) {
                Ok(httparse::Status::Complete(found)) => break found,
                Ok(_) if self.pending.len() < MAX_HEAD => self.fill(stream)?,
                _ => return Err(invalid("a chunk has no size")),
            }
        };
        if length > (MAX_BODY - body.len()) as u64 {
            return Err(invalid("it is too long to hold"));
        }
        self.pending.drain(..line);
        self.take(stream, length as usize, body)?;
        self.take(stream, "\r\n".len(), &mut Vec::new())?;
        Ok(length > 0)
    }
}

struct Head {
    status: u16,
    length: usize,
    /// `None` if it comes in chunks.
    body_length: Option<usize>,
}

impl Head {
    fn parse(bytes: &[u8]) -> io::Result<Option<Self>> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let length = match response.parse(bytes) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD => return Ok(None),
            Ok(httparse::Status::Partial) => return Err(invalid("its headers are too long")),
            Err(error) => return Err(invalid(&error.to_string())),
        };
        let mut body_length = Some(0);
        for header in response.headers.iter() {
            if header.name.eq_ignore_ascii_case("content-length") {
                body_length = str::from_utf8(header.value)
                    .ok()
                    .and_then(|text| text.trim().parse().ok())
                    .filter(|&length| length <= MAX_BODY)
                    .map(Some)
                    .ok_or_else(|| invalid("its Content-Length is not a usable size"))?;
            } else if header.name.eq_ignore_ascii_case("transfer-encoding") {
                if !header.value.eq_ignore_ascii_case(b"chunked") {
                    return Err(invalid("it has an unknown Transfer-Encoding"));
                }
                body_length = None;
            }
        }
        let status = response.code.ok_or_else(|| invalid("it has no status"))?;
        Ok(Some(Self { status, length, body_length }))
    }
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the connection closed before the reply was whole")
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the reply is not usable HTTP: {why}"))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Gives out its bytes at most `.1` at a time.
    struct Drip<'a>(&'a [u8], usize);

    impl Read for Drip<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let length = buffer.len().min(self.1);
            self.0.read(&mut buffer[..length])
        }
    }

    /// In chunks, if its length is odd.
    fn encode(body: &[u8]) -> Vec<u8> {
        if body.len() % 2 == 1 {
            let mut wire = b"HTTP/1.1 200 \r\nTransfer-Encoding: chunked\r\n\r\n".to_vec();
            for chunk in body.chunks(40).chain([&[][..]]) {
                wire.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
            }
            return wire;
        }
        let head = format!("HTTP/1.1 200 \r\ncontent-LENGTH: {}\r\n\r\n", body.len());
        [head.as_bytes(), body].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn responses_come_out_whole_however_the_bytes_arrive(
            bodies in vec(vec(any::<u8>(), 0..300), 1..5),
            step in 1..700usize,
        ) {
            let wire: Vec<u8> = bodies.iter().flat_map(|body| encode(body)).collect();
            let mut reader = ResponseReader::default();
            let mut stream = Drip(&wire, step);
            for body in bodies {
                prop_assert_eq!(reader.read(&mut stream)?, Response { status: 200, body });
            }
            prop_assert!(reader.read(&mut stream).is_err());
        }

        #[test]
        fn a_response_cut_short_is_an_error(body in vec(any::<u8>(), 0..50), cut: usize) {
            let wire = encode(&body);
            let mut stream = &wire[..cut % wire.len()];
            prop_assert!(ResponseReader::default().read(&mut stream).is_err());
        }
    }

    #[test]
    fn an_absurd_length_is_refused() {
        let mut stream = &b"HTTP/1.1 200 \r\nContent-Length: 18446744073709551615\r\n\r\n"[..];
        let error = ResponseReader::default().read(&mut stream).unwrap_err();
        assert!(error.to_string().contains("Content-Length"), "{error}");
    }
}
