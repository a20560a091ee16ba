//! The store: snapshots and suspended sandboxes that outlive the process.
//!
//! It has two kinds of file. A *layer* is one snapshot's contents, as a delta over another layer. A
//! *record* is a node of the tree, or a sandbox, and points at layers. Layers are durable before the
//! records that need them, and go only after those have, so every crash leaves a store that opens.
//!
//! Locks are taken in this order: `writing`, a sandbox's state, then the registry or `layers`.

mod bases;
mod collect;
mod handle;
mod layer;
mod load;
mod merge;
mod persist;
mod records;
mod recover;
#[cfg(test)]
mod released;
mod staging;
mod transfer;
mod usage;
mod write_behind;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Weak};

use coppice_snapshot::store::{Container, Folder};
use coppice_snapshot::{SandboxId, SnapshotId};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::error::{ErrorKind, Result, host};
use crate::layer_id::LayerId;
use crate::snapshot::{Moved, Snapshot};
use crate::tenant::Shared;
pub use handle::SnapshotHandle;
use records::{Key, Records};
pub use records::{Receipt, SandboxRecord, Settings};
pub use transfer::{BaseImage, Import, LayerInfo, Manifest};
pub use usage::BaseUse;

const LAYERS: &str = "layers";
const SNAPSHOTS: &str = "snapshots";
const SANDBOXES: &str = "sandboxes";
const HINTS: &str = "hints";
const BASES: &str = "bases";
/// Memory that is loaded takes a mapping too, and a process gets 65,530.
const MAX_DESCRIPTORS: u64 = 16 << 10;

pub struct Store {
    folder: Folder,
    /// Whether large layers are paged in, rather than read whole.
    lazy: bool,
    /// The budget of those that snapshots keep open: half of the process's.
    descriptors: u64,
    /// Held by whoever changes the folder.
    writing: Mutex<Records>,
    /// Held too while layers are read, so that none is merged away from under the reader.
    layers: Mutex<Layers>,
    /// Records whose snapshot or sandbox has gone.
    pending_deletes: Arc<Mutex<Vec<Key>>>,
    unsaved: write_behind::Unsaved,
    bases: bases::Bases,
    staging: staging::Staging,
    /// Held through an import, so that a second one of the same snapshot finds the first's.
    importing: Mutex<()>,
}

#[derive(Default)]
struct Layers {
    all: HashMap<LayerId, Layer>,
    /// Those that nothing may need any more.
    gc_candidates: BTreeSet<LayerId>,
    /// A merge that failed halfway, so that its top layer's file may name either base.
    half_merged: Option<Vec<LayerId>>,
}

struct Layer {
    /// Any other reference to this keeps the layer.
    handle: Arc<SnapshotHandle>,
    base: Option<LayerId>,
    children: BTreeSet<LayerId>,
    bytes: u64,
    own: Moved,
    /// Its snapshot, while anything at all still has that in memory.
    live: Weak<Snapshot>,
    /// Its file, while any snapshot is paged in from that.
    file: Weak<Container>,
    /// The size of its working set on disk.
    hinted: usize,
}

impl Store {
    pub fn open(folder: &Path, lazy: bool) -> Result<Self> {
        let folder = Folder::open(folder, &[LAYERS, SNAPSHOTS, SANDBOXES, HINTS, BASES], is_ours)?;
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Ok(Self {
            folder,
            lazy,
            descriptors: (limit / 2).min(MAX_DESCRIPTORS),
            writing: Mutex::default(),
            layers: Mutex::default(),
            pending_deletes: Arc::default(),
            unsaved: write_behind::Unsaved::default(),
            bases: bases::Bases::default(),
            staging: staging::Staging::default(),
            importing: Mutex::default(),
        })
    }

    /// A file with no name for written blocks that do not fit in memory, and the room that it may
    /// take: half of what is free, so that the same can still be stored.
    pub fn spill_file(&self) -> Result<(File, u64)> {
        let file = self.folder.scratch()?.into_file();
        let space = rustix::fs::fstatvfs(&file).map_err(host("measure the store's free space"))?;
        Ok((file, space.f_bavail.saturating_mul(space.f_frsize) / 2))
    }

    /// The size of its layers.
    pub fn bytes(&self) -> u64 {
        self.layers.lock().all.values().map(|layer| layer.bytes).sum()
    }

    /// How much a stored snapshot differs from the layer under it.
    pub fn own(&self, id: LayerId) -> Option<Moved> {
        self.layers.lock().all.get(&id).map(|layer| layer.own)
    }

    fn handle(&self, id: LayerId) -> Option<Arc<SnapshotHandle>> {
        self.layers.lock().all.get(&id).map(|layer| layer.handle.clone())
    }

    fn layer_path(&self, id: LayerId) -> std::path::PathBuf {
        self.folder.path(LAYERS, &id.to_string())
    }
}

/// Whether a store would have a file of this name on this shelf.
fn is_ours(shelf: &str, name: &str) -> bool {
    let is_layer = |name: &str| name.parse::<LayerId>().is_ok();
    match shelf {
        LAYERS | HINTS => is_layer(name),
        SNAPSHOTS => name.parse::<SnapshotId>().is_ok(),
        SANDBOXES => name.parse::<SandboxId>().is_ok(),
        BASES => crate::digests::is_digest(name.trim_end_matches(".path")),
        // What a crash of the first release can have left among the scratch files.
        _ => name.strip_prefix("staged-").is_some_and(is_layer),
    }
}

impl Layer {
    fn new(handle: Arc<SnapshotHandle>, head: &layer::Head, bytes: u64) -> Self {
        let live = handle.resident().as_ref().map_or_else(Weak::new, Arc::downgrade);
        Self {
            handle,
            base: head.base,
            children: BTreeSet::new(),
            bytes,
            own: head.own,
            live,
            file: Weak::new(),
            hinted: 0,
        }
    }
}

impl Layers {
    /// Adds a layer whose base is here.
    fn add(&mut self, layer: Layer) {
        let id = layer.handle.id;
        if let Some(base) = layer.base.and_then(|base| self.all.get_mut(&base)) {
            base.children.insert(id);
        }
        self.all.insert(id, layer);
        self.gc_candidates.insert(id);
    }

    /// A layer and those under it, newest first.
    fn chain(&self, top: LayerId) -> impl Iterator<Item = &Layer> {
        std::iter::successors(self.all.get(&top), |layer| self.all.get(&layer.base?))
    }
}

impl Shared {
    fn store(&self) -> Result<&Store> {
        let missing =
            || ErrorKind::WrongState.because("this needs a store: start the monitor with --store");
        self.store.as_ref().ok_or_else(missing)
    }
}
