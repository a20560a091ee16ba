//! A request's body that is read as it arrives: so many bytes, or in chunks.

use std::io::{self, Read, Write};

use super::request::{CONTINUE, Extras, Length, Reader};

const LONGEST_LINE: usize = 1024;

/// An upload.
pub struct Body<'a, S> {
    reader: &'a mut Reader,
    stream: S,
    /// Of this chunk, or of the whole.
    left: u64,
    more_chunks: bool,
    /// The client waits to be told to send it.
    held_back: bool,
    broken: bool,
}

impl<'a, S: Read + Write> Body<'a, S> {
    /// The body of the request that `reader` gave last.
    pub fn new(reader: &'a mut Reader, stream: S, extras: &Extras) -> Self {
        let left = extras.unread.and_then(Into::into).unwrap_or(0);
        let more_chunks = extras.unread == Some(Length::Chunked);
        Self {
            reader,
            stream,
            left,
            more_chunks,
            held_back: extras.expects_continue,
            broken: false,
        }
    }

    pub(crate) fn is_read(&self) -> bool {
        self.left == 0 && !self.more_chunks
    }

    pub(crate) fn is_on_its_way(&self) -> bool {
        !self.held_back && !self.broken
    }

    fn next(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if std::mem::take(&mut self.held_back) {
            self.stream.write_all(CONTINUE)?;
        }
        if self.left == 0 && self.more_chunks {
            let line = self.line()?;
            let size =
                line.split(';').next().and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
            self.left = size.ok_or_else(|| io::Error::other("a chunk has no size"))?;
            if self.left == 0 {
                // Trailers, up to an empty line.
                while !self.line()?.is_empty() {}
                self.more_chunks = false;
            }
        }
        let room = self.left.min(buffer.len() as u64) as usize;
        if room == 0 {
            return Ok(0);
        }
        let len = self.raw(&mut buffer[..room])?;
        self.left -= len as u64;
        if self.left == 0 && self.more_chunks && !self.line()?.is_empty() {
            return Err(io::Error::other("a chunk is longer than its size"));
        }
        Ok(len)
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = Vec::new();
        let mut byte = [0];
        while line.len() < LONGEST_LINE {
            self.raw(&mut byte)?;
            if byte == *b"\n" {
                return Ok(String::from_utf8_lossy(&line).trim_end_matches('\r').into());
            }
            line.extend(byte);
        }
        Err(io::Error::other("a chunk's size line is too long"))
    }

    fn raw(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.reader.read_on(&mut self.stream, buffer) {
                Ok(len @ 1..) => return Ok(len),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => return Err(io::Error::other("the request is incomplete")),
            }
        }
    }
}

impl<S: Read + Write> Read for Body<'_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.next(buffer).inspect_err(|_| self.broken = true)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn upload(wire: &[u8]) -> io::Result<Vec<u8>> {
        let head = b"PUT /v1/sandboxes/a/files HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
        let mut stream = io::Cursor::new([head, wire].concat());
        let mut reader = Reader::default();
        let (_, extras) = reader.next(&mut stream).unwrap();
        let mut contents = Vec::new();
        Body::new(&mut reader, stream, &extras).read_to_end(&mut contents).map(|_| contents)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn chunks_arrive_whole_and_a_body_cut_short_is_an_error(
            chunks in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..900), 0..4),
            cut: usize,
        ) {
            let framed = chunks.iter().map(|chunk| [format!("{:X};x\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
            let wire: Vec<u8> = framed.flatten().chain(*b"0\r\nA: b\r\n\r\n").collect();
            prop_assert_eq!(upload(&wire)?, chunks.concat());
            prop_assert!(upload(&wire[..cut % wire.len()]).is_err());
        }
    }
}
