//! Golden snapshots: an image, booted and warmed once, kept in files that every tenant can map.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, LayerId, Result, SnapshotId, host};
use coppice_machine::{Machine, Snapshot};
use coppice_snapshot::file::Paths;
use coppice_snapshot::{Base, Lifetime, Place};
use coppice_store::{AutoSuspend, SnapshotHandle};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::folder::ImageFolder;
use super::recipe::{Image, Recipe};
use super::warm_up::warm_up;
use crate::catalog::Entry;
use crate::durability::Durability;
use crate::handle::Sandbox;
use crate::sandbox::{Options, Origin, Services};
use crate::table::SandboxTable;
use crate::tags::Tags;
use crate::volumes::Volumes;

pub struct Goldens {
    pub folder: PathBuf,
    pub images: Arc<ImageFolder>,
    /// A golden snapshot is made by a sandbox, and so takes all that one does.
    pub services: Arc<Services>,
    pub table: Arc<SandboxTable>,
    pub durability: Arc<Durability>,
    pub volumes: Arc<Volumes>,
    /// Which version of each family is in the tree. Whoever loads or builds one holds its inner lock.
    pub loaded: Mutex<HashMap<String, Arc<Mutex<Option<Loaded>>>>>,
    /// When the folder was last looked through for old files.
    pub swept: Mutex<Option<Instant>>,
}

pub struct Loaded {
    version: String,
    pub id: SnapshotId,
}

struct Files {
    state: PathBuf,
    memory: PathBuf,
}

impl Files {
    /// A jail's user reads them through a mount, to which only their own mode matters. They may be
    /// somebody else's, and then stay as they are.
    fn set_public(&self, public: bool) {
        let mode = Permissions::from_mode(if public { 0o444 } else { 0o400 });
        for path in [&self.memory, &self.state] {
            let _ = fs::set_permissions(path, mode.clone());
        }
    }
}

/// It keeps out the host's other users, whom the folder of an image's files may be keeping out too.
fn create_private_folder(path: &Path) -> std::io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// It polls, since virtio-fs passes on no other kind of wait.
fn wait_for_lock(file: File) -> std::io::Result<File> {
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

impl Goldens {
    /// The image's golden snapshot in the tree: loaded if it is not there, and built if need be.
    pub fn get(&self, image: &Image) -> Result<(SnapshotId, Arc<SnapshotHandle>)> {
        let recipe = self.images.recipe(image)?;
        let root = self.loaded.lock().entry(recipe.family.clone()).or_default().clone();
        let mut root = root.lock();
        if let Some(Loaded { id, .. }) = root.as_ref().filter(|root| root.version == recipe.version)
        {
            let handle =
                self.services.catalog.lock().tree.get(*id).map(|node| node.value.handle.clone());
            let usable = |handle: &Arc<SnapshotHandle>| {
                handle.resident().is_some_and(|golden| golden.check().is_ok())
            };
            if let Some(handle) = handle.filter(usable) {
                return Ok((*id, handle));
            }
        }
        let snapshot = self.load_or_build(&recipe);
        let snapshot = Arc::new(
            snapshot.map_err(|error| error.context(format_args!("image {:?}", recipe.name)))?,
        );
        let id = SnapshotId::from_bits(snapshot.id.0 as u64);
        let mut catalog = self.services.catalog.lock();
        let handle = match catalog.tree.get(id) {
            // It came back from the store, but the file is shared with other tenants.
            Some(node) => {
                node.value.handle.make_resident(snapshot);
                node.value.handle.clone()
            }
            None => {
                catalog.check_snapshot_fits(None, &Tags::default())?;
                let handle = SnapshotHandle::new(snapshot);
                let entry = Entry { golden: true, ..Entry::new(handle.clone(), &Tags::default()) };
                catalog.put_snapshot(
                    Place { id, parent: None, order: 0, owner: None },
                    Lifetime::Pinned,
                    entry,
                );
                handle
            }
        };
        *root = Some(Loaded { version: recipe.version, id });
        Ok((id, handle))
    }

    fn load_or_build(&self, recipe: &Recipe) -> Result<Snapshot> {
        let path = |suffix: &str| self.folder.join(format!("{}.{suffix}", recipe.family));
        let [state, memory] =
            ["state", "memory"].map(|kind| path(&format!("{}.{kind}", recipe.version)));
        let files = Files { state, memory };

        // Other processes share the folder. If it is read-only to us, loading needs no lock.
        let lock = create_private_folder(&self.folder).and_then(|()| File::create(path("lock")));
        let (_lock, locked) = match lock.and_then(wait_for_lock) {
            Ok(lock) => (Some(lock), Ok(())),
            Err(error) => (None, Err(error)),
        };
        // The files are only a cache, so whatever is wrong with them is mended by building anew.
        let snapshot = self.load(&files).or_else(|error| {
            if files.state.exists() {
                tracing::warn!("building the golden snapshot of {:?} anew: {error}", recipe.name);
            }
            locked.map_err(host(&format!("write a golden snapshot in {:?}", self.folder)))?;
            self.build(recipe, &files)?;
            self.remove_versions(&recipe.family, Some(&recipe.version));
            self.load(&files)
        })?;
        files.set_public(recipe.public);
        Ok(snapshot)
    }

    fn load(&self, Files { state, memory }: &Files) -> Result<Snapshot> {
        let (snapshot, _) = self.services.loader().load(Paths { state, memory })?;
        // The state is written last, so a memory file that is newer has been tampered with.
        let modified = |path: &PathBuf| path.metadata().and_then(|file| file.modified()).ok();
        if modified(memory) > modified(state) {
            return Err(ErrorKind::WrongState.because(format_args!("{memory:?} has been changed")));
        }
        // Every process that loads these files gives it the same id, so a store keeps it once.
        let hash = Sha256::digest(fs::read(state).map_err(host(&format!("read {state:?}")))?);
        let id = LayerId(hash.iter().fold(0, |id, &byte| id << 8 | u128::from(byte)));
        Ok(Snapshot { id, ..snapshot })
    }

    fn build(&self, recipe: &Recipe, files: &Files) -> Result<()> {
        let cpu = self.services.hypervisor.cpu().clone();
        let machine = Machine::new(recipe.machine.clone(), cpu, Some(recipe.name.clone()))?;
        let options = Options { auto_suspend: AutoSuspend::Never, ..Options::default() };
        let inner = self.table.unlisted(options, Origin::Boot(machine))?;
        let Self { table, durability, volumes, .. } = self;
        let sandbox =
            Sandbox::new(inner.clone(), table.clone(), durability.clone(), volumes.clone());
        // Saving needs the disk's digest, which can be worked out during the boot.
        for drive in &recipe.machine.drives {
            self.services.learn_digest(&Base::open(&drive.path)?);
        }
        let built = inner.boot(&recipe.source, &self.services.shutdown).and_then(|()| {
            warm_up(&sandbox, recipe)?;
            inner.settle()?;
            sandbox.save(&files.state, &files.memory)
        });
        inner.delete();
        built
    }
}
