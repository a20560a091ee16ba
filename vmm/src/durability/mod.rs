//! What the store is given to keep, and when. The store itself is passive.

mod bases;
mod bundle;
mod describe;
mod recover;
mod transfer;
mod whole;
mod write_behind;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use coppice_api::{Error, ErrorKind, Result, SandboxId, SnapshotId, StoreDamage};
use coppice_snapshot::{Lifetime, Place};
use coppice_store::{
    Key, Room, SandboxWrite, Settings, SnapshotRecord, SnapshotWrite, Store, Transaction, WriteSet,
    wall_ms,
};
use parking_lot::Mutex;

use crate::budget::Budget;
use crate::catalog::{Catalog, Entry};
use crate::sandbox::{Running, SandboxInner, Unwritten};
use crate::table::SandboxTable;
pub use transfer::Import;

pub(crate) struct Durability {
    store: Option<Arc<Store>>,
    catalog: Arc<Mutex<Catalog>>,
    table: Arc<SandboxTable>,
    budget: Arc<Budget>,
    descriptors: u64,
    time_scale: u32,
    /// The sandboxes that are still to be written, each with when it first changed.
    due: Mutex<HashMap<SandboxId, Instant>>,
    /// When the background work last failed.
    trouble: Mutex<Option<Instant>>,
    /// When evicting snapshots last freed nothing, and how many descriptors they held then.
    futile_eviction: Mutex<Option<(Instant, u64)>>,
    /// Held through an import, so that a second one of the same snapshot finds the first's.
    importing: Mutex<()>,
    /// What could not be used at the start.
    damage: Mutex<Vec<StoreDamage>>,
}

/// What to make durable. Ancestors, and the nodes that a sandbox holds, come along.
#[derive(Default)]
struct Wanted<'a> {
    nodes: &'a [SnapshotId],
    /// A node that is to stay until it is deleted.
    pin: Option<SnapshotId>,
    sandboxes: &'a [Arc<SandboxInner>],
    running: Running,
}

impl Durability {
    pub fn new(
        store: Option<Arc<Store>>,
        catalog: Arc<Mutex<Catalog>>,
        table: Arc<SandboxTable>,
        budget: Arc<Budget>,
        time_scale: u32,
    ) -> Self {
        Self {
            store,
            catalog,
            table,
            budget,
            descriptors: write_behind::descriptor_budget(),
            time_scale,
            due: Mutex::default(),
            trouble: Mutex::default(),
            futile_eviction: Mutex::default(),
            importing: Mutex::default(),
            damage: Mutex::default(),
        }
    }

    pub fn store(&self) -> Result<&Store> {
        let missing =
            || ErrorKind::WrongState.because("this needs a store: start the monitor with --store");
        self.store.as_deref().ok_or_else(missing)
    }

    /// Returns once the node and its ancestors would survive power loss.
    pub fn persist(&self, id: SnapshotId) -> Result<()> {
        self.write(&Wanted { nodes: &[id], pin: Some(id), ..Wanted::default() })
    }

    /// The same for a checkpoint that has just been named, if there is a store. If that fails the
    /// node is deleted, so that every name that anyone has is a durable one.
    pub fn persist_named(&self, id: SnapshotId) -> Result<()> {
        if self.store.is_none() {
            return Ok(());
        }
        self.persist(id).map_err(|error| {
            // The first error has the cause.
            let _ = self.delete_snapshot(id);
            error.context(
                "the checkpoint cannot be stored, so only a rollback with no target goes to it",
            )
        })
    }

    /// The same for a suspended sandbox, if there is a store.
    pub fn persist_sandbox(&self, sandbox: &Arc<SandboxInner>) -> Result<()> {
        if self.store.is_none() {
            return Ok(());
        }
        self.write(&Wanted { sandboxes: std::slice::from_ref(sandbox), ..Wanted::default() })
    }

    /// Changes the settings in a sandbox's record, if it has one. One that runs has the record of an
    /// earlier state, to which a crash would take it back.
    pub fn amend(&self, sandbox: &SandboxInner, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        store.begin()?.amend(sandbox.id, change)
    }

    /// Takes a snapshot out of the tree, for good.
    pub fn delete_snapshot(&self, id: SnapshotId) -> Result<()> {
        let freed = self.catalog.lock().remove_snapshot(id);
        drop(freed);
        self.flush_deletions()
    }

    /// Makes the deletions so far durable.
    pub fn flush_deletions(&self) -> Result<()> {
        self.store.as_deref().map_or(Ok(()), Store::flush_deletions)
    }

