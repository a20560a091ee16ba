//! The innermost loop of a checkpoint: keeping the pages that really changed.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use coppice_snapshot::{Kept, PAGE_SIZE, Page, PageNumber, Pool, prefetch};

use coppice_api::{ErrorKind, Result};

/// Ascending pages that are in a pool, and in no snapshot yet.
pub type Stored<'pool> = Vec<(PageNumber, Kept<'pool>)>;

/// One dirty page.
pub struct Job<'a, 'pool> {
    page: &'a Page,
    old: &'a Page,
    /// Its copy, if it differs.
    pub stored: Option<Kept<'pool>>,
}

impl<'a> Job<'a, '_> {
    pub fn new(page: &'a Page, old: &'a Page) -> Self {
        Self { page, old, stored: None }
    }
}

/// Room in a pool, which threads fill side by side.
pub struct Shelf<'a> {
    pool: &'a Pool,
    room: u64,
    used: AtomicU64,
    refusal: OnceLock<coppice_snapshot::Error>,
}

impl<'a> Shelf<'a> {
    pub fn new(pool: &'a Pool, room: u64) -> Self {
        Self { pool, room, used: AtomicU64::new(0), refusal: OnceLock::new() }
    }

    /// Does the jobs, unless the room has run out. It is overdrawn by a batch at most.
    pub fn store(&self, jobs: &mut [Job<'_, 'a>]) {
        if self.used.load(Relaxed) > self.room {
            return;
        }
        jobs.iter().flat_map(|job| [job.page, job.old]).for_each(|page| prefetch(page.as_ptr()));
        let changed: Vec<_> = jobs.iter_mut().filter(|job| job.page != job.old).collect();
        let pages: Vec<_> = changed.iter().map(|job| job.page).collect();
        self.used.fetch_add((pages.len() * PAGE_SIZE) as u64, Relaxed);
        match self.pool.keep(&pages) {
            Ok(kept) => {
                changed.into_iter().zip(kept).for_each(|(job, kept)| job.stored = Some(kept))
            }
            Err(error) => drop(self.refusal.set(error)),
        }
    }

    /// Fails unless all of the `dirty` pages have been seen to.
    pub fn check(self, dirty: usize) -> Result<()> {
        if self.used.into_inner() > self.room {
            let needed = (dirty * PAGE_SIZE).div_ceil(1 << 20);
            return Err(ErrorKind::OverBudget.because(format_args!(
                "the memory budget has no room for up to {needed} MiB of changed pages; \
                 delete snapshots or sandboxes, or raise it"
            )));
        }
        self.refusal.into_inner().map_or(Ok(()), |error| Err(error.into()))
    }
}
