//! Sharing a large snapshot's own pages between the VMs that start from it.
//!
//! A new VM maps the base and copies what differs. When that is a lot and happens often, the
//! changed stretches are written once to a memfd, a *slab*, which each VM maps over the base.
//!
//! Whoever maps a slab can read all of it, even what it then overwrites. So a slab serves only its
//! source and what descends from that, and never a sibling.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex};

use crate::index::{Index, WeakIndex};
use crate::mapping::{HUGE_PAGE_PAGES, Mapping, make_huge_page};
use crate::sparse::Sparse;
use crate::{Error, Memory, PAGE_SIZE, Page, PageNumber, covers, memfd, union};

/// Fewer pages than this are always copied.
const SMALL: usize = 1024;
/// A slab is made of chunks of 2 MiB.
const CHUNK: u32 = HUGE_PAGE_PAGES;
const NEARLY_FULL: u32 = CHUNK / 8 * 7;
/// A chunk with fewer changed pages than this is not worth its size.
const DENSE: usize = 32;
/// Runs this close are joined, to save mappings.
const GAP: u32 = 2 * CHUNK;
/// Each run costs every VM two mappings, and a process gets 65,530.
const MAX_RUNS: usize = 64;
/// How far back an ancestor is looked for, to share its slab; and to make one of it.
const ANCESTORS: usize = 4096;
const NEAR_ANCESTORS: usize = 8;
/// An ancestor is near if at most one in so many pages differ.
const NEAR: usize = 8;

/// Stretches of one snapshot's memory, in a file at their own offsets.
pub struct Slab {
    file: File,
    runs: Vec<Range<u32>>,
    /// The snapshot's changed pages outside the runs.
    rest: Vec<PageNumber>,
    /// Weak, so that a running VM does not keep a deleted snapshot's pages.
    source: WeakIndex,
    total: Arc<AtomicU64>,
}

impl Slab {
    /// The file to map.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The ranges of pages to map, ascending.
    pub fn runs(&self) -> &[Range<u32>] {
        &self.runs
    }

    /// Whether the page is mapped from this slab.
    pub fn covers(&self, page: PageNumber) -> bool {
        covers(&self.runs, page)
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        self.total.fetch_sub(bytes(&self.runs), Ordering::Relaxed);
    }
}

/// How to give a new VM some memory: map its base, map the slab over that, copy the pages.
pub struct Placement {
    /// The slab, if one helps.
    pub slab: Option<Arc<Slab>>,
    /// The pages to copy, ascending.
    pub copy: Vec<PageNumber>,
}

impl Placement {
    /// Whether `memory` has too few pages of its own ever to get a slab.
    pub fn is_always_copied(memory: &Memory) -> bool {
        memory.index.len() < SMALL
    }
}

/// The slabs in use. Each lasts while a VM maps it, and a moment longer.
#[derive(Default)]
pub struct Slabs {
    state: Mutex<State>,
    /// A build has ended.
    built: Condvar,
    total: Arc<AtomicU64>,
}

#[derive(Default)]
struct State {
    live: Vec<Weak<Slab>>,
    /// The newest slab and its source, for forks that come and go one at a time.
    newest: Option<(Arc<Slab>, Arc<Memory>)>,
    /// The sources of the slabs that are being written, which takes as long as their disk does.
    building: Vec<Arc<Memory>>,
    /// Pages of large placements copied since a slab was last built.
    copied: usize,
    /// Whether there was a large placement since the last trim.
    busy: bool,
}

impl Slabs {
    /// Plans the first of `count` placements of `memory`.
    ///
    /// A slab is built once copying would have cost as much, so a snapshot that is placed once
    /// never pays for one, and one that is placed often pays at most twice. It takes at most `room`
    /// bytes.
    pub fn place(&self, memory: &Memory, count: usize, room: u64) -> Result<Placement, Error> {
        if Placement::is_always_copied(memory) {
            return Ok(Placement { slab: None, copy: memory.index.pages() });
        }
        let mut state = self.state.lock();
        state.busy = true;
        let would_serve = |source: &Arc<Memory>| descends(memory, &source.index.downgrade());
        self.built.wait_while(&mut state, |state| state.building.iter().any(would_serve));
        let nearest = state
            .live
            .iter()
            .filter_map(|slab| over(slab.upgrade()?, memory))
            .min_by_key(|placement| placement.copy.len())
            .filter(|placement| placement.copy.len() < memory.index.len())
            .unwrap_or_else(|| Placement { slab: None, copy: memory.index.pages() });
        if nearest.copy.len() < SMALL {
            return Ok(nearest);
        }

        // One that is placed alone is likely to have siblings, which can share only an ancestor's.
        let ancestor = if count == 1 { farthest_near_ancestor(memory) } else { None };
        let source = Arc::new(ancestor.unwrap_or_else(|| memory.clone()));
        let mut rest = source.index.pages();
        let runs = dense_runs(&rest);
        rest.retain(|&page| !covers(&runs, page));
        let copy = union(memory.diff(&source), &rest);
        let saving = nearest.copy.len().saturating_sub(copy.len());
        let worth = ((state.copied + saving * count) * PAGE_SIZE) as u64;
        if saving < SMALL || bytes(&runs) > worth.min(room) {
            state.copied += saving;
            return Ok(nearest);
        }

        state.building.push(source.clone());
        drop(state);
        let slab = self.build(&source, runs, rest);
        let mut state = self.state.lock();
        state.building.retain(|other| !Arc::ptr_eq(other, &source));
        self.built.notify_all();
        let slab = Arc::new(slab?);
        state.live.push(Arc::downgrade(&slab));
        state.newest = Some((slab.clone(), source));
        state.copied = 0;
        Ok(Placement { slab: Some(slab), copy })
    }

