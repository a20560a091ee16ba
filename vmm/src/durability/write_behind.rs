//! Writing behind, and keeping within memory and descriptors by moving snapshots to the store.

use std::collections::HashSet;
use std::fmt::Display;
use std::time::{Duration, Instant};

use coppice_api::Result;
use coppice_snapshot::held_descriptors;
use coppice_store::Store;
use rustix::process::{Resource, getrlimit};

use super::{Durability, Wanted};

/// Snapshots start to leave memory above this share of either budget, in tenths, and stop below that.
const HIGH: u64 = 7;
const LOW: u64 = 5;
/// How many sandboxes are written with one sync.
const BATCH: usize = 2048;
/// After a failure, which is most likely a full disk.
const RETRY: Duration = Duration::from_secs(10);
const EVERY: Duration = Duration::from_secs(1);
/// Memory that is loaded takes a mapping too, and a process gets 65,530.
const MAX_DESCRIPTORS: u64 = 16 << 10;

impl Durability {
    /// One round of the store's background work. Returns how long to wait for the next.
    pub fn write_behind(&self) -> Duration {
        let Some(store) = &self.store else { return RETRY };
        store.drop_abandoned_uploads();
        let written = self.write_due();
        // Most of these are about to run, and will need no record.
        self.take_changes();
        let done = [written, store.collect(), store.write_hints(), self.evict_snapshots(store)];
        match done.into_iter().collect::<Result<()>>() {
            Ok(()) => EVERY,
            Err(error) => {
                tracing::warn!("cannot keep the store up to date: {error}");
                RETRY
            }
        }
    }

    /// Before a request that needs memory, and with no sandbox's state locked: if that or descriptors
    /// run short, moves snapshots to the store. If that fails, the request meets the budget.
    pub fn make_room(&self) {
        if let Some(store) = &self.store {
            let _ = self.evict_snapshots(store);
        }
    }

    /// Writes every snapshot, and every sandbox that is not running. Golden snapshots that nothing
    /// descends from are dropped instead.
    pub fn write_everything(&self) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let _ = store.write_hints();
        self.write_all()?;
        let mut catalog = self.catalog.lock();
        let golden = catalog.tree.nodes().into_iter().filter(|(_, node)| node.value.golden);
        let unused = golden.filter(|(_, node)| !node.is_held() && !node.has_children());
        for id in unused.map(|(id, _)| id).collect::<Vec<_>>() {
            catalog.tree.remove(id);
        }
        drop(catalog);
        store.collect()
    }

    fn take_changes(&self) {
        let mut due = self.due.lock();
        due.extend(self.catalog.lock().take_changes());
    }

    fn write_due(&self) -> Result<()> {
        // Held throughout, so that whoever comes next knows that these are written.
        let mut due = self.due.lock();
        let ids: Vec<_> = due.iter().copied().collect();
        let mut outcome = Ok(());
        for ids in ids.chunks(BATCH) {
            let written = in_bulk(ids, |ids| {
                let sandboxes: Vec<_> = ids.iter().filter_map(|&id| self.table.get(id)).collect();
                self.write(&Wanted { sandboxes: &sandboxes, ..Wanted::default() })?;
                for id in ids {
                    due.remove(id);
                }
                Ok(())
            });
            outcome = outcome.and(written);
        }
        outcome
    }

    fn write_all(&self) -> Result<()> {
        self.take_changes();
        let sandboxes = self.write_due();
        let catalog = self.catalog.lock();
        let nodes = catalog.tree.nodes().into_iter();
        let nodes = nodes.filter(|(_, node)| !node.value.durable && !node.value.golden);
        let nodes: Vec<_> = nodes.map(|(id, _)| id).collect();
        drop(catalog);
        sandboxes.and(in_bulk(&nodes, |nodes| self.write(&Wanted { nodes, ..Wanted::default() })))
    }

    fn evict_snapshots(&self, store: &Store) -> Result<()> {
        let budget = &self.budget;
        let memory_above = |tenths| budget.used_bytes() > budget.max_bytes / 10 * tenths;
        let above =
            |tenths| memory_above(tenths) || held_descriptors() > self.descriptors / 10 * tenths;
        let was_futile = || self.futile_eviction.lock().is_some_and(|when| when.elapsed() < EVERY);
        if !above(HIGH) || (was_futile() && budget.room() > 0) {
            return Ok(());
        }
        // All is written before any is dropped, since a layer is written against its parent. For
        // the same reason, what running sandboxes stand on stays.
        let written = self.write_all();
        let running = self.table.running();
        let needed: HashSet<_> =
            running.iter().filter_map(|it| it.summary()?.rollback_target).collect();
        let candidates = store.resident().into_iter().filter(|handle| !needed.contains(&handle.id));

        let mut freed = false;
        for handle in candidates.take_while(|_| above(LOW)) {
            // A mapped golden file is the page cache's to drop, and pages over it hold no descriptor.
            let would_help = handle.resident().is_some_and(|snapshot| {
                snapshot.memory.base().is_in_memory()
                    || (snapshot.origin.is_some() && memory_above(LOW))
            });
            if would_help {
                freed = true;
                if handle.evict().is_some_and(|snapshot| snapshot.origin.is_none()) {
                    budget.measure_bases();
                }
            }
        }
        budget.measure_bases();
        *self.futile_eviction.lock() = (!freed).then(Instant::now);
        written
    }
}

/// How many descriptors snapshots may keep open: half of the process's.
pub(super) fn descriptor_budget() -> u64 {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2).min(MAX_DESCRIPTORS)
}

/// Writes all together or, if that fails, one by one, so that one that cannot be written does not
/// take the others with it. After a few more failures the cause is taken to be the disk.
fn in_bulk<T: Display>(all: &[T], mut write: impl FnMut(&[T]) -> Result<()>) -> Result<()> {
    const PATIENCE: usize = 16;
    write(all).or_else(|_| {
        let failures = all.chunks(1).filter_map(|one| Some(write(one).err()?.context(&one[0])));
        failures.take(PATIENCE).reduce(|first, _| first).map_or(Ok(()), Err)
    })
}
