//! Stored pages: counted slots in a sparse memfd, and beyond that in a file.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use crate::mapping::{LINE, Mapping, memfd, prefetch};
use crate::{Base, Error, PAGE_SIZE, Page, ZERO_PAGE};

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
    memory: Shelf,
    /// Its slots follow those in memory, and are used only while those are all taken.
    spill: Option<Shelf>,
    slots: Mutex<Slots>,
    /// The bases in memory that its pages lie over.
    bases: Mutex<Vec<Weak<Base>>>,
    /// How many nodes the indexes of its pages have.
    pub(crate) index_nodes: AtomicU64,
}

/// A file of slots.
struct Shelf {
    file: File,
    mapping: Mapping,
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
    /// Of the slots in memory, and of those that spill.
    stocks: [Stock; 2],
    /// Whether a slot was taken since the last trim.
    busy: bool,
}

#[derive(Default)]
struct Stock {
    /// Free slots that still have memory or disk behind them.
    warm: Vec<u32>,
    /// Free slots that are holes.
    cold: Vec<u32>,
    used: usize,
}

impl Pool {
    /// An empty pool that can grow to `bytes`. Errors call it the "`name` budget".
    pub fn new(name: &'static str, bytes: u64) -> Result<Arc<Self>, Error> {
        Self::spilling(name, bytes, None)
    }

    /// As [`Self::new`], with an empty file that takes up to so many bytes more.
    pub fn spilling(
        name: &'static str,
        bytes: u64,
        spill: Option<(File, u64)>,
    ) -> Result<Arc<Self>, Error> {
        let most = u64::from(u32::MAX - Entry::FIRST_SLOT) / 2;
        let pages = |bytes: u64| (bytes / PAGE_SIZE as u64).clamp(1, most) as usize;
        let file = memfd(&format!("coppice-{name}-pool"), (pages(bytes) * PAGE_SIZE) as u64)?;
        let mapping = Mapping::writable(&file, pages(bytes)).map_err(Error::Allocate)?;
        let spill = spill.map(|(file, bytes)| {
            Mapping::read_only(&file, pages(bytes)).map(|mapping| Shelf { file, mapping })
        });
        let spill = spill.transpose().map_err(Error::Allocate)?;
        let memory = Shelf { file, mapping };
        Ok(Arc::new(Self {
            name,
            memory,
            spill,
            slots: Default::default(),
            bases: Default::default(),
            index_nodes: AtomicU64::new(0),
        }))
    }

    /// How much it can keep in memory.
    pub(crate) fn capacity(&self) -> u64 {
        (self.memory.mapping.len() * PAGE_SIZE) as u64
    }

