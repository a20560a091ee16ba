//! What the store does by itself: writing behind, and keeping within memory and descriptors.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_snapshot::{SandboxId, held_descriptors};
use parking_lot::Mutex;

use super::load::WORKING_SET;
use super::persist::Wanted;
use super::{HINTS, Store};
use crate::error::Result;
use crate::sandbox::Sandbox;
use crate::tenant::Shared;

/// Snapshots start to leave memory above this share of either budget, in tenths, and stop below that.
const HIGH: u64 = 7;
const LOW: u64 = 5;
/// How many sandboxes are written with one sync.
const BATCH: usize = 2048;
/// After a failure, which is most likely a full disk.
const RETRY: Duration = Duration::from_secs(10);
const EVERY: Duration = Duration::from_secs(1);

/// Sandboxes whose records are missing or out of date.
#[derive(Default)]
pub struct Unsaved {
    /// Since the last round. Most of these are about to run, and need no record.
    new: Mutex<HashSet<SandboxId>>,
    due: Mutex<HashSet<SandboxId>>,
    /// When relieving memory last failed to free enough.
    futile: Mutex<Option<Instant>>,
}

impl Shared {
    /// Has the sandbox written before long, if it is not running then.
    pub fn note_change(&self, id: SandboxId) {
        if let Some(store) = &self.store {
            store.unsaved.new.lock().insert(id);
        }
    }

    /// One round of the store's background work. Returns how long to wait for the next.
    pub fn write_behind(self: &Arc<Self>) -> Duration {
        let Some(store) = &self.store else { return RETRY };
        store.staging.drop_abandoned();
        let written = store.write_unsaved(self);
        store.unsaved.due.lock().extend(store.unsaved.new.lock().drain());
        let done = [written, store.collect(self), store.write_hints(), store.evict_snapshots(self)];
        match done.into_iter().collect() {
            Ok(()) => EVERY,
            Err::<(), _>(error) => {
                self.warn(format_args!("cannot keep the store up to date: {error}"));
                RETRY
            }
        }
    }

    /// Before a request that needs memory, and with no sandbox's state locked: if that or descriptors
    /// run short, moves snapshots to the store. If that fails, the request meets the budget.
    pub fn make_room(self: &Arc<Self>) {
        if let Some(store) = &self.store {
            let _ = store.evict_snapshots(self);
        }
    }

    /// Writes every snapshot, and every sandbox that is not running. Golden snapshots that nothing
    /// descends from are dropped instead.
    pub fn write_everything(self: &Arc<Self>) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let _ = store.write_hints();
        store.write_all(self)?;
        let mut registry = self.registry.lock();
        let unused = registry
            .tree
            .nodes()
            .into_iter()
            .filter(|(_, node)| node.value.golden && !node.is_held() && !node.has_children());
        for id in unused.map(|(id, _)| id).collect::<Vec<_>>() {
            registry.tree.remove(id);
        }
        drop(registry);
        store.collect(self)
    }
}

impl Store {
    fn write_unsaved(&self, tenant: &Arc<Shared>) -> Result<()> {
        // Held throughout, so that whoever comes next knows that these are written.
        let mut due = self.unsaved.due.lock();
        let (ids, mut outcome): (Vec<_>, _) = (due.iter().copied().collect(), Ok(()));
        for ids in ids.chunks(BATCH) {
            let written = in_bulk(ids, |ids| {
                let registry = tenant.registry.lock();
                let cores: Vec<_> =
                    ids.iter().filter_map(|&id| registry.sandbox_by_id(id)).collect();
                drop(registry);
                let sandboxes: Vec<_> =
                    cores.into_iter().map(|inner| tenant.handle(inner)).collect();
                self.write(tenant, &Wanted { sandboxes: &sandboxes, ..Wanted::default() })?;
                ids.iter().for_each(|id| _ = due.remove(id));
                Ok(())
            });
            outcome = outcome.and(written);
        }
        outcome
    }

    fn write_all(&self, tenant: &Arc<Shared>) -> Result<()> {
        self.unsaved.due.lock().extend(self.unsaved.new.lock().drain());
        let sandboxes = self.write_unsaved(tenant);
        let registry = tenant.registry.lock();
        let nodes = registry
            .tree
            .nodes()
            .into_iter()
            .filter(|(_, node)| !node.value.durable && !node.value.golden);
        let nodes: Vec<_> = nodes.map(|(id, _)| id).collect();
        drop(registry);
        sandboxes.and(in_bulk(&nodes, |nodes| {
            self.write(tenant, &Wanted { nodes, ..Wanted::default() })
        }))
    }

    fn evict_snapshots(&self, tenant: &Arc<Shared>) -> Result<()> {
        let memory_above =
            |tenths| tenant.used_bytes() > tenant.limits.max_memory_bytes / 10 * tenths;
        let above =
            |tenths| memory_above(tenths) || held_descriptors() > self.descriptors / 10 * tenths;
        if !above(HIGH)
            || self
                .unsaved
                .futile
                .lock()
                .is_some_and(|when| when.elapsed() < EVERY && tenant.room() > 0)
        {
            return Ok(());
        }
        // All is written before any is dropped, since a layer is written against its parent. For
        // the same reason, what running sandboxes stand on stays.
        let written = self.write_all(tenant);
        let homes: HashSet<_> =
            tenant.running().iter().filter_map(Sandbox::rollback_layer).collect();
        let layers = self.layers.lock();
        let warm = layers
            .all
            .values()
            .filter_map(|layer| Some((layer.handle.last_used()?, layer.handle.clone())));
        let mut warm: Vec<_> = warm.filter(|(_, handle)| !homes.contains(&handle.id)).collect();
        drop(layers);
        warm.sort_unstable_by_key(|(when, _)| *when);

        let mut freed = false;
        for (_, handle) in warm.into_iter().take_while(|_| above(LOW)) {
            // A mapped golden file is the page cache's to drop, and pages over it hold no descriptor.
            if handle.resident().is_some_and(|snapshot| {
                snapshot.memory.base().is_in_memory()
                    || (snapshot.origin.is_some() && memory_above(LOW))
            }) {
                freed = true;
                if handle.evict().is_some_and(|snapshot| snapshot.origin.is_none()) {
                    tenant.measure_bases();
                }
            }
        }
        tenant.measure_bases();
        *self.unsaved.futile.lock() = (!freed).then(Instant::now);
        written
    }

    /// Saves the working sets that have grown.
    fn write_hints(&self) -> Result<()> {
        let _writing = self.writing.lock();
        let mut layers = self.layers.lock();
        let grown = layers.all.iter_mut().filter_map(|(id, layer)| {
            let windows = layer
                .live
                .upgrade()
                .filter(|snapshot| snapshot.origin.is_none())?
                .memory
                .working_set()?;
            (std::mem::replace(&mut layer.hinted, windows.len()) < windows.len())
                .then_some((*id, windows))
        });
        let grown: Vec<_> = grown.collect();
        drop(layers);
        let mut batch = self.folder.batch();
        for (id, windows) in grown {
            batch.write(HINTS, id.to_string(), |writer| writer.encode(WORKING_SET, &windows))?;
        }
        Ok(batch.commit()?)
    }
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
