//! Pages, and the tree of snapshots that share them. Nothing here knows KVM or devices.
//!
//! A [`Memory`] or a [`Disk`] is an immutable [`Base`] file under a persistent index of the pages
//! that differ from it, which live in a [`Pool`]. Cloning one takes constant time, and the
//! difference of two skips all that they share. The [`Tree`] gives them names and lifetimes.

mod base;
mod descriptors;
mod disk;
pub mod file;
pub mod format;
mod holes;
mod index;
pub mod linger;
mod mapping;
mod memory;
mod pool;
mod seal;
mod slab;
mod sparse;
mod temporary;
mod tree;
mod view;

use std::io;
use std::path::PathBuf;

use coppice_api::ErrorKind;
use serde::{Deserialize, Serialize};

pub use base::Base;
pub use descriptors::held_descriptors;
pub use disk::Disk;
pub use holes::HoleGuard;
pub use mapping::{HUGE_PAGE_PAGES, LINE, Mapping, make_huge_page, memfd, prefetch};
pub use memory::lazy::{External, Faults, Pager, Paging, Waiters, check_userfaultfd};
pub use memory::{Load, Memory};
pub use pool::{Kept, Pool};
pub use seal::Seal;
pub use slab::{Placement, Slab, Slabs};
pub use tree::{Cursor, Lifetime, Node, Place, Tree};
pub use view::View;

/// The size of a page of memory, and of a block of disk.
pub const PAGE_SIZE: usize = 4096;

/// The contents of a page.
pub type Page = [u8; PAGE_SIZE];

static ZERO_PAGE: Page = [0; PAGE_SIZE];

/// A page's place in a memory or a disk. Memory is numbered without the guest's address holes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PageNumber(pub u32);

impl PageNumber {
    /// The offset of the page's first byte.
    pub fn offset(self) -> u64 {
        u64::from(self.0) * PAGE_SIZE as u64
    }
}

/// The pages of two ascending lists, ascending and each once.
pub fn union(mut pages: Vec<PageNumber>, more: &[PageNumber]) -> Vec<PageNumber> {
    if !more.is_empty() {
        pages.extend_from_slice(more);
        // The stable sort finds the two runs and merges them in linear time.
        pages.sort();
        pages.dedup();
    }
    pages
}

/// The pages of an ascending list that are not in another.
pub fn without(pages: &[PageNumber], others: &[PageNumber]) -> Vec<PageNumber> {
    let mut others = others.iter().peekable();
    let is_kept = |page: &&PageNumber| {
        while others.next_if(|other| other < page).is_some() {}
        others.peek() != Some(page)
    };
    pages.iter().filter(is_kept).copied().collect()
}

/// Whether the page is in one of these ascending ranges.
pub fn covers(runs: &[std::ops::Range<u32>], page: PageNumber) -> bool {
    runs.get(runs.partition_point(|run| run.end <= page.0)).is_some_and(|run| run.contains(&page.0))
}

/// Why pages could not be kept or read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A pool has no room for another page.
    #[error("the {pool} budget of {} MiB is used up; delete snapshots or raise it", .bytes >> 20)]
    Full {
        /// What the pool holds.
        pool: &'static str,
        /// Its capacity.
        bytes: u64,
    },
    /// A base file is no longer what the snapshots were taken over.
    #[error("{path:?} has changed since it was opened, so the snapshots over it cannot be used")]
    BaseChanged {
        /// The file.
        path: PathBuf,
    },
    /// A file is not what it should be.
    #[error("cannot use {path:?}: {why}")]
    Invalid {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        why: String,
    },
    /// A file of a store is no longer what was written.
    #[error("cannot use {path:?}: it is damaged: {why}")]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        why: String,
    },
    /// A file could not be opened, read or written.
    #[error("cannot {action} {path:?}: {cause}")]
    File {
        /// What was being done.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// A stub's pages have not come yet. They may at another try.
    #[error("the registry has not given the pages of {origin} yet")]
    NotFetched {
        /// The stub's origin.
        origin: String,
    },
    /// Lazy memory could not be filled.
    #[error("{0}")]
    Paging(String),
    /// The host would not give us memory.
    #[error("cannot allocate memory for pages: {0}")]
    Allocate(io::Error),
}

impl Error {
    fn file<E: Into<io::Error>>(
        action: &'static str,
        path: &std::path::Path,
    ) -> impl FnOnce(E) -> Self {
        move |cause| Self::File { action, path: path.into(), cause: cause.into() }
    }

    fn invalid(path: &std::path::Path, why: impl Into<String>) -> Self {
        Self::Invalid { path: path.into(), why: why.into() }
    }
}

impl From<Error> for coppice_api::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Full { .. } => ErrorKind::OverBudget,
            Error::BaseChanged { .. } => ErrorKind::WrongState,
            Error::NotFetched { .. } => ErrorKind::Unavailable,
            Error::File { cause, .. } => ErrorKind::blame(cause),
            Error::Invalid { .. } => ErrorKind::BadRequest,
            Error::Allocate(_) | Error::Damaged { .. } | Error::Paging(_) => ErrorKind::Host,
        };
        kind.caused_by(error)
    }
}
