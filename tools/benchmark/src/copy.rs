//! The `copy` baseline: one thread's `memcpy` of a row's pages between two resident buffers.

use std::hint::black_box;
use std::time::Instant;

use coppice_probe::pattern::{PAGE_WORDS, dirtied, dirtied_words};

use crate::probe::{ARENA_PAGES, Change};
use crate::report::Baseline;

pub const COPY: Baseline = Baseline::new("copy");

#[derive(Clone)]
#[repr(align(4096))]
struct Page([u64; PAGE_WORDS as usize]);

pub struct Buffers {
    ram: Vec<Page>,
    saved: Vec<Page>,
}

impl Buffers {
    pub fn new() -> Self {
        let resident = || vec![Page([1; _]); ARENA_PAGES as usize];
        Self { ram: resident(), saved: resident() }
    }

    /// The microseconds to copy over pages that were just changed, as a rollback does.
    pub fn restore(&mut self, change: Change) -> f64 {
        let pages = self.dirty(change);
        copy(&pages, &self.saved, &mut self.ram)
    }

    /// The microseconds to copy out pages that were just changed, as a checkpoint does.
    pub fn save(&mut self, change: Change) -> f64 {
        let pages = self.dirty(change);
        copy(&pages, &self.ram, &mut self.saved)
    }

    /// Writes what the guest writes, so that the caches hold as much. Returns the pages, sorted.
    fn dirty(&mut self, change: Change) -> Vec<u64> {
        let mut pages: Vec<_> = change.pages(ARENA_PAGES).collect();
        for &page in &pages {
            for word in dirtied_words() {
                self.ram[page as usize].0[word as usize] = dirtied(page, word, change.value);
            }
        }
        black_box(&mut self.ram);
        pages.sort_unstable();
        pages
    }
}

fn copy(pages: &[u64], from: &[Page], to: &mut [Page]) -> f64 {
    let start = Instant::now();
    for &page in pages {
        to[page as usize].0.copy_from_slice(&from[page as usize].0);
    }
    black_box(to);
    start.elapsed().as_secs_f64() * 1e6
}
