//! The pages by which a memory or a disk differs from an earlier one, compressed in chunks.
//!
//! A chunk holds the changed pages of one aligned *window* of 64 KiB, and is read and checked on
//! its own. Pages of zeros are only a bit in the table.

use std::sync::Arc;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::remote::{Remote, patiently};
use super::{Container, Tag, Writer};
use crate::index::Index;
use crate::{Error, PAGE_SIZE, Page, PageNumber, ZERO_PAGE};

/// The pages in a window.
pub(crate) const WINDOW: u32 = u16::BITS;
const TABLE: [u8; 4] = *b"chnk";
pub(super) const DATA: [u8; 4] = *b"data";
/// Only in a stub.
pub(super) const HASHES: [u8; 4] = *b"hash";

type Hash = [u8; blake3::OUT_LEN];

/// A window's pages, as far as they have been gathered.
pub(crate) struct Window {
    pub pages: Box<[Page]>,
    /// A bit for each page that is in place.
    pub present: u16,
    packed: Vec<u8>,
    unpacked: Vec<u8>,
}

impl Window {
    pub fn new() -> Self {
        let pages = vec![ZERO_PAGE; WINDOW as usize].into();
        Self { pages, present: 0, packed: Vec::new(), unpacked: Vec::new() }
    }

    /// Takes the page, unless it has one there already.
    pub fn offer(&mut self, index: u32, page: &Page) {
        if self.present & 1 << index == 0 {
            self.pages[index as usize] = *page;
            self.present |= 1 << index;
        }
    }

    fn gathered(&self, window: u32) -> impl Iterator<Item = (PageNumber, &Page)> {
        bits(self.present).map(move |n| (PageNumber(window * WINDOW + n), &self.pages[n as usize]))
    }
}