    fn build(
        &self,
        memory: &Memory,
        runs: Vec<Range<u32>>,
        rest: Vec<PageNumber>,
    ) -> Result<Slab, Error> {
        let file = memfd("coppice-slab", memory.base().bytes())?;
        // It counts from now, so that builds side by side do not each take all of the room.
        self.total.fetch_add(bytes(&runs), Ordering::Relaxed);
        let source = memory.index.downgrade();
        let total = self.total.clone();
        let slab = Slab { file, runs, rest, source, total };
        make_huge_pages(memory, &slab)?;
        memory.write_ranges(&slab.runs, &mut Sparse::new(&slab.file, "a memfd".as_ref()))?;
        // That may have read all of the base, which the VMs that map the slab will not need.
        memory.release_base();
        Ok(slab)
    }

    /// The size of all slabs.
    pub fn bytes(&self) -> u64 {
        self.total.load(Ordering::Relaxed)
    }

    /// Lets go of slabs that no VM maps, unless there was a large placement since the last call.
    pub fn trim(&self) {
        let Some(mut state) = self.state.try_lock() else { return };
        if !std::mem::take(&mut state.busy) {
            state.newest = None;
        }
        state.live.retain(|slab| slab.strong_count() > 0);
    }
}

/// Puts a huge page under each chunk that will be nearly full, while the host has any. Each VM that
/// only reads such a chunk is spared a page table, and its faults.
fn make_huge_pages(memory: &Memory, slab: &Slab) -> Result<(), Error> {
    let chunks = memory.base().pages() / CHUNK;
    let mut filled = vec![0; chunks as usize + 1];
    memory.for_each_in(&slab.runs, |page: PageNumber, _: &Page| {
        filled[(page.0 / CHUNK) as usize] += 1;
        Ok(())
    })?;
    let mapping = Mapping::aligned(&slab.file, memory.base().pages() as usize);
    let mapping = mapping.map_err(Error::Allocate)?;
    let mut full = (0..chunks).filter(|&chunk| filled[chunk as usize] >= NEARLY_FULL);
    // SAFETY: each chunk lies in the mapping.
    full.all(|chunk| unsafe { make_huge_page(mapping.page(chunk * CHUNK)) });
    Ok(())
}

/// The placement of `memory` over `slab`, if it descends from its source and that still exists.
fn over(slab: Arc<Slab>, memory: &Memory) -> Option<Placement> {
    let source = descends(memory, &slab.source).then(|| memory.index.upgrade(&slab.source))??;
    Some(Placement { copy: union(memory.index.diff(&source), &slab.rest), slab: Some(slab) })
}

fn descends(memory: &Memory, source: &WeakIndex) -> bool {
    memory.index.downgrade().is(source)
        || memory.lineage.indexes().take(ANCESTORS).any(|ancestor| ancestor.is(source))
}

fn farthest_near_ancestor(memory: &Memory) -> Option<Memory> {
    let index = &memory.index;
    let ancestors = memory.lineage.indexes().filter_map(|ancestor| index.upgrade(ancestor));
    let is_near = |ancestor: &Index| index.diff(ancestor).len() <= index.len() / NEAR;
    let farthest = ancestors.take(NEAR_ANCESTORS).take_while(is_near).last()?;
    Some(memory.with_index(farthest))
}

/// The longest stretches of chunks that are mostly worth sharing, ascending.
fn dense_runs(pages: &[PageNumber]) -> Vec<Range<u32>> {
    let mut runs: Vec<Range<u32>> = Vec::new();
    let chunks = pages.chunk_by(|a, b| a.0 / CHUNK == b.0 / CHUNK);
    for chunk in chunks.filter(|chunk| chunk.len() >= DENSE) {
        let start = chunk[0].0;
        let end = chunk[chunk.len() - 1].0 + 1;
        match runs.last_mut() {
            Some(last) if start - last.end <= GAP => last.end = end,
            _ => runs.push(start..end),
        }
    }
    runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
    runs.truncate(MAX_RUNS);
    runs.sort_by_key(|run| run.start);
    runs
}

fn bytes(runs: &[Range<u32>]) -> u64 {
    runs.iter().map(|run| (run.len() * PAGE_SIZE) as u64).sum()
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;
    use std::time::Duration;

    use super::*;
    use crate::{Base, External, Pool};

    const BYTES: u64 = 16 << 20;

    fn with_every_other_page(mut memory: Memory, pool: &Pool) -> Memory {
        let kept = pool.keep(&[&[1; PAGE_SIZE]; 2 * SMALL]).unwrap();
        memory.insert((0..).step_by(2).map(PageNumber).zip(kept));
        memory
    }

    #[test]
    fn a_slab_that_waits_for_its_handler_holds_up_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("handler");
        let _listener = UnixListener::bind(&socket).unwrap();
        let (handler, never_run) =
            External::connect(&socket, BYTES, Duration::from_secs(60)).unwrap();
        let pool = Pool::new("test", 2 * BYTES).unwrap();
        let slow = Memory::from_handler(handler, BYTES, pool.clone()).unwrap();
        let slow = with_every_other_page(slow, &pool);
        let quick = Memory::new(Base::seal(memfd("test", BYTES).unwrap()).unwrap(), pool.clone());
        let quick = with_every_other_page(quick.unwrap(), &pool);

        let slabs = Slabs::default();
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| slabs.place(&slow, 8, u64::MAX));
            while slabs.bytes() == 0 && !waiting.is_finished() {
                std::thread::yield_now();
            }
            assert!(slabs.place(&quick, 8, u64::MAX).unwrap().slab.is_some());
            assert!(!waiting.is_finished());
            drop(never_run);
            assert!(waiting.join().unwrap().is_err());
        });
    }
}