    fn write(&self, wanted: &Wanted<'_>) -> Result<()> {
        let mut transaction = self.store()?.begin()?;
        let mut begun = Vec::new();
        let written = gather(wanted, &mut begun)
            .and_then(|sandboxes| self.commit(&mut transaction, wanted, sandboxes));
        for (sandbox, is_last) in begun {
            match written {
                Ok(()) => sandbox.finish_write(is_last),
                Err(ref error) if error.kind() == ErrorKind::Unavailable => sandbox.retry_write(),
                Err(_) => sandbox.postpone_write(),
            }
        }
        written.and(transaction.finish())
    }

    fn commit(
        &self,
        transaction: &mut Transaction<'_>,
        wanted: &Wanted<'_>,
        sandboxes: Vec<SandboxWrite>,
    ) -> Result<()> {
        let store = self.store()?;
        let catalog = self.catalog.lock();
        if let Some(id) = wanted.pin.filter(|&id| catalog.tree.get(id).is_none()) {
            return Err(Error::missing("snapshot", &id.to_string()));
        }
        let held = sandboxes.iter().flat_map(|sandbox| sandbox.record.cursor.nodes());
        let nodes = wanted.nodes.iter().copied().chain(held);
        let snapshots = with_ancestors(&catalog, nodes, wanted.pin, |entry| entry.durable);
        drop(catalog);

        let room = match wanted.pin {
            _ if self.budget.is_lifted() => Room::Unlimited,
            Some(_) => Room::ForSnapshots,
            None => Room::ForSandboxes,
        };
        let set = WriteSet { snapshots, sandboxes, room };
        let durable = transaction.commit(&set)?.durable;

        let mut catalog = self.catalog.lock();
        for id in set.snapshots.iter().map(|snapshot| snapshot.record.place.id) {
            let receipt = || store.receipt(Key::Snapshot(id));
            match catalog.tree.value_mut(id) {
                Some(entry) => {
                    entry.golden &= wanted.pin != Some(id);
                    entry.receipt.get_or_insert_with(receipt);
                    entry.durable |= durable.is_ok();
                }
                None => drop(receipt()),
            }
        }
        if durable.is_ok()
            && let Some(id) = wanted.pin
        {
            catalog.tree.pin(id);
        }
        drop(catalog);
        let written: HashSet<_> = set.sandboxes.iter().map(|write| write.record.id).collect();
        for sandbox in wanted.sandboxes.iter().filter(|sandbox| written.contains(&sandbox.id)) {
            sandbox.keep_record(store);
        }
        durable
    }
}

/// The states of the wanted sandboxes. `begun` gets each that is to hear how its write ends.
fn gather<'a>(
    wanted: &Wanted<'a>,
    begun: &mut Vec<(&'a SandboxInner, bool)>,
) -> Result<Vec<SandboxWrite>> {
    let mut writes = Vec::new();
    for sandbox in wanted.sandboxes {
        let put_off = |error: &Error| match error.kind() {
            ErrorKind::Unavailable => sandbox.retry_write(),
            _ => sandbox.postpone_write(),
        };
        match sandbox.to_write(wanted.running).inspect_err(put_off) {
            Ok(None) => {}
            Ok(Some(Unwritten { write, is_last })) => {
                begun.push((sandbox, is_last));
                writes.push(write);
            }
            // Nobody has been promised this one, and the others are not to wait for it.
            Err(error) if wanted.running == Running::Capture => {
                tracing::warn!("{} cannot be written to the store yet: {error}", sandbox.id);
            }
            Err(error) => return Err(error.context(sandbox.id)),
        }
    }
    Ok(writes)
}

/// These nodes and their ancestors, up to one that `is_written` already, parents first.
fn with_ancestors(
    catalog: &Catalog,
    nodes: impl Iterator<Item = SnapshotId>,
    pin: Option<SnapshotId>,
    is_written: fn(&Entry) -> bool,
) -> Vec<SnapshotWrite> {
    let mut pending = BTreeMap::new();
    for id in nodes {
        let node = |id| Some((id, catalog.tree.get(id)?));
        for (id, node) in std::iter::successors(node(id), |(_, child)| node(child.parent()?)) {
            let entry = &node.value;
            let pinned = pin == Some(id);
            if (is_written(entry) && !pinned) || pending.contains_key(&(node.order(), id)) {
                break;
            }
            let record = SnapshotRecord {
                place: Place {
                    id,
                    parent: node.parent(),
                    order: node.order(),
                    owner: node.owner(),
                },
                lifetime: match node.lifetime() {
                    Lifetime::Held if pinned => Lifetime::Pinned,
                    other => other.clone(),
                },
                layer: entry.handle.id,
                labels: entry.labels.clone(),
                expires_ms: wall_ms(entry.expiry),
                golden: entry.golden && !pinned,
                lease: entry.lease,
            };
            let parent =
                node.parent().and_then(|id| Some(catalog.tree.get(id)?.value.handle.clone()));
            pending.insert(
                (node.order(), id),
                SnapshotWrite { record, handle: entry.handle.clone(), parent },
            );
        }
    }
    pending.into_values().collect()
}
