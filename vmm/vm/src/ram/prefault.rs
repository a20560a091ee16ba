//! Taking a new VM's first page faults before anyone waits for them.
//!
//! VMs on one golden file write much the same pages, and each first write costs a fault and a copy.
//! So a spare VM maps that file early, and gets its own copy of the pages that the last two wrote.
//! The copies are the file's: nothing of another sandbox is in them.

use coppice_api::Result;
use coppice_snapshot::{Memory, PageNumber};
use kvm_ioctls::VcpuFd;
use rustix::mm::MapFlags;

use super::GuestRam;
use crate::kvm;

/// The most pages that a spare is given: 16 MiB.
const MOST: usize = 4096;

/// Some ascending pages of a golden file.
#[derive(Clone)]
pub struct Footprint {
    base: Memory,
    pages: Vec<PageNumber>,
}

impl Footprint {
    /// The pages that are in both, if there are any.
    pub fn shared_with(&self, other: &Self) -> Option<Self> {
        let in_both = |page: &PageNumber| other.pages.binary_search(page).is_ok();
        let pages: Vec<_> = self.pages.iter().copied().filter(in_both).take(MOST).collect();
        (self.base.shares_base(&other.base) && !pages.is_empty())
            .then(|| Self { base: self.base.clone(), pages })
    }
}

impl GuestRam {
    /// The pages in which a retired VM differs from its golden file, unless they are too many to
    /// look through. A copy that it was given and never used is not among them.
    pub fn footprint(&mut self) -> Option<Footprint> {
        let base = self.golden.clone().filter(|base| base.base().check().is_ok())?;
        self.dirty().ok()?;
        let mut pages = Some(self.private.set.pages()).filter(|pages| pages.len() <= 4 * MOST)?;
        let mut buffer = [0; _];
        pages.retain(|&page| {
            base.base().read_page(page, &mut buffer).is_ok() && buffer != *self.slots.page(page)
        });
        Some(Footprint { base, pages })
    }

    /// Readies the RAM of a spare for a VM that will write these pages.
    pub fn prefault(&mut self, expected: &Footprint, vcpu: &VcpuFd) -> Result<()> {
        let Footprint { base, pages } = self.prefaulted.insert(expected.clone());
        self.slots.map(base.base().file(), 0..self.slots.pages(), MapFlags::PRIVATE)?;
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

    pub fn is_prefaulted(&self) -> bool {
        self.prefaulted.is_some()
    }

    /// Returns whether the base of `memory` is mapped already. If not, all is as in a new spare once
    /// something else has been mapped.
    pub(super) fn take_prefaulted(&mut self, memory: Option<&Memory>) -> Result<bool> {
        let Some(Footprint { base, pages }) = self.prefaulted.take() else { return Ok(false) };
        let fits = memory.is_some_and(|memory| memory.shares_base(&base));
        if fits {
            self.private.add(&pages);
        } else {
            // KVM logs a page that it maps writable.
            self.log.read()?;
            self.log.clear([].into_iter())?;
        }
        Ok(fits)
    }
}
