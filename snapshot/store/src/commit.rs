//! Writing snapshots and sandboxes, off the pause path: they are immutable by now.

use std::collections::HashMap;
use std::sync::Arc;

use coppice_api::{LayerId, Result, SandboxId, host};
use coppice_machine::{Drive, Snapshot};
use coppice_snapshot::format::{Batch, Container};
use parking_lot::MutexGuard;

use crate::Store;
use crate::budget::Room;
use crate::folder::LAYERS;
use crate::handle::SnapshotHandle;
use crate::layer_file::{self, Fingerprint, Root, Under};
use crate::layers::Layer;
use crate::pins::QUICK_COPY;
use crate::records::{Key, Records, SANDBOX, SNAPSHOT, SandboxRecord, Settings, SnapshotRecord};

/// Records to write, with the snapshots that they name.
#[derive(Default)]
pub struct WriteSet {
    /// Parents first.
    pub snapshots: Vec<SnapshotWrite>,
    /// The nodes that they hold are durable, or among `snapshots`.
    pub sandboxes: Vec<SandboxWrite>,
    /// How much of the budget they may fill.
    pub room: Room,
}

/// A node of the tree, to be written.
pub struct SnapshotWrite {
    /// Its record.
    pub record: SnapshotRecord,
    /// Its contents.
    pub handle: Arc<SnapshotHandle>,
    /// What to write those as a delta over.
    pub parent: Option<Arc<SnapshotHandle>>,
}

/// A sandbox, to be written.
pub struct SandboxWrite {
    /// Its record.
    pub record: SandboxRecord,
    /// Its state.
    pub handle: Arc<SnapshotHandle>,
    /// Where its rollback goes by default.
    pub rollback_target: Option<Arc<SnapshotHandle>>,
    /// The node that it stands on.
    pub stands_on: Option<Arc<SnapshotHandle>>,
    /// The state that was last written, if it has gone straight on from there.
    pub previous: Option<LayerId>,
}

/// Records that may be on disk, so that each needs its [`Receipt`](crate::Receipt).
#[must_use]
pub struct Committed {
    /// Whether all of them would survive power loss.
    pub durable: Result<()>,
}

/// The right to change the store. What is to be written is gathered after this is had, so that no
/// older state can overwrite a newer.
pub struct Transaction<'a> {
    pub(crate) store: &'a Store,
    records: MutexGuard<'a, Records>,
}

impl Store {
    /// Waits for other writers.
    pub fn begin(&self) -> Result<Transaction<'_>> {
        let mut records = self.writing.lock();
        // First, since a name that was freed may be about to be used again.
        self.apply_pending_deletes(&mut records)?;
        Ok(Transaction { store: self, records })
    }
}

impl Transaction<'_> {
    /// Writes the layers that are missing, and then the records. After an error no record has changed.
    pub fn commit(&mut self, set: &WriteSet) -> Result<Committed> {
        let store = self.store;
        let mut batch = store.folder.batch();
        for SnapshotWrite { record, .. } in &set.snapshots {
            let (shelf, name) = Key::Snapshot(record.place.id).file();
            batch.write(shelf, name, |writer| writer.encode(SNAPSHOT, record))?;
        }
        for SandboxWrite { record, .. } in &set.sandboxes {
            let (shelf, name) = Key::Sandbox(record.id).file();
            batch.write(shelf, name, |writer| writer.encode(SANDBOX, record))?;
        }
        let needs = self.write_layers(set)?;

        // Even if this fails, some of the records may be in place: so they hold their layers, old
        // and new.
        let durable = batch.commit().map_err(Into::into);
        for (key, layers) in needs {
            if durable.is_ok() {
                store.layers.lock().gc_candidates.extend(self.records.release(key));
            }
            self.records.hold(key, layers);
        }
        Ok(Committed { durable })
    }

    /// Writes the layers that are missing, and returns those that each record needs.
    pub(crate) fn write_layers(
        &mut self,
        set: &WriteSet,
    ) -> Result<Vec<(Key, Vec<Arc<SnapshotHandle>>)>> {
        let store = self.store;
        let mut layers = NewLayers::new(store);
        let mut needs = Vec::new();
        for SnapshotWrite { record, handle, parent } in &set.snapshots {
            let key = Key::Snapshot(record.place.id);
            needs.push((key, vec![layers.add(handle, parent.as_ref())?]));
        }
        for SandboxWrite { record, handle, rollback_target, stands_on, previous } in &set.sandboxes
        {
            let target = rollback_target.as_ref().map(|it| layers.add(it, stands_on.as_ref()));
            let target = target.transpose()?;
            let previous = previous.and_then(|id| store.handle(id));
            let previous =
                previous.filter(|previous| is_nearer(handle, previous, target.as_deref()));
            let state = layers.add(handle, previous.as_ref().or(target.as_ref()))?;
            needs.push((Key::Sandbox(record.id), [state].into_iter().chain(target).collect()));
        }
        layers.commit(set.room).map(|()| needs)
    }

    /// Changes nothing but the settings in a sandbox's record, if it has one.
    pub fn amend(&mut self, id: SandboxId, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let folder = &self.store.folder;
        let (shelf, name) = Key::Sandbox(id).file();
        let path = folder.path(shelf, &name);
        if !path.try_exists().map_err(host(&format!("examine {path:?}")))? {
            return Ok(());
        }
        let mut record: SandboxRecord = Container::open(&path)?.decode(SANDBOX)?;
        change(&mut record.settings);
        let mut batch = folder.batch();
        batch.write(shelf, name, |writer| writer.encode(SANDBOX, &record))?;
        Ok(batch.commit()?)
    }

    /// Removes the records of whatever was deleted meanwhile, which may have just been written back.
    pub fn finish(mut self) -> Result<()> {
        self.store.apply_pending_deletes(&mut self.records)
    }
}

