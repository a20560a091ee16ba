//! Taking a new VM's first page faults before anyone waits for them.
//!
//! VMs on one golden file write much the same pages, and each first write costs a fault and a copy.
//! So a spare VM maps that file early, and gets its own copy of the pages that the last two wrote.
//! The copies are the file's: nothing of another sandbox is in them.

use std::fs::File;
use std::os::unix::fs::FileExt;

use coppice_api::Result;
use coppice_snapshot::{PAGE_SIZE, PageNumber};
use kvm_ioctls::VcpuFd;
use rustix::mm::MapFlags;

use super::GuestRam;
use crate::kvm;

/// The most pages that a spare is given: 16 MiB.
pub const MOST_PREFAULTED: usize = 4096;

impl GuestRam {
    /// The pages that a retired VM wrote last, or in which it differs from its golden file, unless they
    /// are too many to look through. Most that a call writes are freed again, and so differ in nothing.
    pub fn footprint(&mut self, base: &File) -> Option<Vec<PageNumber>> {
        let dirty = self.dirty().ok()?;
        let mut pages = self.private.set.pages();
        if pages.len() > 4 * MOST_PREFAULTED {
            return None;
        }
        let mut buffer = [0; PAGE_SIZE];
        pages.retain(|&page| {
            dirty.binary_search(&page).is_ok()
                || base.read_exact_at(&mut buffer, page.offset()).is_ok()
                    && buffer != *self.page(page)
        });
        Some(pages)
    }

    /// Readies the RAM of a spare for a VM that will write these ascending pages of `base`.
    pub fn prefault(&mut self, base: &File, pages: &[PageNumber], vcpu: &VcpuFd) -> Result<()> {
        self.prefaulted = Some(pages.into());
        self.slots.map(base, 0..self.slots.pages(), MapFlags::PRIVATE)?;
        let mut kvm_can = true;
        for run in pages.chunk_by(|a, b| a.0 + 1 == b.0) {
            let run = run[0].0..run[0].0 + run.len() as u32;
            self.slots.make_copies(run.clone())?;
            // KVM can fill in its own tables too, from Linux 6.11 and with EPT or NPT.
            let mut ranges = self.slots.guest_ranges(run);
            kvm_can = kvm_can && ranges.all(|range| kvm::pre_fault(vcpu, range).is_ok());
        }
        Ok(())
    }
}
