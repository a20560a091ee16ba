//! A copy-on-write disk at one moment.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::format::{Delta, DeltaWriter, Writer};
use crate::index::Index;
use crate::{Base, Error, PAGE_SIZE, Page, PageNumber, Pool, ZERO_PAGE};

/// The contents of a disk: a base that is only read, and the 4 KiB blocks written over it. Clones
/// are independent and take constant time, so a clone is a checkpoint and an assignment is a
/// rollback.
#[derive(Clone)]
pub struct Disk {
    base: Arc<Base>,
    bytes: u64,
    pub(crate) index: Index,
}

/// The part of a request that falls in one block.
struct Piece {
    block: PageNumber,
    in_block: Range<usize>,
    in_request: Range<usize>,
}

impl Disk {
    /// A disk as `base` has it. Writes will be kept in `pool`.
    pub fn new(base: Base, pool: Arc<Pool>) -> Self {
        Self::grown(base, 0, pool)
    }

    /// As [`Self::new`], with zeros after the base up to `bytes`, or to just under 16 TiB.
    pub fn grown(base: Base, bytes: u64, pool: Arc<Pool>) -> Self {
        let bytes = bytes.min(PageNumber(u32::MAX - 1).offset()).max(base.bytes());
        let index = Index::new(pool, bytes.div_ceil(PAGE_SIZE as u64) as u32);
        Self { base: Arc::new(base), bytes, index }
    }

    /// Its size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The file under it.
    pub fn base(&self) -> &Base {
        &self.base
    }

    /// Fills `buf` from `offset`.
    pub fn read(&self, offset: u64, buf: &mut [u8]) -> Result<(), Error> {
        // Neighbouring blocks of the base are read together; those before `done` are in place.
        let mut done = 0;
        for piece in self.pieces(offset, buf.len())? {
            if let Some(block) = self.index.get(piece.block) {
                self.read_base(offset + done as u64, &mut buf[done..piece.in_request.start])?;
                done = piece.in_request.end;
                buf[piece.in_request].copy_from_slice(&block[piece.in_block]);
            }
        }
        self.read_base(offset + done as u64, &mut buf[done..])
    }

    /// Writes `data` at `offset`.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), Error> {
        let mut pieces = self.pieces(offset, data.len())?;
        self.index.check_room()?;
        if let (0, (blocks, [])) = (offset % PAGE_SIZE as u64, data.as_chunks()) {
            return self.index.set_run(PageNumber((offset / PAGE_SIZE as u64) as u32), blocks);
        }
        pieces
            .try_for_each(|piece| self.patch(piece.block, piece.in_block, &data[piece.in_request]))
    }

    /// Makes `len` bytes at `offset` read as zeros. Whole blocks of them take no room.
    pub fn zero(&mut self, offset: u64, len: usize) -> Result<(), Error> {
        self.pieces(offset, len)?.try_for_each(|piece| {
            if piece.block.offset() >= self.base.bytes() && self.index.get(piece.block).is_none() {
                return Ok(());
            }
            self.index.check_room()?;
            self.patch(piece.block, piece.in_block.clone(), &ZERO_PAGE[piece.in_block])
        })
    }

    /// The contents of a block, with zeros past the end of the disk.
    pub fn block(&self, block: PageNumber) -> Result<Page, Error> {
        let mut contents = ZERO_PAGE;
        let len = self.bytes.saturating_sub(block.offset()).min(PAGE_SIZE as u64);
        self.read(block.offset(), &mut contents[..len as usize])?;
        Ok(contents)
    }

    /// The blocks that may differ from `other`, a disk over the same base, ascending.
    pub fn diff(&self, other: &Self) -> Vec<PageNumber> {
        self.index.diff(&other.index)
    }

    /// Where it may hold more than zeros, in bytes. The ranges may overlap.
    pub fn extents(&self) -> impl Iterator<Item = Range<u64>> {
        let written = self.index.pages().into_iter().map(|block| block.0..block.0 + 1);
        let at = |block| PageNumber(block).offset().min(self.bytes);
        self.base.extents().into_iter().chain(written).map(move |run| at(run.start)..at(run.end))
    }

    /// Writes delta `number`: what differs from `since`, or from the base. Returns how many blocks.
    pub fn write_delta(
        &self,
        since: Option<&Self>,
        writer: &mut Writer<'_>,
        number: u32,
    ) -> Result<usize, Error> {
        let mut delta = DeltaWriter::new(writer, number);
        for block in since.map_or_else(|| self.index.pages(), |since| self.diff(since)) {
            let contents = self.block(block)?;
            if since.is_none_or(|since| since.index.get(block) != Some(&contents)) {
                delta.push(block, &contents)?;
            }
        }
        delta.finish()
    }

    /// Stores every block of `delta`.
    pub fn apply(&mut self, delta: &Delta) -> Result<(), Error> {
        delta.apply(&mut self.index)
    }

    fn patch(&mut self, block: PageNumber, range: Range<usize>, data: &[u8]) -> Result<(), Error> {
        if let Ok(whole) = data.try_into() {
            return self.index.set(block, whole);
        }
        let mut contents = self.block(block)?;
        contents[range].copy_from_slice(data);
        self.index.set(block, &contents)
    }

    fn read_base(&self, offset: u64, buf: &mut [u8]) -> Result<(), Error> {
        let len = self.base.bytes().saturating_sub(offset).min(buf.len() as u64);
        let (buf, beyond) = buf.split_at_mut(len as usize);
        beyond.fill(0);
        self.base.file().read_exact_at(buf, offset).map_err(Error::file("read", self.base.path()))
    }

    fn pieces(
        &self,
        offset: u64,
        len: usize,
    ) -> Result<impl Iterator<Item = Piece> + use<>, Error> {
        if offset.checked_add(len as u64).is_none_or(|end| end > self.bytes) {
            let why = format!("{len} bytes at {offset} are past its end");
            return Err(Error::invalid(self.base.path(), why));
        }
        let mut done = 0;
        Ok(std::iter::from_fn(move || {
            let at = offset as usize + done;
            let start = at % PAGE_SIZE;
            let size = (PAGE_SIZE - start).min(len - done);
            done += size;
            (size > 0).then(|| Piece {
                block: PageNumber((at / PAGE_SIZE) as u32),
                in_block: start..start + size,
                in_request: done - size..done,
            })
        }))
    }
}
