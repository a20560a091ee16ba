//! Hands out the disk's blocks in order, and fills them.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

use super::BLOCK;
use super::geometry::{BLOCKS_PER_GROUP, Group};
use crate::stream::too_big;
use crate::tree::Extent;

/// How much of a file is written at a time.
const CHUNK: usize = 1 << 20;
/// Block numbers have 32 bits, in a file and on the disk.
const MAX_FILE: u64 = u32::MAX as u64 * BLOCK as u64;
const MAX_BLOCKS: u64 = 1 << 31;
pub const CANNOT_WRITE: &str = "cannot write the disk";

pub struct Blocks<'a> {
    pub(super) disk: &'a File,
    /// No block from here on has been handed out.
    next: u32,
    limit: u64,
    /// The blocks that inodes have claimed. The rest held files that a later layer removed.
    pub(super) claimed: Vec<Range<u32>>,
    buffer: Vec<u8>,
}

pub fn offset(block: u32) -> u64 {
    u64::from(block) * BLOCK as u64
}

impl<'a> Blocks<'a> {
    pub fn new(disk: &'a File, limit: u64) -> Self {
        let limit = limit.min(MAX_BLOCKS * BLOCK as u64);
        Self { disk, next: 0, limit, claimed: Vec::new(), buffer: Vec::new() }
    }

    pub fn position(&self) -> u32 {
        self.next
    }

    /// Forgets all that was stored since [`Self::position`].
    pub fn rewind(&mut self, position: u32) -> Result<()> {
        self.next = position;
        self.disk.set_len(offset(position)).context(CANNOT_WRITE)
    }

    /// Stores a file whose `pieces` come from `from`. Blocks of zeros become holes.
    pub fn store(
        &mut self,
        size: u64,
        pieces: &[Range<u64>],
        from: &mut impl Read,
    ) -> Result<Vec<Extent>> {
        ensure!(size <= MAX_FILE, "it is 16 TiB or more");
        // The buffer holds the file from `start`, which is a block's.
        let mut buffer = std::mem::take(&mut self.buffer);
        let mut start = 0;
        let mut extents = Vec::new();
        for &Range { start: mut at, end } in pieces {
            while at < end {
                if at >= start + buffer.len().next_multiple_of(BLOCK) as u64 {
                    self.flush(&mut buffer, start, &mut extents)?;
                    start = at - at % BLOCK as u64;
                }
                let filled = (at - start) as usize;
                buffer.resize((end - start).min(CHUNK as u64) as usize, 0);
                from.read_exact(&mut buffer[filled..]).context("cannot read its contents")?;
                at = start + buffer.len() as u64;
            }
        }
        self.flush(&mut buffer, start, &mut extents)?;
        self.buffer = buffer;
        extents.shrink_to_fit();
        Ok(extents)
    }

    fn flush(&mut self, buffer: &mut Vec<u8>, start: u64, extents: &mut Vec<Extent>) -> Result<()> {
        buffer.resize(buffer.len().next_multiple_of(BLOCK), 0);
        let is_zero = |block: &[u8; BLOCK]| *block == [0; BLOCK];
        let mut in_file = (start / BLOCK as u64) as u32;
        for alike in buffer.as_chunks().0.chunk_by(|one, next| is_zero(one) == is_zero(next)) {
            if !is_zero(&alike[0]) {
                self.append(alike.as_flattened(), in_file, extents)?;
            }
            in_file += alike.len() as u32;
        }
        buffer.clear();
        Ok(())
    }

    /// Stores metadata, which can have no holes.
    pub(super) fn keep(&mut self, bytes: &[u8]) -> Result<Vec<Extent>> {
        let mut extents = Vec::new();
        self.append(bytes, 0, &mut extents)?;
        Ok(extents)
    }

    fn append(
        &mut self,
        mut bytes: &[u8],
        mut in_file: u32,
        extents: &mut Vec<Extent>,
    ) -> Result<()> {
        while !bytes.is_empty() {
            let group = Group(self.next / BLOCKS_PER_GROUP);
            let on_disk = self.next.max(group.data().start);
            let length = (bytes.len().div_ceil(BLOCK) as u32).min(group.data().end - on_disk);
            self.next = on_disk + length;
            ensure!(offset(self.next) <= self.limit, too_big(self.limit));
            let (now, later) = bytes.split_at(bytes.len().min(offset(length) as usize));
            self.disk.write_all_at(now, offset(on_disk)).context(CANNOT_WRITE)?;
            match extents.last_mut() {
                Some(last)
                    if last.in_file + last.length == in_file
                        && last.on_disk + last.length == on_disk =>
                {
                    last.length += length;
                }
                _ => extents.push(Extent { in_file, on_disk, length }),
            }
            bytes = later;
            in_file += length;
        }
        Ok(())
    }

    /// Marks blocks as in use, and returns how many.
    pub(super) fn claim(&mut self, extents: &[Extent]) -> u64 {
        self.claimed.extend(extents.iter().map(|run| run.on_disk..run.on_disk + run.length));
        extents.iter().map(|run| u64::from(run.length)).sum()
    }

    pub(super) fn write_inodes(&self, group: u32, table: &[u8]) -> Result<()> {
        self.disk.write_all_at(table, offset(Group(group).inode_table())).context(CANNOT_WRITE)
    }
}
