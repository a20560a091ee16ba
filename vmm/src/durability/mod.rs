//! What the store is given to keep, and when. The store itself is passive.

mod bases;
mod describe;
mod recover;
mod transfer;
mod write_behind;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use coppice_api::{Error, ErrorKind, Result, SandboxId, SnapshotId};
use coppice_snapshot::{Lifetime, Place};
use coppice_store::{Key, SnapshotRecord, SnapshotWrite, Store, Transaction, WriteSet, wall_ms};
use parking_lot::Mutex;

use crate::budget::Budget;
use crate::catalog::Catalog;
use crate::sandbox::SandboxInner;
use crate::table::SandboxTable;
pub use transfer::Import;

pub(crate) struct Durability {
    store: Option<Arc<Store>>,
    catalog: Arc<Mutex<Catalog>>,
    table: Arc<SandboxTable>,
    budget: Arc<Budget>,
    descriptors: u64,
    /// The sandboxes that had changed by the last round, and are still to be written.
    due: Mutex<HashSet<SandboxId>>,
    /// When evicting snapshots last freed nothing.
    futile_eviction: Mutex<Option<Instant>>,
    /// Held through an import, so that a second one of the same snapshot finds the first's.
    importing: Mutex<()>,
}

/// What to make durable. Ancestors, and the nodes that a sandbox holds, come along.
#[derive(Default)]
struct Wanted<'a> {
    nodes: &'a [SnapshotId],
    /// A node that is to stay until it is deleted.
    pin: Option<SnapshotId>,
    /// Those that are running are passed over.
    sandboxes: &'a [Arc<SandboxInner>],
}

impl Durability {
    pub fn new(
        store: Option<Arc<Store>>,
        catalog: Arc<Mutex<Catalog>>,
        table: Arc<SandboxTable>,
        budget: Arc<Budget>,
    ) -> Self {
        Self {
            store,
            catalog,
            table,
            budget,
            descriptors: write_behind::descriptor_budget(),
            due: Mutex::default(),
            futile_eviction: Mutex::default(),
            importing: Mutex::default(),
        }
    }

    pub fn store(&self) -> Result<&Store> {
        let missing =
            || ErrorKind::WrongState.because("this needs a store: start the monitor with --store");
        self.store.as_deref().ok_or_else(missing)
    }

    /// Returns once the node and its ancestors would survive power loss.
    pub fn persist(&self, id: SnapshotId) -> Result<()> {
        self.write(&Wanted { nodes: &[id], pin: Some(id), sandboxes: &[] })
    }

    /// The same for a suspended sandbox, if there is a store.
    pub fn persist_sandbox(&self, sandbox: &Arc<SandboxInner>) -> Result<()> {
        if self.store.is_none() {
            return Ok(());
        }
        self.write(&Wanted { sandboxes: std::slice::from_ref(sandbox), ..Wanted::default() })
    }

    /// Puts a sandbox's present policy in its record, if it has one. One that runs has the record
    /// of its last suspension, to which a crash would take it back.
    pub fn persist_network(&self, sandbox: &SandboxInner) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let mut transaction = store.begin()?;
        transaction.set_network(sandbox.id, sandbox.network())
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
        let written = self.write_in(&mut transaction, wanted);
        written.and(transaction.finish())
    }

    fn write_in(&self, transaction: &mut Transaction<'_>, wanted: &Wanted<'_>) -> Result<()> {
        let store = self.store()?;
        let dormant = wanted.sandboxes.iter().filter_map(|it| Some((it, it.to_write()?)));
        let (written, sandboxes): (Vec<_>, Vec<_>) = dormant.unzip();
        let catalog = self.catalog.lock();
        if let Some(id) = wanted.pin.filter(|&id| catalog.tree.get(id).is_none()) {
            return Err(Error::missing("snapshot", &id.to_string()));
        }
        let held = sandboxes.iter().flat_map(|sandbox| sandbox.record.cursor.nodes());
        let snapshots = unwritten(&catalog, wanted.nodes.iter().copied().chain(held), wanted.pin);
        drop(catalog);

        let set = WriteSet { snapshots, sandboxes };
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
        for sandbox in written {
            sandbox.keep_record(store);
        }
        durable
    }
}

/// These nodes and their ancestors, as far as they are not durable, parents first.
fn unwritten(
    catalog: &Catalog,
    nodes: impl Iterator<Item = SnapshotId>,
    pin: Option<SnapshotId>,
) -> Vec<SnapshotWrite> {
    let mut pending = BTreeMap::new();
    for id in nodes {
        let node = |id| Some((id, catalog.tree.get(id)?));
        for (id, node) in std::iter::successors(node(id), |(_, child)| node(child.parent()?)) {
            let entry = &node.value;
            let pinned = pin == Some(id);
            if (entry.durable && !pinned) || pending.contains_key(&(node.order(), id)) {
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
