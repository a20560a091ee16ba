//! Counting the descriptors that snapshots keep open. Like their limit, the count is the process's.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

static HELD: AtomicU64 = AtomicU64::new(0);

/// How many descriptors are open for the bases of memories, and for files of a store.
pub fn held_descriptors() -> u64 {
    HELD.load(Relaxed)
}

/// Counts its owner's descriptors for as long as that lives.
pub(crate) struct Held(u64);

impl Held {
    pub fn new(descriptors: u64) -> Self {
        HELD.fetch_add(descriptors, Relaxed);
        Self(descriptors)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        HELD.fetch_sub(self.0, Relaxed);
    }
}
