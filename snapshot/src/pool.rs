//! Stored pages: counted slots in one sparse memfd.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use crate::mapping::{Mapping, memfd, prefetch};
use crate::{Base, Error, PAGE_SIZE, Page, ZERO_PAGE};

const LINE: usize = 64;
/// How many freed pages a busy pool keeps: reusing one costs a third of getting it from the kernel.
const WARM_PAGES: usize = 16 << 10;

/// What an index says of a page. An id, never a pointer, so that a page's home can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry(u32);

impl Entry {
    /// The page is as the base file has it.
    pub(crate) const BASE: Self = Self(0);
    /// The page is all zeros, and takes no room.
    pub(crate) const ZERO: Self = Self(1);
    const FIRST_SLOT: u32 = 2;

    fn slot(self) -> Option<u32> {
        self.0.checked_sub(Self::FIRST_SLOT)
    }
}

/// Where pages that differ from their base live. A page never changes once it is stored.
pub struct Pool {
    name: &'static str,
    file: File,
    mapping: Mapping,
    slots: Mutex<Slots>,
    /// The bases in memory that its pages lie over.
    bases: Mutex<Vec<Weak<Base>>>,
}

/// A page in a pool that is in no index yet.
pub struct Kept<'a> {
    pool: &'a Pool,
    entry: Entry,
}

impl Kept<'_> {
    /// Hands the hold on it to an index of `pool`.
    pub(crate) fn into_entry(self, pool: &Pool) -> Entry {
        assert!(std::ptr::eq(self.pool, pool), "the page is in another pool");
        ManuallyDrop::new(self).entry
    }
}

impl Drop for Kept<'_> {
    fn drop(&mut self) {
        self.pool.release(&[self.entry]);
    }
}

#[derive(Default)]
struct Slots {
    /// How many index leaves hold each slot that has ever been used.
    holders: Vec<u32>,
    /// Free slots that still have memory behind them.
    warm: Vec<u32>,
    /// Free slots that are holes.
    cold: Vec<u32>,
    used: usize,
    /// Whether a slot was taken since the last trim.
    busy: bool,
}

impl Pool {
    /// An empty pool that can grow to `bytes`. Errors call it the "`name` budget".
    pub fn new(name: &'static str, bytes: u64) -> Result<Arc<Self>, Error> {
        let most = u64::from(u32::MAX - Entry::FIRST_SLOT);
        let pages = (bytes / PAGE_SIZE as u64).clamp(1, most);
        let file = memfd(&format!("coppice-{name}-pool"), pages * PAGE_SIZE as u64)?;
        let mapping = Mapping::writable(&file, pages as usize).map_err(Error::Allocate)?;
        Ok(Arc::new(Self { name, file, mapping, slots: Mutex::default(), bases: Mutex::default() }))
    }

    /// The size of the pages that something still needs.
    pub fn bytes(&self) -> u64 {
        (self.slots.lock().used * PAGE_SIZE) as u64
    }

    /// What the bases under its pages take up, where they are in memory. It asks the kernel.
    pub fn base_bytes(&self) -> u64 {
        let mut bases = self.bases.lock();
        bases.retain(|base| base.strong_count() > 0);
        let sizes = bases.iter().filter_map(|base| base.upgrade()?.file().metadata().ok());
        sizes.map(|file| file.blocks() * 512).sum()
    }

    pub(crate) fn account_for(&self, base: &Arc<Base>) {
        self.bases.lock().extend(base.is_in_memory().then(|| Arc::downgrade(base)));
    }

