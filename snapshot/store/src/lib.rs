//! The store: snapshots and suspended sandboxes that outlive the process.
//!
//! It has two kinds of file. A *layer* is one snapshot's contents, as a delta over another layer. A
//! *record* is a node of the tree, or a sandbox, and points at layers. Layers are durable before the
//! records that need them, and go only after those have, so every crash leaves a store that opens.
//!
//! It is passive: it has no thread, and knows neither the tree nor sandboxes. Its owner calls
//! [`Store::scan`] at the start, [`Transaction::commit`] to write, and [`Store::load`] to read.

mod backup;
mod bases;
mod budget;
mod bundle;
mod check;
mod collect;
mod commit;
mod data;
mod folder;
mod handle;
mod layer_file;
mod layers;
mod load;
mod marks;
mod merge;
mod pins;
mod records;
mod residency;
mod scan;
mod secrets;
mod staging;
mod transfer;
mod volumes;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_api::{LayerId, Moved, Result};
use coppice_machine::arch::CpuModel;
use coppice_machine::{Digests, Pools};
use coppice_snapshot::Base;
use coppice_snapshot::format::{Folder, Supplier};
use parking_lot::Mutex;

pub use budget::Room;
pub use bundle::{BundleRecords, OpenBundle, ToldLoss};
pub use commit::{Committed, SandboxWrite, SnapshotWrite, Transaction, WriteSet};
use data::Data;
use folder::LAYERS;
pub use folder::StoreFolder;
pub use handle::SnapshotHandle;
use layers::Layers;
use records::Records;
pub use records::{
    AutoSuspend, Key, Receipt, SandboxRecord, Settings, SnapshotRecord, time_left, wall_ms,
};
pub use scan::{Damage, FoundSandbox, FoundSnapshot, Scan};
pub use staging::StagedLayers;
use staging::Staging;

/// What a store has to ask about the host that it is on.
pub trait StoreHost: Send + Sync {
    /// Fails unless a guest that was booted on `cpu` can go on here.
    fn check_can_run(&self, cpu: &CpuModel) -> Result<()>;

    /// Files that may be the base of a stored drive which is not where it was.
    fn disk_images(&self) -> Vec<PathBuf>;
}

/// What a store needs to bring snapshots back.
pub struct StoreConfig {
    /// Whether large layers are paged in, rather than read whole.
    pub lazy: bool,
    /// Where the pages and blocks that it reads go.
    pub pools: Pools,
    /// For naming and finding base images.
    pub digests: Arc<Digests>,
    /// The host.
    pub host: Arc<dyn StoreHost>,
    /// The budget for its layers, if that is not to follow from the size of its disk.
    pub max_bytes: Option<u64>,
    /// Fetches the pages of layers that are stubs.
    pub supplier: Option<Arc<dyn Supplier>>,
}

/// A store, for any number of threads.
pub struct Store {
    folder: Folder,
    config: StoreConfig,
    /// Held by whoever changes the folder. No reader takes it.
    writing: Mutex<Records>,
    /// Never held during I/O.
    layers: Mutex<Layers>,
    /// Records whose snapshot or sandbox has gone.
    pending_deletes: Arc<Mutex<Vec<Key>>>,
    /// The base images in use, by digest. They are kept open, so that replacing or deleting the file
    /// is as harmless to a snapshot that has left memory as to one that has not.
    open_bases: Mutex<HashMap<String, Base>>,
    data: Mutex<Data>,
    staging: Staging,
    /// Held while base images are copied in.
    pinning: Mutex<()>,
}

impl Store {
    /// A store that knows nothing of what is in its folder until [`Self::scan`].
    pub fn new(folder: StoreFolder, config: StoreConfig) -> Self {
        Self {
            folder: folder.0,
            config,
            writing: Mutex::default(),
            layers: Mutex::default(),
            pending_deletes: Arc::default(),
            open_bases: Mutex::default(),
            data: Mutex::default(),
            staging: Staging::default(),
            pinning: Mutex::default(),
        }
    }

    /// The size of its layers.
    pub fn bytes(&self) -> u64 {
        self.layers.lock().all.values().map(|layer| layer.bytes).sum()
    }

    /// Whether it lies in this folder, or this folder in it.
    pub fn overlaps(&self, folder: &Path) -> bool {
        let real = |path: &Path| path.canonicalize().ok();
        let both = real(&self.folder.path("", "")).zip(real(folder));
        both.is_some_and(|(store, folder)| store.starts_with(&folder) || folder.starts_with(&store))
    }

    /// How much a stored snapshot differs from the layer under it.
    pub fn own(&self, id: LayerId) -> Option<Moved> {
        self.layers.lock().all.get(&id).map(|layer| layer.own)
    }

    fn handle(&self, id: LayerId) -> Option<Arc<SnapshotHandle>> {
        self.layers.lock().all.get(&id).map(|layer| layer.handle.clone())
    }

    /// Every layer. None is removed or merged while these are held.
    fn handles(&self) -> Vec<Arc<SnapshotHandle>> {
        self.layers.lock().all.values().map(|layer| layer.handle.clone()).collect()
    }

    fn layer_path(&self, id: LayerId) -> PathBuf {
        self.folder.path(LAYERS, &id.to_string())
    }
}
