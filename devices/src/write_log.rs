//! The pages of guest RAM that the host has written, which KVM's dirty log does not see.

use std::sync::atomic::{AtomicU64, Ordering};

use vm_memory::bitmap::{Bitmap, NewBitmap, RefSlice, WithBitmapSlice};

const PAGE: usize = 4096;
const FAN_OUT: usize = u64::BITS as usize;

/// The written 4 KiB pages of one region of RAM.
///
/// It is a tree of bitmaps, so draining costs in proportion to the pages written, not to the RAM.
#[derive(Debug, Default)]
pub struct WriteLog {
    pages: usize,
    /// The first level has a bit for each page, and every other a bit for each word of the level
    /// before. The last is one word.
    levels: Vec<Box<[AtomicU64]>>,
}

impl WriteLog {
    /// An empty log for a region of this size.
    pub fn new(bytes: usize) -> Self {
        let pages = bytes.div_ceil(PAGE);
        let mut levels = Vec::new();
        let mut bits = pages;
        while bits > 0 {
            let words = bits.div_ceil(FAN_OUT);
            levels.push((0..words).map(|_| AtomicU64::new(0)).collect());
            bits = if words == 1 { 0 } else { words };
        }
        Self { pages, levels }
    }

    /// Empties the log, passing each written page's number in the region to `each`, lowest first.
    pub fn drain(&self, mut each: impl FnMut(usize)) {
        if let Some(top) = self.levels.len().checked_sub(1) {
            self.drain_word(top, 0, &mut each);
        }
    }

    // Marking goes up the tree and draining down, so a mark that races with a drain is reported
    // by that drain or by the next.
    fn drain_word(&self, level: usize, word: usize, each: &mut impl FnMut(usize)) {
        let mut bits = self.levels[level][word].swap(0, Ordering::AcqRel);
        while bits != 0 {
            let index = word * FAN_OUT + bits.trailing_zeros() as usize;
            bits &= bits - 1;
            match level {
                0 => each(index),
                _ => self.drain_word(level - 1, index, each),
            }
        }
    }

    fn mark(&self, page: usize) {
        let mut index = page;
        for level in &self.levels {
            level[index / FAN_OUT].fetch_or(1 << (index % FAN_OUT), Ordering::AcqRel);
            index /= FAN_OUT;
        }
    }
}

impl<'a> WithBitmapSlice<'a> for WriteLog {
    type S = RefSlice<'a, Self>;
}

impl Bitmap for WriteLog {
    fn mark_dirty(&self, offset: usize, len: usize) {
        if len > 0 {
            let end = offset.saturating_add(len).div_ceil(PAGE).min(self.pages);
            (offset / PAGE..end).for_each(|page| self.mark(page));
        }
    }

    fn dirty_at(&self, offset: usize) -> bool {
        let page = offset / PAGE;
        page < self.pages
            && self.levels[0][page / FAN_OUT].load(Ordering::Acquire) & (1 << (page % FAN_OUT)) != 0
    }

    fn slice_at(&self, offset: usize) -> RefSlice<'_, Self> {
        RefSlice::new(self, offset)
    }
}

impl NewBitmap for WriteLog {
    fn with_len(bytes: usize) -> Self {
        Self::new(bytes)
    }
}
