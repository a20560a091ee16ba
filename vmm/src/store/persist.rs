//! Writing snapshots and sandboxes, off the pause path: they are immutable by now.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use coppice_snapshot::store::{Batch, Container};
use coppice_snapshot::{Lifetime, Place, SnapshotId};

use super::layer::{self, Fingerprint, Root, Under};
use super::records::{Key, SANDBOX, SNAPSHOT, SandboxRecord, Settings, SnapshotRecord};
use super::{LAYERS, Layer, LayerId, Records, SnapshotHandle, Store};
use crate::drive::Drive;
use crate::error::{Result, host};
use crate::sandbox::Sandbox;
use crate::snapshot::Snapshot;
use crate::tenant::{Registry, Shared, missing};

/// What to make durable. Ancestors, and the nodes that a sandbox holds, come along.
#[derive(Default)]
pub struct Wanted<'a> {
    pub nodes: &'a [SnapshotId],
    /// A node that is to stay until it is deleted.
    pub pin: Option<SnapshotId>,
    /// Those that are running are passed over.
    pub sandboxes: &'a [Sandbox],
}

/// A node that is to be written.
struct Pending {
    record: SnapshotRecord,
    handle: Arc<SnapshotHandle>,
    parent: Option<Arc<SnapshotHandle>>,
}

impl Shared {
    /// Returns once the node and its ancestors would survive power loss.
    pub fn persist(&self, id: SnapshotId) -> Result<()> {
        self.store()?.write(self, &Wanted { nodes: &[id], pin: Some(id), sandboxes: &[] })
    }

    /// The same for a suspended sandbox, if there is a store.
    pub fn persist_sandbox(&self, sandbox: &Sandbox) -> Result<()> {
        let wanted = Wanted { sandboxes: std::slice::from_ref(sandbox), ..Wanted::default() };
        self.store.as_ref().map_or(Ok(()), |store| store.write(self, &wanted))
    }

    /// Puts a sandbox's present policy in its record, if it has one. One that runs has the record
    /// of its last suspension, to which a crash would take it back.
    pub fn persist_network(&self, sandbox: &Sandbox) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let (records, key) = (store.writing.lock(), Key::Sandbox(sandbox.id()));
        let (shelf, name) = key.file();
        let path = store.folder.path(shelf, &name);
        if !path.try_exists().map_err(host(&format!("examine {path:?}")))? {
            return Ok(());
        }
        let mut record: SandboxRecord = Container::open(&path)?.decode(SANDBOX)?;
        record.settings.network = sandbox.inner.network();
        let mut batch = store.folder.batch();
        batch.write(shelf, name, |writer| writer.encode(SANDBOX, &record))?;
        batch.commit()?;
        drop(records);
        Ok(())
    }
}

impl Store {
    pub(super) fn write(&self, tenant: &Shared, wanted: &Wanted<'_>) -> Result<()> {
        let mut records = self.writing.lock();
        // First, since a name that was freed may be about to be used again.
        self.apply_pending_deletes(&mut records)?;
        let written = self.write_locked(tenant, &mut records, wanted);
        // Whatever was deleted meanwhile has just been written back.
        written.and(self.apply_pending_deletes(&mut records))
    }

    fn write_locked(
        &self,
        tenant: &Shared,
        records: &mut Records,
        wanted: &Wanted<'_>,
    ) -> Result<()> {
        let sandboxes: Vec<_> = wanted
            .sandboxes
            .iter()
            .filter_map(|sandbox| Some((sandbox, sandbox.dormant()?)))
            .collect();
        let registry = tenant.registry.lock();
        if let Some(id) = wanted.pin.filter(|&id| registry.tree.get(id).is_none()) {
            return Err(missing("snapshot", &id.to_string()));
        }
        let held = sandboxes.iter().flat_map(|(_, dormant)| dormant.record.cursor.nodes());
        let nodes = pending(&registry, wanted.nodes.iter().copied().chain(held), wanted.pin);
        let at = |id: Option<SnapshotId>| Some(registry.tree.get(id?)?.value.handle.clone());
        let stood_on: Vec<_> =
            sandboxes.iter().map(|(_, dormant)| at(dormant.record.cursor.at)).collect();
        drop(registry);

        let mut layers = NewLayers {
            store: self,
            tenant,
            batch: self.folder.batch(),
            layers: Vec::new(),
            held: HashMap::new(),
        };
        let (mut batch, mut needs) = (self.folder.batch(), Vec::new());
        for Pending { record, handle, parent } in &nodes {
            let (key, layer) =
                (Key::Snapshot(record.place.id), layers.add(handle, parent.as_ref())?);
            batch.write(key.file().0, key.file().1, |writer| writer.encode(SNAPSHOT, record))?;
            needs.push((key, vec![layer]));
        }
        for ((_, dormant), at) in sandboxes.iter().zip(stood_on) {
            let rollback_target = dormant
                .rollback_target
                .as_ref()
                .map(|rollback_target| layers.add(rollback_target, at.as_ref()))
                .transpose()?;
            let (key, layer) = (
                Key::Sandbox(dormant.record.id),
                layers.add(&dormant.handle, rollback_target.as_ref())?,
            );
            batch.write(key.file().0, key.file().1, |writer| {
                writer.encode(SANDBOX, &dormant.record)
            })?;
            needs.push((key, [layer].into_iter().chain(rollback_target).collect()));
        }
        layers.commit()?;

        // Even if this fails, some of the records may be in place: so they hold their layers, old
        // and new, and are removed with their owners.
        let committed = batch.commit();
        for (key, layers) in needs {
            if committed.is_ok() {
                self.layers.lock().gc_candidates.extend(records.release(key));
            }
            records.hold(key, layers);
        }
        let mut registry = tenant.registry.lock();
        for id in nodes.iter().map(|node| node.record.place.id) {
            let receipt = || self.receipt(Key::Snapshot(id));
            match registry.tree.value_mut(id) {
                Some(entry) => {
                    entry.golden &= wanted.pin != Some(id);
                    entry.receipt.get_or_insert_with(receipt);
                    entry.durable |= committed.is_ok();
                }
                None => drop(receipt()),
            }
        }
        wanted.pin.filter(|_| committed.is_ok()).into_iter().for_each(|id| registry.tree.pin(id));
        drop(registry);
        for (sandbox, _) in sandboxes {
            sandbox.keep_receipt(|| self.receipt(Key::Sandbox(sandbox.id())));
        }
        Ok(committed?)
    }
}