fn bits(mask: u16) -> impl Iterator<Item = u32> {
    (0..WINDOW).filter(move |bit| mask & 1 << bit != 0)
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Chunk {
    window: U32,
    /// The pages whose contents are in the chunk, and those that are zeros.
    stored: U16,
    zero: U16,
    /// If this is the stored pages' whole size, they are not compressed.
    bytes: U32,
    crc: U32,
}

impl Chunk {
    fn mask(self) -> u16 {
        self.stored.get() | self.zero.get()
    }

    fn unpacked_bytes(self) -> usize {
        self.stored.get().count_ones() as usize * PAGE_SIZE
    }
}

/// One delta of an open file.
pub struct Delta {
    container: Arc<Container>,
    /// By window, each with its offset in the file.
    chunks: Vec<(Chunk, u64)>,
    /// In a stub, one for each chunk.
    hashes: Vec<Hash>,
}

impl Delta {
    /// Reads and checks the table of delta `number`, which is of something `bytes` long.
    pub fn open(container: &Arc<Container>, number: u32, bytes: u64) -> Result<Self, Error> {
        let table = container.get(Tag(TABLE, number))?;
        let (data, _) = container.find(Tag(DATA, number))?;
        let malformed =
            || container.damaged(format!("the table of its delta {number} is malformed"));
        let table = <[Chunk]>::ref_from_bytes(&table).map_err(|_| malformed())?;

        let mut chunks = Vec::with_capacity(table.len());
        let mut offset = data.start;
        for &chunk in table {
            let top = u64::from(WINDOW - chunk.mask().leading_zeros());
            let end = u64::from(chunk.window.get()) * u64::from(WINDOW) + top;
            let sound = chunk.mask() != 0
                && chunk.stored.get() & chunk.zero.get() == 0
                && end <= bytes.div_ceil(PAGE_SIZE as u64).min(u32::MAX.into())
                && chunk.bytes.get() as usize <= chunk.unpacked_bytes();
            if !sound {
                return Err(malformed());
            }
            chunks.push((chunk, offset));
            offset += u64::from(chunk.bytes.get());
        }
        if offset != data.end || !table.is_sorted_by(|a, b| a.window.get() < b.window.get()) {
            return Err(malformed());
        }
        let mut hashes = Vec::new();
        if container.origin().is_some() {
            hashes = container.get(Tag(HASHES, number))?.as_chunks().0.into();
            if hashes.len() != chunks.len() {
                return Err(malformed());
            }
        }
        Ok(Self { container: container.clone(), chunks, hashes })
    }

    /// Whether it is in a stub.
    pub(crate) fn is_remote(&self) -> bool {
        self.container.remote.is_some()
    }

    /// Has a stub's chunks of these windows fetched ahead of need.
    pub(crate) fn expect(&self, windows: impl Iterator<Item = u32>) {
        if let Some(Remote { origin, supplier: Some(supplier) }) = &self.container.remote {
            let chunks = windows.filter_map(|window| Some(self.chunks[self.position(window)?]));
            let ranges =
                chunks.map(|(chunk, offset)| offset..offset + u64::from(chunk.bytes.get()));
            supplier.expect(origin, ranges.collect());
        }
    }

    /// Checks every chunk, and hashes it.
    pub(super) fn hash_chunks(&self) -> Result<Vec<Hash>, Error> {
        let mut packed = Vec::new();
        let hash = |position| {
            self.read_chunk(position, &mut packed).map(|()| blake3::hash(&packed).into())
        };
        (0..self.chunks.len()).map(hash).collect()
    }

    /// How many pages it has.
    pub fn pages(&self) -> usize {
        self.chunks.iter().map(|(chunk, _)| chunk.mask().count_ones() as usize).sum()
    }

    /// Reads and checks every chunk.
    pub fn check(&self) -> Result<(), Error> {
        Self::for_each(&[self], |_, _| Ok(()))
    }

    /// Writes delta `number` as the sum of these, given newest first. Returns how many pages it has.
    pub fn merge(deltas: &[&Self], writer: &mut Writer<'_>, number: u32) -> Result<usize, Error> {
        let mut out = DeltaWriter::new(writer, number);
        Self::for_each(deltas, |page, contents| out.push(page, contents))?;
        out.finish()
    }

    pub(crate) fn apply(&self, index: &mut Index) -> Result<(), Error> {
        Self::for_each(&[self], |page, contents| index.set(page, contents))
    }

    /// Visits the pages of all the deltas, ascending, each from the first that has it.
    fn for_each(
        deltas: &[&Self],
        mut visit: impl FnMut(PageNumber, &Page) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let chunks = deltas.iter().flat_map(|delta| &delta.chunks);
        let mut windows: Vec<_> = chunks.map(|(chunk, _)| chunk.window.get()).collect();
        windows.sort();
        windows.dedup();
        deltas.iter().for_each(|delta| delta.expect(windows.iter().copied()));
        let mut buffer = Window::new();
        for window in windows {
            buffer.present = 0;
            deltas.iter().try_for_each(|delta| patiently(|| delta.gather(window, &mut buffer)))?;
            buffer.gathered(window).try_for_each(|(page, contents)| visit(page, contents))?;
        }
        Ok(())
    }

    pub(crate) fn touches(&self, window: u32) -> bool {
        self.position(window).is_some()
    }

    /// Offers `into` its pages of this window.
    pub(crate) fn gather(&self, window: u32, into: &mut Window) -> Result<(), Error> {
        let Some(position) = self.position(window) else { return Ok(()) };
        let (chunk, offset) = self.chunks[position];
        bits(chunk.zero.get()).for_each(|index| into.offer(index, &ZERO_PAGE));
        if chunk.stored.get() & !into.present == 0 {
            return Ok(());
        }

        let mut packed = std::mem::take(&mut into.packed);
        let mut unpacked = std::mem::take(&mut into.unpacked);
        self.read_chunk(position, &mut packed)?;
        let mut pages = &packed;
        if packed.len() < chunk.unpacked_bytes() {
            unpacked.resize(chunk.unpacked_bytes(), 0);
            if lz4_flex::decompress_into(&packed, &mut unpacked).ok() != Some(unpacked.len()) {
                return Err(self.damaged(offset, "cannot be decompressed"));
            }
            pages = &unpacked;
        }
        bits(chunk.stored.get())
            .zip(pages.as_chunks().0)
            .for_each(|(index, page)| into.offer(index, page));
        into.packed = packed;
        into.unpacked = unpacked;
        Ok(())
    }

    fn read_chunk(&self, position: usize, packed: &mut Vec<u8>) -> Result<(), Error> {
        let (chunk, offset) = self.chunks[position];
        packed.resize(chunk.bytes.get() as usize, 0);
        if let Some(remote) = self.container.remote.as_ref().filter(|_| !packed.is_empty()) {
            let range = offset..offset + packed.len() as u64;
            *packed = remote.fetch(self.container.path(), range, &self.hashes[position])?;
        } else {
            self.container.read_at(packed, offset)?;
        }
        if packed.len() != chunk.bytes.get() as usize || crc32fast::hash(packed) != chunk.crc.get()
        {
            return Err(self.damaged(offset, "has the wrong checksum"));
        }
        Ok(())
    }

    fn damaged(&self, offset: u64, why: &str) -> Error {
        self.container.damaged(format!("the chunk at byte {offset} {why}"))
    }

    fn position(&self, window: u32) -> Option<usize> {
        self.chunks.binary_search_by_key(&window, |(chunk, _)| chunk.window.get()).ok()
    }
}

/// Writes one delta of a file.
pub(crate) struct DeltaWriter<'a, 'b> {
    writer: &'a mut Writer<'b>,
    number: u32,
    table: Vec<Chunk>,
    /// The chunk under way, and its stored pages.
    chunk: Chunk,
    pages: Vec<u8>,
    /// How many chunks in a row have not been made smaller.
    incompressible: usize,
}

impl<'a, 'b> DeltaWriter<'a, 'b> {
    pub fn new(writer: &'a mut Writer<'b>, number: u32) -> Self {
        Self {
            writer,
            number,
            table: Vec::new(),
            chunk: Chunk::default(),
            pages: Vec::new(),
            incompressible: 0,
        }
    }

    /// Pages must come in ascending order.
    pub fn push(&mut self, page: PageNumber, contents: &Page) -> Result<(), Error> {
        if self.chunk.window != page.0 / WINDOW {
            self.end_chunk()?;
            self.chunk.window = (page.0 / WINDOW).into();
        }
        let bit = U16::new(1 << (page.0 % WINDOW));
        if *contents == ZERO_PAGE {
            self.chunk.zero |= bit;
        } else {
            self.chunk.stored |= bit;
            self.pages.extend_from_slice(contents);
        }
        Ok(())
    }

    fn end_chunk(&mut self) -> Result<(), Error> {
        let chunk = std::mem::take(&mut self.chunk);
        if chunk.mask() != 0 {
            let compressed = self.compress();
            let packed = compressed.as_ref().unwrap_or(&self.pages);
            let bytes = (packed.len() as u32).into();
            let crc = crc32fast::hash(packed).into();
            self.table.push(Chunk { bytes, crc, ..chunk });
            self.writer.append(packed)?;
            self.pages.clear();
        }
        Ok(())
    }

    /// The chunk's pages, if that makes them smaller. In a long stretch of data that is compressed
    /// already, only some chunks are tried.
    fn compress(&mut self) -> Option<Vec<u8>> {
        let is_tried = self.incompressible < 16 || self.incompressible.is_multiple_of(4);
        let compressed = is_tried.then(|| lz4_flex::compress(&self.pages));
        let compressed = compressed.filter(|compressed| compressed.len() < self.pages.len());
        let is_incompressible = compressed.is_none() && !self.pages.is_empty();
        self.incompressible = if is_incompressible { self.incompressible + 1 } else { 0 };
        compressed
    }

    /// Returns how many pages it has.
    pub fn finish(mut self) -> Result<usize, Error> {
        self.end_chunk()?;
        self.writer.end_section(Tag(DATA, self.number));
        self.writer.put(Tag(TABLE, self.number), self.table.as_bytes())?;
        Ok(self.table.iter().map(|chunk| chunk.mask().count_ones() as usize).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compression_resumes_soon_after_a_stretch_that_does_not_shrink() {
        const NOISY: u32 = 41;
        let contents = |window: u32| {
            let mut page = [1; PAGE_SIZE];
            if window < NOISY {
                blake3::Hasher::new().update(&window.to_le_bytes()).finalize_xof().fill(&mut page);
            }
            page
        };
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("delta");
        let fill = |writer: &mut Writer<'_>| {
            let mut delta = DeltaWriter::new(writer, 0);
            (0..100).try_for_each(|n| delta.push(PageNumber(n * WINDOW), &contents(n)))?;
            delta.finish().map(drop)
        };
        Container::create(&path, fill).unwrap();

        let delta = Delta::open(&Container::open(&path).unwrap().into(), 0, 1 << 30).unwrap();
        let is_plain = |(chunk, _): &&(Chunk, u64)| chunk.bytes.get() as usize == PAGE_SIZE;
        assert_eq!(delta.chunks.iter().filter(is_plain).count(), NOISY as usize + 3);
        let check = |page: PageNumber, found: &Page| {
            assert!(*found == contents(page.0 / WINDOW), "{page:?}");
            Ok(())
        };
        Delta::for_each(&[&delta], check).unwrap();
    }
}
