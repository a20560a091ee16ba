//! Putting sandboxes and snapshots in bundles, and taking them out, for a fleet.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::{
    Bundle, BundleRequest, Error, LayerId, LeaseId, Result, SandboxId, SnapshotId, Subject,
    UnbundleRequest,
};
use coppice_snapshot::{Lifetime, Node};
use coppice_store::{
    BundleRecords, FoundSandbox, OpenBundle, SandboxRecord, SnapshotHandle, SnapshotRecord, Store,
    ToldLoss, WriteSet,
};
use coppice_vm::CancelToken;

use super::{Durability, Wanted, with_ancestors};
use crate::catalog::{Catalog, Entry};
use crate::sandbox::Provenance;

/// How long a snapshot that has come alone waits to be used, if nothing else would keep it.
const UNCLAIMED: Duration = Duration::from_secs(600);
const NODE_LOST: &str = "this sandbox's node was lost, with its latest work";

type Layers = HashMap<LayerId, Arc<SnapshotHandle>>;

impl Durability {
    pub fn bundle(&self, request: &BundleRequest, cancel: &CancelToken) -> Result<Bundle> {
        let store = self.store()?;
        store.write_hints()?;
        let id = match request.subject {
            Subject::Snapshot(id) => return self.bundle_snapshot(store, id, &request.folder),
            Subject::Sandbox(id) => id,
        };
        let sandbox = self.table.find(&id.to_string())?;
        let (write, loss) = sandbox.to_bundle(request.suspend.unwrap_or_default(), cancel)?;
        let catalog = self.catalog.lock();
        let own = catalog.tree.nodes().into_iter().filter(|(_, node)| node.owner() == Some(id));
        let own = own.filter(|(_, node)| outlasts_holders(node)).map(|(id, _)| id);
        let snapshots =
            with_ancestors(&catalog, write.record.cursor.nodes().chain(own), None, |_| false);
        drop(catalog);
        let set = WriteSet { snapshots, sandboxes: vec![write], ..WriteSet::default() };
        store.begin()?.bundle(set, sandbox.ephemeral, loss, &request.folder)
    }

    fn bundle_snapshot(&self, store: &Store, id: SnapshotId, folder: &Path) -> Result<Bundle> {
        let snapshots = with_ancestors(&self.catalog.lock(), [id].into_iter(), None, |_| false);
        if snapshots.is_empty() {
            return Err(Error::missing("snapshot", &id.to_string()));
        }
        store.begin()?.bundle(WriteSet { snapshots, ..WriteSet::default() }, false, None, folder)
    }

    pub fn unbundle(&self, request: UnbundleRequest) -> Result<()> {
        let store = self.store()?;
        let _importing = self.importing.lock();
        let OpenBundle { records, layers } =
            store.open_bundle(&request.folder, request.bases.unwrap_or_default())?;
        let BundleRecords { snapshots, sandbox, ephemeral, mut loss, .. } = records;
        let sandbox = sandbox.filter(|record| self.table.get(record.id).is_none());
        let top = snapshots.last().map(|record| record.place.id);

        // It holds every node, until those that are to hold them are in place.
        let courier = SandboxId::random();
        let mut catalog = self.catalog.lock();
        catalog.check_sandboxes_fit(sandbox.iter().len())?;
        let except = request.except.unwrap_or_default();
        let nodes = graft(&mut catalog, snapshots, &layers, &except, courier);
        if let Some(top) = top.filter(|_| sandbox.is_none()) {
            keep_for_a_while(&mut catalog, top);
        }
        drop(catalog);

        let added = match sandbox {
            Some(record) => {
                if request.stale == Some(true) {
                    loss = Some(ToldLoss { cause: NODE_LOST.into(), state_ms: record.written_ms });
                }
                self.add_arrival(record, Provenance::Bundle { ephemeral, loss }, &layers, &nodes)
            }
            None => self.write(&Wanted { nodes: &nodes, ..Wanted::default() }),
        };
        let freed = self.catalog.lock().tree.leave(courier);
        drop(freed);
        added
    }

    /// Adds a sandbox, durably with `nodes`, or not at all.
    fn add_arrival(
        &self,
        record: SandboxRecord,
        provenance: Provenance,
        layers: &Layers,
        nodes: &[SnapshotId],
    ) -> Result<()> {
        let handle = layers[&record.layer].clone();
        let rollback_target = record.rollback_target.map(|id| layers[&id].clone());
        let found = FoundSandbox { record, handle, rollback_target, is_stale: false };
        let sandbox = self.table.recover(found, provenance)?;
        let sandboxes = std::slice::from_ref(&sandbox);
        let written = self.write(&Wanted { nodes, sandboxes, ..Wanted::default() });
        written.inspect_err(|_| self.table.remove(&sandbox))
    }
}

fn outlasts_holders(node: &Node<Entry>) -> bool {
    !node.value.golden && (*node.lifetime() != Lifetime::Held || node.value.lease.is_some())
}

/// Adds the nodes that the tree lacks, and has `courier` hold them all. Returns those that are to be
/// written whatever holds them.
fn graft(
    catalog: &mut Catalog,
    records: Vec<SnapshotRecord>,
    layers: &Layers,
    except: &[SnapshotId],
    courier: SandboxId,
) -> Vec<SnapshotId> {
    let mut parents_of_left_out = HashMap::new();
    let mut lasting = Vec::new();
    for mut record in records {
        let id = record.place.id;
        let replaced = record.place.parent.and_then(|parent| parents_of_left_out.get(&parent));
        record.place.parent = replaced.copied().unwrap_or(record.place.parent);
        if except.contains(&id) {
            parents_of_left_out.insert(id, record.place.parent);
            continue;
        }
        if let Some(entry) = catalog.tree.value_mut(id) {
            // It has been persisted elsewhere since this copy came.
            if record.lifetime != Lifetime::Held && !record.golden {
                entry.durable &= !std::mem::take(&mut entry.golden);
                pin_anew(catalog, id);
            }
        } else {
            let entry = Entry::of_record(layers[&record.layer].clone(), &record);
            catalog.put_snapshot(record.place, record.lifetime, entry);
        }
        catalog.tree.keep(courier, id);
        lasting.extend(catalog.tree.get(id).filter(|node| outlasts_holders(node)).map(|_| id));
    }
    lasting
}

/// Pins a node that is only held, whose record is then out of date.
fn pin_anew(catalog: &mut Catalog, id: SnapshotId) {
    if catalog.tree.get(id).is_some_and(|node| *node.lifetime() == Lifetime::Held) {
        catalog.tree.pin(id);
        catalog.tree.value_mut(id).into_iter().for_each(|entry| entry.durable = false);
    }
}

/// The lease is the node's own, so another arrival only extends it.
fn keep_for_a_while(catalog: &mut Catalog, id: SnapshotId) {
    if catalog.tree.get(id).is_some_and(|node| !outlasts_holders(node)) {
        let lease = LeaseId::from_bits(id.bits());
        catalog.leases.hold(lease);
        catalog.tree.lease(lease, id);
        catalog.leases.let_go(lease, UNCLAIMED);
    }
}