/// These nodes and their ancestors, as far as they are not durable, parents first.
fn pending(
    registry: &Registry,
    nodes: impl Iterator<Item = SnapshotId>,
    pin: Option<SnapshotId>,
) -> Vec<Pending> {
    let mut pending = BTreeMap::new();
    for id in nodes {
        let node = |id| Some((id, registry.tree.get(id)?));
        for (id, node) in std::iter::successors(node(id), |(_, child)| node(child.parent()?)) {
            let (entry, pinned) = (&node.value, pin == Some(id));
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
                expires_ms: Settings::wall_ms(entry.expiry),
                golden: entry.golden && !pinned,
            };
            let parent =
                node.parent().and_then(|id| Some(registry.tree.get(id)?.value.handle.clone()));
            pending.insert(
                (node.order(), id),
                Pending { record, handle: entry.handle.clone(), parent },
            );
        }
    }
    pending.into_values().collect()
}

/// Layers that are written but not yet in place.
struct NewLayers<'a> {
    store: &'a Store,
    tenant: &'a Shared,
    batch: Batch<'a>,
    layers: Vec<Layer>,
    held: HashMap<LayerId, Arc<SnapshotHandle>>,
}

impl NewLayers<'_> {
    /// Writes the layer unless it exists: over `parent`, which exists, or else over the snapshot
    /// that it first descends from. Returns the store's own reference to it.
    fn add(
        &mut self,
        handle: &Arc<SnapshotHandle>,
        parent: Option<&Arc<SnapshotHandle>>,
    ) -> Result<Arc<SnapshotHandle>> {
        if let Some(stored) =
            self.held.get(&handle.id).cloned().or_else(|| self.store.handle(handle.id))
        {
            return Ok(stored);
        }
        let snapshot = self.tenant.load_snapshot(handle)?;
        // A parent that cannot be read is no reason to lose its child.
        let parent =
            parent.and_then(|parent| Some((parent, self.tenant.load_snapshot(parent).ok()?)));
        let origin =
            snapshot.origin.clone().map(|origin| (SnapshotHandle::new(origin.clone()), origin));
        let mut candidates =
            parent.map(|(parent, base)| (parent.clone(), base)).into_iter().chain(origin);
        let base =
            candidates.find(|(_, base)| base.id != snapshot.id && snapshot.shares_bases(base));
        let under = match &base {
            Some((handle, base)) => self.add(handle, None).map(|_| Under::Layer(base))?,
            None => Under::Nothing(self.root(&snapshot)?.into()),
        };
        let (head, bytes) = self.batch.write(LAYERS, handle.id.to_string(), |writer| {
            layer::write(writer, &snapshot, &under)
        })?;
        self.layers.push(Layer::new(handle.clone(), &head, bytes));
        self.held.insert(handle.id, handle.clone());
        Ok(handle.clone())
    }

    fn root(&self, snapshot: &Snapshot) -> Result<Root> {
        let machine = &snapshot.machine;
        machine.check_can_roll_back()?;
        let disks = snapshot.drives.iter().filter_map(Drive::overlay);
        let bases = disks.map(|disk| {
            let fingerprint = Fingerprint::of(disk.base(), &self.tenant.digests)?;
            self.store.keep_open(disk.base(), &fingerprint).map(|()| fingerprint)
        });
        let bases = bases.collect::<Result<_>>()?;
        Ok(Root {
            machine: machine.config.clone(),
            cpu: machine.shape.cpu.clone(),
            image: machine.image.clone(),
            bases,
        })
    }

    fn commit(self) -> Result<()> {
        self.batch.commit()?;
        let mut layers = self.store.layers.lock();
        self.layers.into_iter().for_each(|layer| layers.add(layer));
        Ok(())
    }
}
