//! Counting the memory that VMs share with no other, for the tenant's budget.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use coppice_snapshot::{PAGE_SIZE, PageNumber};

use super::dirty::Bitmap;

/// One VM's part of a total, for as long as this lives.
pub struct Share {
    bytes: u64,
    total: Arc<AtomicU64>,
}

/// The pages that a VM has its own copy of.
pub struct Private {
    pub set: Bitmap,
    pub share: Share,
}

impl Share {
    pub fn of(total: Arc<AtomicU64>) -> Self {
        Self { bytes: 0, total }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn set(&mut self, bytes: u64) {
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        self.total.fetch_add(change, Relaxed);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl Private {
    pub fn add(&mut self, pages: &[PageNumber]) {
        let added = pages.iter().filter(|&&page| self.set.set(page, true)).count();
        self.share.set(self.share.bytes + (added * PAGE_SIZE) as u64);
    }

    pub fn remove(&mut self, pages: &[PageNumber]) {
        let removed = pages.iter().filter(|&&page| self.set.set(page, false)).count();
        self.share.set(self.share.bytes - (removed * PAGE_SIZE) as u64);
    }
}
