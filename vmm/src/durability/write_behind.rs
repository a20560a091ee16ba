//! Writing behind, and keeping within memory and descriptors by moving snapshots to the store.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, Result};
use coppice_snapshot::held_descriptors;
use coppice_store::Store;
use coppice_vm::CancelToken;
use rustix::process::{Resource, getrlimit};

use super::{Durability, Wanted};
use crate::sandbox::{Running, SandboxInner};

/// Snapshots start to leave memory above this share of either budget, in tenths, and stop below that.
const HIGH: u64 = 7;
const LOW: u64 = 5;
/// How many sandboxes are written with one sync.
const BATCH: usize = 2048;
/// How long a change waits to be written, before the time scale. Most forks are gone by then.
const DELAY: Duration = Duration::from_secs(4);
/// A sandbox whose oldest unwritten change is older than this takes no other, before the time scale.
const MOST_BEHIND: Duration = Duration::from_secs(5);
/// How long a write that someone waits for waits for a sandbox's own disk, before the time scale.
const DISK_LIMIT: Duration = Duration::from_secs(20);
/// Sandboxes that fall due this close together share a sync.
const SHORTEST_ROUND: Duration = Duration::from_millis(100);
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
        let delay = DELAY.saturating_mul(self.time_scale);
        let mut done = self.write_due(Running::Capture, delay).and(self.write_new_nodes(delay));
        if self.trouble.lock().is_none_or(|when| when.elapsed() > RETRY) {
            done =
                done.and(store.collect()).and(store.write_hints()).and(self.evict_snapshots(store));
            if let Err(error) = done {
                tracing::warn!("cannot keep the store up to date: {error}");
                *self.trouble.lock() = Some(Instant::now());
            }
        }
        let oldest = self.due.lock().values().min().map_or(Duration::ZERO, Instant::elapsed);
        delay.saturating_sub(oldest).clamp(SHORTEST_ROUND, EVERY)
    }

    /// Before a change: if the store has fallen behind this sandbox, has its caller wait for a write.
    pub fn catch_up(&self, sandbox: &Arc<SandboxInner>, cancel: &CancelToken) {
        if sandbox.backlog_age() > MOST_BEHIND.saturating_mul(self.time_scale)
            && sandbox.is_written_while_running()
            && sandbox.summary().is_some_and(|now| now.machine.check_can_roll_back().is_ok())
        {
            // If this fails, the background meets the same cause and reports it.
            let _ = self.write_running(std::slice::from_ref(sandbox), cancel);
        }
    }

    /// One that is waiting for a disk is waited for, between transactions.
    fn write_running(&self, sandboxes: &[Arc<SandboxInner>], cancel: &CancelToken) -> Result<()> {
        let began = Instant::now();
        let limit = DISK_LIMIT.saturating_mul(self.time_scale);
        loop {
            match self.write(&Wanted { sandboxes, running: Running::Insist, ..Wanted::default() }) {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    if began.elapsed() > limit || cancel.is_cancelled() {
                        return Err(ErrorKind::Host.caused_by(error));
                    }
                    std::thread::sleep(SHORTEST_ROUND);
                }
                written => return written,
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
        store.collect()?;
        store.pin_bases();
        Ok(())
    }

    /// Writes every snapshot and sandbox as it is now.
    pub(super) fn write_present(&self, cancel: &CancelToken) -> Result<()> {
        self.write_running(&self.table.running(), cancel)?;
        self.write_all()
    }

    fn write_new_nodes(&self, delay: Duration) -> Result<()> {
        let nodes = self.catalog.lock().take_new_nodes(delay);
        if nodes.is_empty() {
            return Ok(());
        }
        let try_again = |_: &_| nodes.iter().for_each(|&id| self.catalog.lock().note_new_node(id));
        self.write(&Wanted { nodes: &nodes, ..Wanted::default() }).inspect_err(try_again)
    }

    /// Writes the sandboxes that changed at least `delay` ago.
    fn write_due(&self, running: Running, delay: Duration) -> Result<()> {
        // Held throughout, so that whoever comes next knows that these are written.
        let mut due = self.due.lock();
        let changes = self.catalog.lock().take_changes();
        for (id, since) in changes {
            due.entry(id).or_insert(since);
        }
        let has_vm =
            |id| self.table.get(id).and_then(|it| it.summary()).is_some_and(|it| it.has_vm);
        let ripe = due.iter().filter(|(_, since)| since.elapsed() >= delay).map(|(&id, _)| id);
        let ids: Vec<_> = ripe.filter(|&id| running == Running::Capture || !has_vm(id)).collect();
        // Those that fail are tried again after another delay.
        due.extend(ids.iter().map(|&id| (id, Instant::now())));
        let mut outcome = Ok(());
        for ids in ids.chunks(BATCH) {
            let written = in_bulk(ids, |ids| {
                let sandboxes: Vec<_> = ids.iter().filter_map(|&id| self.table.get(id)).collect();
                self.write(&Wanted { sandboxes: &sandboxes, running, ..Wanted::default() })?;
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
        // A capture takes memory, which may be the very thing that is short.
        let sandboxes = self.write_due(Running::PassOver, Duration::ZERO);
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
        // What has been loaded since can go, and a second of loads can take every descriptor.
        let still_holds =
            |(when, held): (Instant, u64)| when.elapsed() < EVERY && held_descriptors() <= held;
        let was_futile = || self.futile_eviction.lock().is_some_and(still_holds);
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
        *self.futile_eviction.lock() = (!freed).then(|| (Instant::now(), held_descriptors()));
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
