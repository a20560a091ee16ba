//! Keeping the base images that layers need, so that deleting the originals loses nothing.
//!
//! A *pin* is the file `bases/DIGEST`. It is a hard link if the original is read-only and on the same
//! file system, and else a copy. It goes with the last layer that names it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use coppice_api::{ErrorKind, LayerId, Result, host};
use coppice_machine::is_digest;
use coppice_snapshot::Base;

use crate::Store;
use crate::folder::{BASES, DISKS, free_bytes};

/// A larger image is not copied while other writes wait.
pub const QUICK_COPY: u64 = 64 << 20;

impl Store {
    /// Pins the base images of the layers that have come since the last call. This may copy them.
    pub fn pin_bases(&self) {
        let _pinning = self.pinning.lock();
        let layers = std::mem::take(&mut self.layers.lock().unpinned);
        for layer in layers.into_iter().filter_map(|id| self.handle(id)) {
            if let Err(error) = self.pin_bases_of(layer.id) {
                tracing::warn!("the store depends on a disk image outside it: {error}");
            }
        }
    }

    fn pin_bases_of(&self, layer: LayerId) -> Result<()> {
        for (drive, wanted) in &self.new_drives(layer)? {
            if self.own_copy(&wanted.digest).is_none() {
                self.pin(&self.base_of(drive, wanted)?, &wanted.digest, u64::MAX)?;
            }
        }
        Ok(())
    }

    /// Pins a base, unless that takes a copy of over `most` bytes. A block device is not pinned.
    pub(crate) fn pin(&self, base: &Base, digest: &str, most: u64) -> Result<()> {
        let failed = |error| host(&format!("keep {:?} in the store", base.path()))(error);
        let original = base.file().metadata().map_err(failed)?;
        if !original.is_file() || !is_digest(digest) || self.own_copy(digest).is_some() {
            return Ok(());
        }
        let path = self.folder.scratch()?.into_temp_path();
        let link = || {
            fs::remove_file(&path)?;
            fs::hard_link(base.path().canonicalize()?, &path)?;
            // Another file may have its name by now.
            path.metadata().map(|link| (link.dev(), link.ino()) == (original.dev(), original.ino()))
        };
        let bytes = original.blocks() * 512;
        let path = if original.permissions().readonly() && link().unwrap_or(false) {
            path
        } else if bytes > most {
            return Ok(());
        } else if bytes > free_bytes(&self.folder)? / 2 {
            let why = format_args!("a copy of {:?} would take over half of its disk", base.path());
            return Err(ErrorKind::OverBudget.because(why));
        } else {
            let copy = self.folder.scratch()?;
            base.copy_to(copy.as_file(), || true).map_err(failed)?;
            base.check()?;
            copy.into_temp_path()
        };
        let mut batch = self.folder.batch();
        batch.adopt(path, BASES, digest.into());
        Ok(batch.commit()?)
    }

    /// Comes while no layer can be added.
    pub(crate) fn remove_unused_pins(&self) -> Result<()> {
        let mut unused = self.pins()?;
        let layers = self.layers.lock();
        unused.retain(|digest| !layers.keeps_all && !layers.needs_base(digest));
        drop(layers);
        self.open_bases.lock().retain(|digest, _| !unused.contains(digest));
        Ok(self.folder.remove(BASES, &unused)?)
    }

    pub(crate) fn pins(&self) -> Result<Vec<String>> {
        Ok(self.folder.list(BASES)?.into_iter().filter(|name| is_digest(name)).collect())
    }

    /// Its pin, or the disk of a volume or mount.
    pub(crate) fn own_copy(&self, digest: &str) -> Option<PathBuf> {
        let shelf = if self.has_disk(digest) { DISKS } else { BASES };
        is_digest(digest).then(|| self.folder.path(shelf, digest)).filter(|path| path.exists())
    }
}
