//! The disks of volumes and mounts.
//!
//! Each is the file `disks/DIGEST`, which never changes. It stays while a volume's record names it, a
//! layer lies over it, or anything has it open.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use coppice_api::{Result, host};
use coppice_snapshot::Base;

use crate::Store;
use crate::budget::Room;
use crate::folder::{DISKS, free_bytes};
use crate::records::VolumeRecord;

/// Never held during I/O.
#[derive(Default)]
pub struct Data {
    /// What each disk takes of the store's own, by digest.
    pub sizes: HashMap<String, u64>,
    /// Whoever uses a disk has a clone of one of these.
    open: HashMap<String, Base>,
    pub volumes: BTreeMap<String, VolumeRecord>,
    /// Those that something damaged or half written may need.
    pub kept: HashSet<String>,
    /// Something that kept a disk has gone.
    pub may_have_unused: bool,
}

impl Store {
    /// Makes a disk, durably. `fill` gets an empty file, its path, and the most that it may write.
    pub fn add_disk(
        &self,
        room: Room,
        fill: impl FnOnce(&File, &Path, u64) -> Result<()>,
    ) -> Result<Base> {
        let file = self.folder.scratch()?;
        fill(file.as_file(), file.path(), free_bytes(&self.folder)? / 2)?;
        let seal = || {
            file.as_file().set_permissions(Permissions::from_mode(0o400))?;
            file.as_file().sync_all()?;
            file.as_file().metadata()
        };
        let size = seal().map_err(host("write a disk in the store"))?.blocks() * 512;
        let digest = Base::open(file.path())?.digest()?;

        let _writing = self.writing.lock();
        if !self.has_disk(&digest) {
            self.check_room(size, room)?;
            let mut batch = self.folder.batch();
            batch.adopt(file.into_temp_path(), DISKS, digest.clone());
            batch.commit()?;
            let mut data = self.data.lock();
            data.sizes.insert(digest.clone(), size);
            data.may_have_unused = true;
        }
        self.open_disk(&digest)
    }

    pub(crate) fn has_disk(&self, digest: &str) -> bool {
        self.data.lock().sizes.contains_key(digest)
    }

    /// For one that something keeps meanwhile. Only a check of the store reads it whole.
    pub(crate) fn open_disk(&self, digest: &str) -> Result<Base> {
        let base = Base::open(&self.folder.path(DISKS, digest))?;
        base.remember_digest(digest.into());
        Ok(self.data.lock().open.entry(digest.into()).or_insert(base).try_clone()?)
    }

    pub(crate) fn data_bytes(&self) -> u64 {
        self.data.lock().sizes.values().sum()
    }

    pub(crate) fn scan_disks(&self) -> Result<()> {
        for digest in self.folder.list(DISKS)? {
            let path = self.folder.path(DISKS, &digest);
            let file = path.metadata().map_err(host(&format!("examine {path:?}")))?;
            self.data.lock().sizes.insert(digest, file.blocks() * 512);
        }
        self.data.lock().may_have_unused = true;
        Ok(())
    }

    /// Comes while no layer, volume or disk can be added.
    pub(crate) fn remove_unused_disks(&self) -> Result<()> {
        let mut data = self.data.lock();
        let closed: Vec<_> = data.open.extract_if(|_, base| !base.has_clones()).collect();
        if closed.is_empty() && !std::mem::take(&mut data.may_have_unused) {
            return Ok(());
        }
        let mut unused: HashSet<_> =
            data.sizes.keys().filter(|it| !data.kept.contains(*it)).cloned().collect();
        for digest in data.open.keys().chain(data.volumes.values().map(|volume| &volume.disk)) {
            unused.remove(digest);
        }
        drop(data);
        let layers = self.layers.lock();
        for digest in layers.all.values().flat_map(|layer| &layer.base_images) {
            unused.remove(digest);
        }
        drop(layers);
        self.data.lock().sizes.retain(|digest, _| !unused.contains(digest));
        Ok(self.folder.remove(DISKS, &Vec::from_iter(unused))?)
    }
}
