//! Bringing a stored snapshot back into memory.

use std::sync::Arc;

use coppice_snapshot::store::{Container, Tag};
use coppice_snapshot::{Base, Load, Memory, memfd};

use super::layer::LayerFile;
use super::{HINTS, LayerId, Layers, SnapshotHandle, Store};
use crate::drive::Drive;
use crate::error::{ErrorKind, Result};
use crate::machine::Machine;
use crate::snapshot::Snapshot;
use crate::tenant::Shared;

/// A layer of up to this many pages is read whole, onto its base's memory, so that the two share
/// pages and a VM can move between them in place. A larger one gets a base of its own, paged in.
const SMALL: usize = 1024;
/// A whole chain can be far larger than its last snapshot, and than memory.
const ANCESTORS: usize = 8;
pub(super) const WORKING_SET: Tag = Tag(*b"wset", 0);

impl Shared {
    /// The snapshot, from the store if it has left memory.
    pub fn load_snapshot(&self, handle: &SnapshotHandle) -> Result<Arc<Snapshot>> {
        match handle.resident() {
            Some(snapshot) => Ok(handle.make_resident(snapshot)),
            None => self.store()?.load_snapshot(self, handle.id),
        }
    }
}

impl Store {
    fn load_snapshot(&self, tenant: &Shared, id: LayerId) -> Result<Arc<Snapshot>> {
        let mut layers = self.layers.lock();
        let (mut cold, mut snapshot) = (Vec::new(), None);
        for layer in layers.chain(id) {
            snapshot = layer.handle.resident().or_else(|| layer.live.upgrade());
            // One over a golden file that has since been changed is read again.
            if snapshot.take_if(|snapshot| snapshot.check().is_err()).is_some()
                || snapshot.is_none()
            {
                cold.push(layer.handle.id);
            } else {
                break;
            }
        }

        // Its origin and nearest ancestors stay resident too, for its siblings and for rollbacks.
        let mut related: Vec<Arc<Snapshot>> = snapshot.clone().into_iter().collect();
        for id in cold.into_iter().rev() {
            let file = self.open_shared(&mut layers, id)?;
            let next = Arc::new(self.read(tenant, &file, snapshot.as_ref())?);
            if next.origin.is_none() {
                related.clear();
            } else if related.len() > ANCESTORS {
                related.remove(1);
            }
            related.push(next.clone());
            snapshot = Some(next);
        }
        for snapshot in related {
            if let Some(layer) = layers.all.get_mut(&snapshot.id) {
                layer.live = Arc::downgrade(&layer.handle.make_resident(snapshot));
            }
        }
        snapshot
            .ok_or_else(|| ErrorKind::NotFound.because(format_args!("the store has no layer {id}")))
    }

    /// All that are paged in from a layer do with one descriptor of it.
    fn open_shared(&self, layers: &mut Layers, id: LayerId) -> Result<LayerFile> {
        if let Some(open) = layers.all.get(&id).and_then(|layer| layer.file.upgrade()) {
            return LayerFile::of(open, id);
        }
        let file = LayerFile::open(&self.layer_path(id), id)?;
        layers.all.entry(id).and_modify(|layer| layer.file = Arc::downgrade(&file.container));
        Ok(file)
    }

    fn read(
        &self,
        tenant: &Shared,
        file: &LayerFile,
        base: Option<&Arc<Snapshot>>,
    ) -> Result<Snapshot> {
        let id = file.head.id;
        let (machine, mut drives) = match base {
            Some(base) => (file.machine(&base.machine)?, base.drives.clone()),
            None => self.equip(tenant, file)?,
        };
        for (index, disk) in drives.iter_mut().filter_map(Drive::overlay_mut).enumerate() {
            disk.apply(&file.drive(index, disk.bytes())?)?;
        }
        let drives = drives.iter_mut().map(Drive::seal).collect();

        let (delta, bytes, pool) =
            (file.memory(&machine)?, machine.shape.memory_bytes(), tenant.pools.memory.clone());
        let (memory, origin) = if delta.pages() > SMALL {
            let how =
                if self.lazy { Load::Lazily(self.working_set(tenant, id)) } else { Load::Eagerly };
            (Memory::load(delta, base.map(|base| &base.memory), bytes, how, pool)?, None)
        } else {
            let mut memory = match base {
                Some(base) => base.memory.clone(),
                None => Memory::new(Base::seal(memfd("coppice-loaded", bytes)?)?, pool)?,
            };
            memory.apply(&delta)?;
            (memory, base.map(Snapshot::origin))
        };
        let (kvm, devices) = file.state()?;
        Ok(Snapshot { id, origin, machine, memory, drives, kvm, devices })
    }

    /// The machine of a root layer, and its drives' bases, if this host has what they need.
    pub(super) fn equip(
        &self,
        tenant: &Shared,
        file: &LayerFile,
    ) -> Result<(Arc<Machine>, Vec<Drive>)> {
        let (root, machine) = file.root()?;
        tenant.host.check_can_run(&root.cpu)?;
        let (mut config, mut drives) = (root.machine, Vec::new());
        for (drive, wanted) in config.drives.iter_mut().zip(&root.bases) {
            let base = self.base_of(tenant, drive, wanted)?;
            self.keep_open(&base, wanted)?;
            drive.path = base.path().into();
            drives.push(Drive::over(base, drive, &tenant.pools.disk));
        }
        Ok((Machine::described(config, root.cpu, machine.image.clone())?, drives))
    }

    fn working_set(&self, tenant: &Shared, id: LayerId) -> Vec<u32> {
        let path = self.folder.path(HINTS, &id.to_string());
        let read = path.exists().then(|| Container::open(&path)?.decode(WORKING_SET));
        let read = read
            .transpose()
            .inspect_err(|error| tenant.warn(format_args!("{error}; going on without it")));
        read.ok().flatten().unwrap_or_default()
    }
}