    pub(crate) fn name(&self) -> &'static str {
        self.name
    }

    /// The size of the pages in memory that something still needs.
    pub fn bytes(&self) -> u64 {
        (self.slots.lock().stocks[0].used * PAGE_SIZE) as u64
    }

    /// The same for those that have spilled.
    pub fn spilled_bytes(&self) -> u64 {
        (self.slots.lock().stocks[1].used * PAGE_SIZE) as u64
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
            let excess = slots
                .stocks
                .iter_mut()
                .flat_map(|stock| stock.warm.drain(..stock.warm.len().saturating_sub(keep)));
            excess.collect::<Vec<_>>()
        };
        freed.sort_unstable();
        for run in freed.chunk_by(|&a, &b| a + 1 == b && self.spills(a) == self.spills(b)) {
            let (shelf, first) = self.locate(run[0]);
            let [offset, len] = [first as usize, run.len()].map(|n| (n * PAGE_SIZE) as u64);
            // If this fails the slots merely keep their room until they are used again.
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&shelf.file, punch, offset, len);
            self.stock(&mut self.slots.lock(), run[0]).cold.extend(run.iter().rev());
        }
    }

    /// Keeps a copy of each page, for [`Memory::insert`](crate::Memory::insert). The pages of a
    /// batch wait for memory together, which is faster than one after another.
    pub fn keep(&self, pages: &[&Page]) -> Result<Vec<Kept<'_>>, Error> {
        let mut kept: Vec<_> =
            pages.iter().map(|_| Kept { pool: self, entry: Entry::ZERO }).collect();
        let mut copies = Vec::with_capacity(pages.len());
        let mut spills = Vec::new();
        let wanted: Vec<_> =
            pages.iter().zip(&mut kept).filter(|(page, _)| ***page != ZERO_PAGE).collect();
        {
            let mut slots = self.slots.lock();
            for (&page, kept) in wanted {
                let slot = self.allocate(&mut slots)?;
                kept.entry = Entry(slot + Entry::FIRST_SLOT);
                match self.spills(slot) {
                    false => copies.push((page, self.memory.mapping.page(slot))),
                    true => spills.push((page, slot)),
                }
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
        self.write_out(spills).map(|()| kept)
    }

    /// Not through the mapping, where a full disk would be a signal instead of an error.
    fn write_out(&self, mut spills: Vec<(&Page, u32)>) -> Result<(), Error> {
        spills.sort_unstable_by_key(|&(_, slot)| slot);
        spills.chunk_by(|a, b| a.1 + 1 == b.1).try_for_each(|run| {
            let (shelf, first) = self.locate(run[0].1);
            let pages: Vec<Page> = run.iter().map(|(page, _)| **page).collect();
            let offset = u64::from(first) * PAGE_SIZE as u64;
            shelf.file.write_all_at(pages.as_flattened(), offset).map_err(Error::Allocate)
        })
    }

    fn allocate(&self, slots: &mut Slots) -> Result<u32, Error> {
        let all = self.memory.mapping.len() + self.spill.as_ref().map_or(0, |it| it.mapping.len());
        let free = slots.stocks.iter_mut().find_map(|it| it.warm.pop().or_else(|| it.cold.pop()));
        let slot = match free {
            Some(slot) => slot,
            None if slots.holders.len() < all => {
                slots.holders.push(0);
                slots.holders.len() as u32 - 1
            }
            None => return Err(Error::Full { pool: self.name, bytes: (all * PAGE_SIZE) as u64 }),
        };
        slots.holders[slot as usize] = 1;
        slots.busy = true;
        self.stock(slots, slot).used += 1;
        Ok(slot)
    }

    fn spills(&self, slot: u32) -> bool {
        slot as usize >= self.memory.mapping.len()
    }

    fn stock<'a>(&self, slots: &'a mut Slots, slot: u32) -> &'a mut Stock {
        &mut slots.stocks[usize::from(self.spills(slot))]
    }

    /// A slot's file, and its place there.
    fn locate(&self, slot: u32) -> (&Shelf, u32) {
        match &self.spill {
            Some(spill) if self.spills(slot) => (spill, slot - self.memory.mapping.len() as u32),
            _ => (&self.memory, slot),
        }
    }

    /// The page that `entry` stands for, unless that is the base's.
    ///
    /// # Safety
    /// The entry must be of this pool, and stay held for as long as the reference lives.
    pub(crate) unsafe fn page(&self, entry: Entry) -> Option<&Page> {
        match entry.slot().map(|slot| self.locate(slot)) {
            // SAFETY: a held slot is inside its mapping and file, and neither written nor punched.
            Some((shelf, place)) => Some(unsafe { &*shelf.mapping.page(place) }),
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
                let stock = self.stock(&mut slots, slot);
                stock.used -= 1;
                stock.warm.push(slot);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(pool: &Pool, byte: u8) -> Result<Entry, Error> {
        Ok(pool.keep(&[&[byte; PAGE_SIZE]])?.remove(0).into_entry(pool))
    }

    fn resident(shelf: &Shelf) -> u64 {
        shelf.file.metadata().unwrap().blocks() * 512 / PAGE_SIZE as u64
    }

    #[test]
    fn freed_pages_go_back_to_the_kernel_once_the_pool_is_quiet() {
        let pool = Pool::new("test", 1 << 20).unwrap();
        let entries: Vec<_> = (1..=100).map(|n| store(&pool, n).unwrap()).collect();
        pool.release(&entries[10..]);
        pool.trim();
        assert_eq!(resident(&pool.memory), 100);
        pool.trim();
        assert_eq!(resident(&pool.memory), 10);
        // SAFETY: the first ten entries are still held.
        assert_eq!(unsafe { pool.page(entries[9]) }, Some(&[10; PAGE_SIZE]));
    }

    #[test]
    fn a_full_pool_refuses_pages_but_still_takes_zeros() {
        let pool = Pool::new("test", PAGE_SIZE as u64).unwrap();
        let only = store(&pool, 1).unwrap();
        assert!(matches!(store(&pool, 2), Err(Error::Full { pool: "test", .. })));
        assert_eq!(store(&pool, 0).unwrap(), Entry::ZERO);
        pool.release(&[only]);
        assert!(store(&pool, 2).is_ok());
    }

    #[test]
    fn pages_spill_only_while_memory_is_full_and_read_back_from_reused_slots() {
        const PAGE: u64 = PAGE_SIZE as u64;
        let spill = Some((tempfile::tempfile().unwrap(), 6 * PAGE));
        let pool = Pool::spilling("test", 4 * PAGE, spill).unwrap();
        for first in [1, 101] {
            let pages: Vec<Page> = (first..first + 10).map(|n| [n; PAGE_SIZE]).collect();
            let kept = pool.keep(&pages.iter().collect::<Vec<_>>()).unwrap();
            assert_eq!((pool.bytes(), pool.spilled_bytes()), (4 * PAGE, 6 * PAGE));
            assert!(matches!(store(&pool, 1), Err(Error::Full { .. })));
            // SAFETY: `kept` holds them.
            let read = kept.iter().map(|kept| unsafe { pool.page(kept.entry) }.unwrap());
            assert!(read.eq(&pages));
        }
        store(&pool, 1).unwrap();
        assert_eq!((pool.bytes(), pool.spilled_bytes()), (PAGE, 0));
        (0..2).for_each(|_| pool.trim());
        assert_eq!([&pool.memory, pool.spill.as_ref().unwrap()].map(resident), [1, 0]);
    }

    #[test]
    fn a_spill_that_fails_is_an_error_and_holds_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let unwritable = Some((File::open(file.path()).unwrap(), 1 << 20));
        let pool = Pool::spilling("test", PAGE_SIZE as u64, unwritable).unwrap();
        assert!(matches!(pool.keep(&[&[1; PAGE_SIZE]; 3]), Err(Error::Allocate(_))));
        assert_eq!((pool.bytes(), pool.spilled_bytes()), (0, 0));
    }
}
