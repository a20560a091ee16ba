//! Giving the host back the pages that a guest has handed to its balloon.

use std::sync::Arc;

use coppice_devices::{Discard, WriteLog};
use coppice_snapshot::{PAGE_SIZE, PageNumber};
use rustix::mm::{Advice, madvise};
use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::GuestRam;
use crate::arch::layout::{HIGH_START, LOW_END};

impl GuestRam {
    /// For a balloon. A discarded page shows whatever is mapped under it.
    pub fn discarder(&mut self) -> Discard {
        let log = Arc::new(WriteLog::new(self.slots.bytes() as usize));
        let ram = self.slots.ram().clone();
        let log = self.discarded.insert(log).clone();
        Arc::new(move |address, len| {
            let Ok(pages) = ram.get_slice(GuestAddress(address), len as usize) else {
                return false;
            };
            let offset =
                if address < HIGH_START { address } else { address - HIGH_START + LOW_END };
            let start = pages.ptr_guard_mut();
            // SAFETY: the range lies in guest RAM, to which there are references only while the VM
            // is paused, and then no device runs.
            let advise = |advice| unsafe { madvise(start.as_ptr().cast(), pages.len(), advice) };
            // Only the shared file that a guest boots on can have holes punched in it.
            let done = advise(Advice::LinuxRemove).or_else(|_| advise(Advice::LinuxDontNeed));
            log.mark_dirty(offset as usize, pages.len());
            done.is_ok()
        })
    }

    /// Counts as our own writes the discards that can have changed a page: those of the VM's own
    /// copies. To count the rest would make the next checkpoint read, and so allocate, them all.
    pub(super) fn log_discards(&self) {
        let Some(discarded) = &self.discarded else { return };
        discarded.drain(|page| {
            let page = PageNumber(page as u32);
            let slot = self.slots.iter().find(|slot| slot.pages.contains(&page.0));
            if let Some(slot) = slot.filter(|_| self.private.set.get(page)) {
                let offset = (page.0 - slot.pages.start) as usize * PAGE_SIZE;
                slot.region.bitmap().mark_dirty(offset, PAGE_SIZE);
            }
        });
    }
}
