//! A base's pages, read in place.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{Advice, madvise};

use crate::format::WINDOW;
use crate::mapping::Mapping;
use crate::{HoleGuard, PAGE_SIZE, Page, PageNumber};

/// A mapping of a file that does not change.
pub struct View {
    /// Ahead of the mapping, so that it is dropped while the addresses are still ours.
    _holes: Option<HoleGuard>,
    pub(crate) mapping: Mapping,
    /// A bit for each window that [`Self::is_first_visit`] has been asked about.
    visited: Box<[AtomicU64]>,
}

impl View {
    /// Maps the first `pages` of a file, which may be on disk.
    pub fn of(file: &File, pages: u32) -> io::Result<Self> {
        Ok(Self::over(Mapping::read_only(file, pages as usize)?, true))
    }

    pub(crate) fn over(mapping: Mapping, may_be_on_disk: bool) -> Self {
        let words = mapping.len().div_ceil(WINDOW as usize * 64);
        let start = mapping.page(0).addr();
        let addresses = start..start + mapping.len() * PAGE_SIZE;
        Self {
            _holes: may_be_on_disk.then(|| HoleGuard::new(addresses)),
            mapping,
            visited: (0..words).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// The contents of a page.
    pub fn page(&self, page: PageNumber) -> &Page {
        // SAFETY: the mapping lives as long as `self`, and we never write a filled page. Like every
        // program that maps a file, we must trust others not to write or shorten it under us.
        unsafe { &*self.mapping.page(page.0) }
    }

    /// Notes that the page is wanted, and says whether it is better read from the file than through
    /// [`Self::page`]. A fault there maps 64 KiB, which pays only for a second page of those.
    pub fn is_first_visit(&self, page: PageNumber) -> bool {
        let window = page.0 / WINDOW;
        let word = &self.visited[window as usize / 64];
        let bit = 1 << (window % 64);
        word.load(Relaxed) & bit == 0 && word.fetch_or(bit, Relaxed) & bit == 0
    }

    /// Unmaps what has been read, so that it is only page cache again.
    pub fn release(&self) {
        self.visited.iter().for_each(|word| word.store(0, Relaxed));
        let bytes = self.mapping.len() * PAGE_SIZE;
        // SAFETY: the mapping is ours and is only read, so its pages come back as they were. If
        // this fails they merely stay mapped.
        let _ = unsafe { madvise(self.mapping.page(0).cast(), bytes, Advice::LinuxDontNeed) };
    }
}
