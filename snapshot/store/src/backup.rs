//! Copying the store while it is in use.
//!
//! The records are read at one moment, and every layer is held from then on. Layers never change
//! while they are held, so they can be copied at leisure.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use coppice_api::{Error, ErrorKind, Result};
use coppice_snapshot::Base;
use tempfile::TempDir;

use crate::Store;
use crate::folder::{
    AUTHORITY, BASES, DISKS, LAYERS, SANDBOXES, SECRETS, SNAPSHOTS, StoreFolder, VOLUMES,
};
use crate::layer_file::LayerFile;

impl Store {
    /// Makes `path` a store with the same contents. It appears only once it is whole and durable.
    pub fn back_up(&self, path: &Path, is_cancelled: &dyn Fn() -> bool) -> Result<()> {
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::Interrupted => Error::cancelled(),
            _ => ErrorKind::blame(&error)
                .because(format_args!("cannot back up to {path:?}: {error}")),
        };
        let path = &std::path::absolute(path).map_err(failed)?;
        let (Some(parent), Err(_)) = (path.parent(), path.symlink_metadata()) else {
            return Err(failed(io::Error::new(io::ErrorKind::AlreadyExists, "it exists already")));
        };
        let partial = tempfile::Builder::new().prefix(".coppice-backup-").tempdir_in(parent);
        let partial = partial.map_err(failed)?;
        fs::set_permissions(partial.path(), fs::Permissions::from_mode(0o700)).map_err(failed)?;
        let StoreFolder(backup) = StoreFolder::open(partial.path())?;

        let transaction = self.begin()?;
        let layers = self.handles();
        let mut records = Vec::new();
        for shelf in [SNAPSHOTS, SANDBOXES, VOLUMES, SECRETS] {
            // Secrets' values stay behind. Guests trust the authority.
            let is_wanted = |name: &String| shelf != SECRETS || name == AUTHORITY;
            for name in self.folder.list(shelf)?.into_iter().filter(is_wanted) {
                match fs::read(self.folder.path(shelf, &name)) {
                    Ok(bytes) => records.push((backup.path(shelf, &name), bytes)),
                    // The mark of a loss goes when its sandbox has reported that.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => return Err(failed(error)),
                }
            }
        }
        let mut disks = BTreeMap::new();
        for volume in self.volumes() {
            let digest = self.volume_digest(&volume.name)?;
            disks.insert(digest.clone(), self.open_disk(&digest)?);
        }
        drop(transaction);

        let copy = |from: &Base, shelf, name: &str| {
            let to = File::create(backup.path(shelf, name));
            to.and_then(|to| from.copy_to(&to, || !is_cancelled())).map_err(failed)
        };
        for (digest, disk) in &disks {
            copy(disk, DISKS, digest)?;
        }
        for layer in &layers {
            let name = layer.id.to_string();
            copy(&Base::open(&self.layer_path(layer.id))?, LAYERS, &name)?;
            // A backup of damage would be found out too late.
            let file = LayerFile::open(&backup.path(LAYERS, &name), layer.id);
            let file = file.and_then(|file| file.check(&layer.machine).map(|()| file));
            let file = file.map_err(|error| error.context("the store is damaged"))?;
            for (drive, wanted) in &file.new_drives()? {
                let base = self.base_of(drive, wanted)?;
                let shelf = if self.has_disk(&wanted.digest) { DISKS } else { BASES };
                if !backup.path(shelf, &wanted.digest).exists() {
                    copy(&base, shelf, &wanted.digest)?;
                    base.check()?;
                }
            }
        }
        records.into_iter().try_for_each(|(path, bytes)| fs::write(path, bytes)).map_err(failed)?;
        drop(backup);
        publish(partial, path, parent).map_err(failed)
    }
}

fn publish(mut partial: TempDir, path: &Path, parent: &Path) -> io::Result<()> {
    let parent = File::open(parent)?;
    rustix::fs::syncfs(&parent)?;
    fs::rename(partial.path(), path)?;
    partial.disable_cleanup(true);
    parent.sync_all()
}