    /// Returns freed pages to the kernel: all of them, unless pages were stored since the last
    /// call. Meant to be called about once a second, off any hot path.
    pub fn trim(&self) {
        let mut freed = {
            let mut slots = self.slots.lock();
            let keep = if std::mem::take(&mut slots.busy) { WARM_PAGES } else { 0 };
            let excess = slots.warm.len().saturating_sub(keep);
            slots.warm.drain(..excess).collect::<Vec<_>>()
        };
        freed.sort_unstable();
        for run in freed.chunk_by(|a, b| a + 1 == *b) {
            let [offset, len] = [run[0] as usize, run.len()].map(|n| (n * PAGE_SIZE) as u64);
            // If this fails the slots merely keep their memory until they are used again.
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, punch, offset, len);
            self.slots.lock().cold.extend(run.iter().rev());
        }
    }

    /// Keeps a copy of each page, for [`Memory::insert`](crate::Memory::insert). The pages of a
    /// batch wait for memory together, which is faster than one after another.
    pub fn keep(&self, pages: &[&Page]) -> Result<Vec<Kept<'_>>, Error> {
        let mut kept: Vec<_> =
            pages.iter().map(|_| Kept { pool: self, entry: Entry::ZERO }).collect();
        let mut copies = Vec::with_capacity(pages.len());
        let wanted: Vec<_> =
            pages.iter().zip(&mut kept).filter(|(page, _)| ***page != ZERO_PAGE).collect();
        {
            let mut slots = self.slots.lock();
            for (&page, kept) in wanted {
                let slot = self.allocate(&mut slots)?;
                kept.entry = Entry(slot + Entry::FIRST_SLOT);
                copies.push((page, self.mapping.page(slot)));
            }
        }
        copies.iter().for_each(|(_, slot)| prefetch(slot.cast()));
        for (n, &(page, slot)) in copies.iter().enumerate() {
            let (next_page, next_slot) = *copies.get(n + 1).unwrap_or(&(page, slot));
            // SAFETY: the slot is inside the mapping, and was free, so nothing refers to it.
            let lines = unsafe { &mut *slot }.as_chunks_mut::<LINE>().0;
            for (n, (line, from)) in lines.iter_mut().zip(page.as_chunks().0).enumerate() {
                prefetch(next_page.as_ptr().wrapping_add(n * LINE));
                prefetch(next_slot.cast::<u8>().wrapping_add(n * LINE));
                *line = *from;
            }
        }
        Ok(kept)
    }

    /// Keeps a copy of `page`. The caller holds the entry once.
    pub(crate) fn store(&self, page: &Page) -> Result<Entry, Error> {
        if *page == ZERO_PAGE {
            return Ok(Entry::ZERO);
        }
        let slot = self.allocate(&mut self.slots.lock())?;
        // SAFETY: as in `keep`.
        unsafe { self.mapping.page(slot).copy_from_nonoverlapping(page, 1) };
        Ok(Entry(slot + Entry::FIRST_SLOT))
    }

    fn allocate(&self, slots: &mut Slots) -> Result<u32, Error> {
        let slot = match slots.warm.pop().or_else(|| slots.cold.pop()) {
            Some(slot) => slot,
            None if slots.holders.len() < self.mapping.len() => {
                slots.holders.push(0);
                slots.holders.len() as u32 - 1
            }
            None => {
                let bytes = (self.mapping.len() * PAGE_SIZE) as u64;
                return Err(Error::Full { pool: self.name, bytes });
            }
        };
        slots.holders[slot as usize] = 1;
        slots.used += 1;
        slots.busy = true;
        Ok(slot)
    }

    /// The page that `entry` stands for, unless that is the base's.
    ///
    /// # Safety
    /// The entry must be of this pool, and stay held for as long as the reference lives.
    pub(crate) unsafe fn page(&self, entry: Entry) -> Option<&Page> {
        match entry.slot() {
            // SAFETY: a held slot is inside the mapping, and is neither written nor punched.
            Some(slot) => Some(unsafe { &*self.mapping.page(slot) }),
            None => (entry == Entry::ZERO).then_some(&ZERO_PAGE),
        }
    }

    /// Holds each entry once more.
    pub(crate) fn hold(&self, entries: &[Entry]) {
        let mut slots = self.slots.lock();
        for slot in entries.iter().filter_map(|entry| entry.slot()) {
            slots.holders[slot as usize] += 1;
        }
    }

    /// Lets go of each entry once.
    pub(crate) fn release(&self, entries: &[Entry]) {
        let mut slots = self.slots.lock();
        for slot in entries.iter().filter_map(|entry| entry.slot()) {
            slots.holders[slot as usize] -= 1;
            if slots.holders[slot as usize] == 0 {
                slots.used -= 1;
                slots.warm.push(slot);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_pages_go_back_to_the_kernel_once_the_pool_is_quiet() {
        let pool = Pool::new("test", 1 << 20).unwrap();
        let resident = || pool.file.metadata().unwrap().blocks() * 512 / PAGE_SIZE as u64;
        let entries: Vec<_> = (1..=100).map(|n| pool.store(&[n; PAGE_SIZE]).unwrap()).collect();
        pool.release(&entries[10..]);
        pool.trim();
        assert_eq!(resident(), 100);
        pool.trim();
        assert_eq!(resident(), 10);
        // SAFETY: the first ten entries are still held.
        assert_eq!(unsafe { pool.page(entries[9]) }, Some(&[10; PAGE_SIZE]));
    }

    #[test]
    fn a_full_pool_refuses_pages_but_still_takes_zeros() {
        let pool = Pool::new("test", PAGE_SIZE as u64).unwrap();
        let only = pool.store(&[1; PAGE_SIZE]).unwrap();
        assert!(matches!(pool.store(&[2; PAGE_SIZE]), Err(Error::Full { pool: "test", .. })));
        assert_eq!(pool.store(&ZERO_PAGE).unwrap(), Entry::ZERO);
        pool.release(&[only]);
        assert!(pool.store(&[2; PAGE_SIZE]).is_ok());
    }
}
