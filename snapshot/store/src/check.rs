//! Reading all of the store, to find damage before a guest does.

use std::collections::HashMap;
use std::path::PathBuf;

use coppice_api::{Error, LayerId, Result, StoreCheck, StoreDamage};
use coppice_snapshot::Base;
use coppice_snapshot::format::Container;

use crate::Store;
use crate::handle::SnapshotHandle;
use crate::layer_file::LayerFile;
use crate::records::{Key, SANDBOX, SNAPSHOT, SandboxRecord, SnapshotRecord};

impl Store {
    /// Checks all that was usable at the scan, or has come since. Writes wait only for the records.
    pub fn check(&self, is_cancelled: &dyn Fn() -> bool) -> Result<StoreCheck> {
        let writing = self.writing.lock();
        let records = writing.all();
        let layers = self.handles();
        let unreadable = records.iter().filter_map(|(key, _)| {
            let cause = self.check_record(*key).err()?.to_string();
            Some(StoreDamage { cause, affects: vec![key.file().1] })
        });
        let mut damage: Vec<_> = unreadable.collect();
        drop(writing);

        let mut base_images = HashMap::new();
        for layer in &layers {
            if is_cancelled() {
                return Err(Error::cancelled());
            }
            let Err(error) = self.check_layer(layer, &mut base_images) else { continue };
            let needs =
                |top: LayerId| self.layers.lock().chain(top).any(|it| it.handle.id == layer.id);
            let affected = records.iter().filter(|(_, held)| held.iter().any(|top| needs(top.id)));
            let mut affects: Vec<_> = affected.map(|(key, _)| key.file().1).collect();
            affects.sort();
            damage.push(StoreDamage { cause: error.to_string(), affects });
        }
        for volume in self.volumes() {
            if is_cancelled() {
                return Err(Error::cancelled());
            }
            if let Err(error) = self.check_volume(&volume.name, &mut base_images) {
                let affects = vec![format!("the volume {}", volume.name)];
                damage.push(StoreDamage { cause: error.to_string(), affects });
            }
        }
        Ok(StoreCheck { layers: layers.len(), records: records.len(), damage })
    }

    fn check_record(&self, key: Key) -> Result<()> {
        let (shelf, name) = key.file();
        let file = Container::open(&self.folder.path(shelf, &name))?;
        Ok(match key {
            Key::Snapshot(_) => file.decode::<SnapshotRecord>(SNAPSHOT).map(drop),
            Key::Sandbox(_) => file.decode::<SandboxRecord>(SANDBOX).map(drop),
        }?)
    }

    /// `digests` has those of the files that have been read already.
    fn check_layer(
        &self,
        layer: &SnapshotHandle,
        digests: &mut HashMap<PathBuf, String>,
    ) -> Result<()> {
        let file = LayerFile::open(&self.layer_path(layer.id), layer.id)?;
        file.check_what_is_here(&layer.machine)?;
        for (drive, wanted) in &file.new_drives()? {
            let base = match self.own_copy(&wanted.digest) {
                Some(path) => Base::open(&path)?,
                None => self.base_of(drive, wanted)?,
            };
            check_base(&base, &wanted.digest, digests)?;
        }
        Ok(())
    }

    fn check_volume(&self, name: &str, digests: &mut HashMap<PathBuf, String>) -> Result<()> {
        let writing = self.writing.lock();
        // It may have been deleted since it was listed.
        let Ok(_) = self.volume(name) else { return Ok(()) };
        let digest = self.read_volume(name)?.disk;
        let disk = self.open_disk(&digest)?;
        drop(writing);
        check_base(&disk, &digest, digests)
    }
}

fn check_base(base: &Base, wanted: &str, digests: &mut HashMap<PathBuf, String>) -> Result<()> {
    if !digests.contains_key(base.path()) {
        digests.insert(base.path().into(), base.digest()?);
    }
    if digests[base.path()] == wanted {
        return Ok(());
    }
    let why = "it is not the disk image that it was".into();
    Err(coppice_snapshot::Error::Damaged { path: base.path().into(), why }.into())
}