/// Whether a delta over `previous` saves enough, against one over `target`, to be worth a longer chain.
fn is_nearer(
    state: &SnapshotHandle,
    previous: &SnapshotHandle,
    target: Option<&SnapshotHandle>,
) -> bool {
    const WORTHWHILE_PAGES: usize = 256;
    let distance = |other: &SnapshotHandle| {
        let state = state.resident()?;
        let other = other.resident().filter(|other| state.shares_bases(other))?;
        state.difference(&other).map(|moved| moved.pages + moved.blocks)
    };
    let far = || target.and_then(distance).unwrap_or(usize::MAX);
    distance(previous).is_some_and(|near| near + WORTHWHILE_PAGES < far())
}

/// Layers that are written but not yet in place.
struct NewLayers<'a> {
    store: &'a Store,
    batch: Batch<'a>,
    layers: Vec<Layer>,
    held: HashMap<LayerId, Arc<SnapshotHandle>>,
}

impl<'a> NewLayers<'a> {
    fn new(store: &'a Store) -> Self {
        Self { store, batch: store.folder.batch(), layers: Vec::new(), held: HashMap::new() }
    }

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
        let snapshot = self.store.load(handle)?;
        // A parent that cannot be read is no reason to lose its child.
        let parent = parent.and_then(|parent| Some((parent, self.store.load(parent).ok()?)));
        let origin =
            snapshot.origin.clone().map(|origin| (SnapshotHandle::new(origin.clone()), origin));
        let mut candidates =
            parent.map(|(parent, base)| (parent.clone(), base)).into_iter().chain(origin);
        let base =
            candidates.find(|(_, base)| base.id != snapshot.id && snapshot.shares_bases(base));
        let under = match &base {
            Some((handle, base)) => {
                self.add(handle, None)?;
                let known = base.drives.len();
                let attached = snapshot.machine.config.drives.iter().skip(known).cloned();
                Under::Layer(
                    base,
                    attached.zip(self.keep_bases(&snapshot.drives[known..])?).collect(),
                )
            }
            None => Under::Nothing(self.root(&snapshot)?.into()),
        };
        let (head, bytes) = self.batch.write(LAYERS, handle.id.to_string(), |writer| {
            layer_file::write(writer, &snapshot, &under)
        })?;
        let root = match &under {
            Under::Nothing(root) => Some(&**root),
            Under::Layer(..) => None,
        };
        self.layers.push(Layer::new(handle.clone(), &head, root, bytes));
        self.held.insert(handle.id, handle.clone());
        Ok(handle.clone())
    }

    fn root(&self, snapshot: &Snapshot) -> Result<Root> {
        let machine = &snapshot.machine;
        machine.check_can_roll_back()?;
        Ok(Root {
            machine: machine.config.clone(),
            cpu: machine.shape.cpu.clone(),
            image: machine.image.clone(),
            bases: self.keep_bases(&snapshot.drives)?,
        })
    }

    fn keep_bases(&self, drives: &[Drive]) -> Result<Vec<Fingerprint>> {
        let bases = drives.iter().filter_map(Drive::overlay).map(|disk| {
            let fingerprint = Fingerprint::of(disk.base(), &self.store.config.digests)?;
            // What this leaves undone is tried again in the background, which reports the cause.
            let _ = self.store.pin(disk.base(), &fingerprint.digest, QUICK_COPY);
            self.store.keep_open(disk.base(), &fingerprint).map(|()| fingerprint)
        });
        bases.collect()
    }

    fn commit(self, room: Room) -> Result<()> {
        self.store.check_room(self.layers.iter().map(|layer| layer.bytes).sum(), room)?;
        self.batch.commit()?;
        let mut layers = self.store.layers.lock();
        self.layers.into_iter().for_each(|layer| layers.add(layer));
        Ok(())
    }
}
