//! Readers that decompress, and that count.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

/// How much of a stream tells its compression.
pub const MAGIC: usize = 4;

pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    /// Media types are often wrong about this, and `docker save` has none.
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// Whether a stream that starts like this is gzip or zstd.
pub fn is_compressed(start: &[u8]) -> bool {
    Compression::of(start).is_some()
}

/// What `from` holds, whether it is plain, gzip or zstd.
pub fn decompress<'a>(mut from: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    from.by_ref().take(MAGIC as u64).read_to_end(&mut start)?;
    let compression = Compression::of(&start);
    let from = BufReader::with_capacity(128 << 10, io::Cursor::new(start).chain(from));
    Ok(match compression {
        Some(Compression::Gzip) => Box::new(MultiGzDecoder::new(from)),
        Some(Compression::Zstd) => Box::new(Frames { from, decoder: FrameDecoder::new() }),
        None => Box::new(from),
    })
}

/// Any number of zstd frames. A layer made for partial pulls has one for each file, and some to skip.
struct Frames<R> {
    from: R,
    decoder: FrameDecoder,
}

impl<R: BufRead> Read for Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        use FrameDecoderError::ReadFrameHeaderError as Header;
        use ReadFrameHeaderError::SkipFrame;
        while self.decoder.can_collect() == 0 {
            if !self.decoder.is_finished() {
                let one = BlockDecodingStrategy::UptoBlocks(1);
                self.decoder.decode_blocks(&mut self.from, one).map_err(io::Error::other)?;
                continue;
            }
            if self.from.fill_buf()?.is_empty() {
                return Ok(0);
            }
            match self.decoder.init(&mut self.from) {
                Err(Header(SkipFrame { length, .. })) => drop(skip(&mut self.from, length.into())?),
                started => started.map_err(io::Error::other)?,
            }
        }
        self.decoder.read(buffer)
    }
}

/// Passes over `length` bytes, and says whether there were that many.
pub fn skip(from: impl Read, length: u64) -> io::Result<bool> {
    Ok(io::copy(&mut from.take(length), &mut io::sink())? == length)
}

/// Tells `watch` the total after each read, and fails if that does.
pub fn counted(from: impl Read, watch: impl FnMut(u64) -> io::Result<()>) -> impl Read {
    Counted { from, total: 0, watch }
}

/// Fails rather than give more than `limit` bytes, of which `spent` have been given elsewhere.
pub fn limited(from: impl Read, spent: u64, limit: u64) -> impl Read {
    counted(from, move |total| if spent + total > limit { Err(too_big(limit)) } else { Ok(()) })
}

pub fn too_big(limit: u64) -> io::Error {
    let limit = limit >> 20;
    io::Error::other(format!("the image unpacks to over {limit} MiB: ask for a disk that holds it"))
}

struct Counted<R, F> {
    from: R,
    total: u64,
    watch: F,
}

impl<R: Read, F: FnMut(u64) -> io::Result<()>> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.from.read(buffer)?;
        self.total += length as u64;
        (self.watch)(self.total).map(|()| length)
    }
}
