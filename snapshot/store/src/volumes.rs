//! Volumes: names for [disks](crate::data).

use coppice_api::{Error, ErrorKind, Result, SandboxId, VolumeInfo};
use coppice_machine::is_digest;
use coppice_snapshot::Base;
use coppice_snapshot::format::Container;

use crate::Store;
use crate::data::Data;
use crate::folder::{RECORD, VOLUMES, named_record};
use crate::records::{VOLUME, VolumeRecord};
use crate::scan::Damage;

impl Store {
    /// Every volume, by name. The store does not know who holds them.
    pub fn volumes(&self) -> Vec<VolumeInfo> {
        let data = self.data.lock();
        data.volumes.iter().map(|(name, record)| describe(&data, name, record)).collect()
    }

    /// The same for one.
    pub fn volume(&self, name: &str) -> Result<VolumeInfo> {
        let data = self.data.lock();
        Ok(describe(&data, name, find(&data, name)?))
    }

    /// The digest of a volume's contents.
    pub fn volume_digest(&self, name: &str) -> Result<String> {
        Ok(find(&self.data.lock(), name)?.disk.clone())
    }

    /// A volume's contents.
    pub fn open_volume(&self, name: &str) -> Result<Base> {
        let _writing = self.writing.lock();
        self.open_disk(&self.volume_digest(name)?)
    }

    /// Whether this is the last sandbox that was given the volume to write.
    pub fn is_writer(&self, name: &str, sandbox: SandboxId) -> bool {
        find(&self.data.lock(), name).is_ok_and(|record| record.writer == Some(sandbox))
    }

    /// Gives a name, which must be safe in a path, to a disk of [`Self::add_disk`].
    pub fn create_volume(&self, name: &str, disk: &Base) -> Result<()> {
        let digest = self.config.digests.of(disk)?;
        let _transaction = self.begin()?;
        if self.has_volume_file(name) {
            let why = format_args!("there is already a volume named {name:?}");
            return Err(ErrorKind::Conflict.because(why));
        }
        self.write_volume(name, VolumeRecord { disk: digest, bytes: disk.bytes(), writer: None })
    }

    /// Durably.
    pub fn set_writer(&self, name: &str, sandbox: SandboxId) -> Result<()> {
        self.change_volume(name, |record| record.writer = Some(sandbox))
    }

    /// Makes a disk of [`Self::add_disk`] its contents, durably.
    pub fn set_contents(&self, name: &str, disk: &Base) -> Result<()> {
        let digest = self.config.digests.of(disk)?;
        self.change_volume(name, |record| record.disk = digest)
    }

    /// Deletes a volume, durably, even if it is damaged. Its name must be safe in a path.
    pub fn delete_volume(&self, name: &str) -> Result<()> {
        let _transaction = self.begin()?;
        if !self.has_volume_file(name) {
            self.volume(name)?;
        }
        self.folder.remove(VOLUMES, &[named_record(name)])?;
        let mut data = self.data.lock();
        data.volumes.remove(name);
        data.may_have_unused = true;
        drop(data);
        self.remove_unused_disks()
    }

    fn has_volume_file(&self, name: &str) -> bool {
        self.folder.path(VOLUMES, &named_record(name)).exists()
    }

    fn change_volume(&self, name: &str, change: impl FnOnce(&mut VolumeRecord)) -> Result<()> {
        let _transaction = self.begin()?;
        let mut record = find(&self.data.lock(), name)?.clone();
        change(&mut record);
        self.write_volume(name, record)
    }

    fn write_volume(&self, name: &str, record: VolumeRecord) -> Result<()> {
        let mut batch = self.folder.batch();
        batch.write(VOLUMES, named_record(name), |writer| writer.encode(VOLUME, &record))?;
        let committed = batch.commit();
        let mut data = self.data.lock();
        if committed.is_ok() {
            data.volumes.insert(name.into(), record);
            data.may_have_unused = true;
        } else {
            // The file may name it all the same.
            data.kept.insert(record.disk);
        }
        Ok(committed?)
    }

    /// Returns those that cannot be used.
    pub(crate) fn scan_volumes(&self) -> Result<Vec<Damage>> {
        let mut damage = Vec::new();
        for file in self.folder.list(VOLUMES)? {
            let name = file.strip_suffix(RECORD).unwrap_or(&file);
            match self.read_volume(name) {
                Ok(record) => drop(self.data.lock().volumes.insert(name.into(), record)),
                Err(error) => damage.push(Damage {
                    why: format!("the volume {name:?} cannot be used: {error}"),
                    names: Vec::new(),
                    unreadable: false,
                }),
            }
        }
        Ok(damage)
    }

    pub(crate) fn read_volume(&self, name: &str) -> Result<VolumeRecord> {
        let file = Container::open(&self.folder.path(VOLUMES, &named_record(name)))?;
        let record: VolumeRecord = file.decode(VOLUME)?;
        if !is_digest(&record.disk) || !self.has_disk(&record.disk) {
            return Err(file.damaged(format!("its disk {:.64?} is missing", record.disk)).into());
        }
        Ok(record)
    }
}

fn find<'a>(data: &'a Data, name: &str) -> Result<&'a VolumeRecord> {
    data.volumes.get(name).ok_or_else(|| Error::missing("volume", name))
}

fn describe(data: &Data, name: &str, record: &VolumeRecord) -> VolumeInfo {
    VolumeInfo {
        name: name.into(),
        size_mib: record.bytes >> 20,
        bytes: data.sizes.get(&record.disk).copied().unwrap_or(0),
        writer: None,
        readers: Vec::new(),
    }
}
