//! Which pages have been written: KVM's log of the guest's writes, plus the devices' own.

use std::sync::Arc;

use coppice_snapshot::{PageNumber, union};
use kvm_ioctls::VmFd;

use super::slot::{Slot, Slots};
use crate::kvm::{self, Error};

/// A bit for each page of RAM. A slot always starts and ends on a word.
pub struct Bitmap(Box<[u64]>);

impl Bitmap {
    pub fn new(pages: u32) -> Self {
        Self(vec![0; pages.div_ceil(64) as usize].into())
    }

    pub fn get(&self, page: PageNumber) -> bool {
        self.0[page.0 as usize / 64] & 1 << (page.0 % 64) != 0
    }

    /// Returns whether the bit changed.
    pub fn set(&mut self, page: PageNumber, value: bool) -> bool {
        let word = &mut self.0[page.0 as usize / 64];
        let bit = 1 << (page.0 % 64);
        let changed = (*word & bit != 0) != value;
        if changed {
            *word ^= bit;
        }
        changed
    }

    /// The pages that are set, ascending.
    pub fn pages(&self) -> Vec<PageNumber> {
        const STRIDE: usize = 8;
        let mut pages = Vec::new();
        for (n, words) in self.0.chunks(STRIDE).enumerate() {
            if words.iter().fold(0, |any, word| any | word) == 0 {
                continue;
            }
            for (mut word, index) in words.iter().copied().zip(n * STRIDE..) {
                while word != 0 {
                    pages.push(PageNumber(index as u32 * 64 + word.trailing_zeros()));
                    word &= word - 1;
                }
            }
        }
        pages
    }
}

/// Reading it takes nothing away; only [`DirtyLog::clear`] does.
pub struct DirtyLog {
    vm: Arc<VmFd>,
    slots: Vec<Slot>,
    /// KVM's log as last read.
    guest: Bitmap,
    /// The devices' writes, taken from their log so far, and what has been put back.
    devices: Vec<PageNumber>,
}

impl DirtyLog {
    pub fn new(slots: &Slots) -> Self {
        let vm = slots.vm.clone();
        let guest = Bitmap::new(slots.pages());
        Self { vm, slots: slots.iter().cloned().collect(), guest, devices: Vec::new() }
    }

    /// The dirty pages, ascending.
    pub fn read(&mut self) -> Result<Vec<PageNumber>, Error> {
        let mut written = Vec::new();
        for slot in &self.slots {
            let words = slot.pages.start as usize / 64..slot.pages.end.div_ceil(64) as usize;
            // SAFETY: these words have a bit for each of the slot's pages.
            unsafe { kvm::get_dirty_log(&self.vm, slot.number, &mut self.guest.0[words]) }?;
            slot.region.bitmap().drain(|n| written.push(PageNumber(slot.pages.start + n as u32)));
        }
        self.devices = union(std::mem::take(&mut self.devices), &written);
        Ok(union(self.guest.pages(), &self.devices))
    }

    /// Marks clean what the last read returned, except that `keep` stay writable, and so dirty.
    /// Returns those, ascending.
    pub fn clear(
        &mut self,
        keep: impl Iterator<Item = PageNumber>,
    ) -> Result<Vec<PageNumber>, Error> {
        let mut writable: Vec<_> = keep.filter(|&page| self.guest.set(page, false)).collect();
        writable.sort();
        for slot in &self.slots {
            let words = &self.guest.0[slot.pages.start as usize / 64..slot.pages.end as usize / 64];
            let set = |word: &u64| *word != 0;
            if let (Some(first), Some(last)) =
                (words.iter().position(set), words.iter().rposition(set))
            {
                kvm::clear_dirty_log(&self.vm, slot.number, first, &words[first..=last])?;
            }
        }
        self.devices = Vec::new();
        Ok(writable)
    }

    /// Marks ascending pages dirty again.
    pub fn put_back(&mut self, pages: &[PageNumber]) {
        self.devices = union(std::mem::take(&mut self.devices), pages);
    }
}
