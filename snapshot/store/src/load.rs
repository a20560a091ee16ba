//! Bringing a stored snapshot back into memory.

use std::sync::Arc;

use coppice_api::{ErrorKind, LayerId, Result};
use coppice_machine::{Drive, DriveConfig, Machine, Snapshot};
use coppice_snapshot::format::{Container, Tag};
use coppice_snapshot::{Base, Load, Memory, memfd};

use crate::Store;
use crate::folder::HINTS;
use crate::handle::SnapshotHandle;
use crate::layer_file::{Fingerprint, LayerFile};

/// A layer of up to this many pages is read whole, onto its base's memory, so that the two share
/// pages and a VM can move between them in place. A larger one gets a base of its own, paged in.
const SMALL: usize = 1024;
/// A whole chain can be far larger than its last snapshot, and than memory.
const ANCESTORS: usize = 8;
pub(crate) const WORKING_SET: Tag = Tag(*b"wset", 0);

impl Store {
    /// The snapshot, from its layers if it has left memory. Only those who need the same layers wait
    /// for one another.
    pub fn load(&self, handle: &SnapshotHandle) -> Result<Arc<Snapshot>> {
        if let Some(snapshot) = handle.resident() {
            return Ok(handle.make_resident(snapshot));
        }
        // These references keep the layers from being collected or merged away. The result of a
        // merge that has begun is as good over this chain.
        let chain: Vec<_> =
            self.layers.lock().chain(handle.id).map(|it| it.handle.clone()).collect();
        let mut found = chain.iter().enumerate().filter_map(|(at, it)| Some((at, self.live(it)?)));
        let (cold, mut snapshot) = match found.next() {
            Some((at, live)) => (&chain[..at], Some(live)),
            None => (&chain[..], None),
        };

        // Its origin and nearest ancestors stay resident too, for its siblings and for rollbacks.
        let mut related: Vec<Arc<Snapshot>> = snapshot.clone().into_iter().collect();
        for layer in cold.iter().rev() {
            let next = self.load_layer(layer, snapshot.as_ref())?;
            if next.origin.is_none() {
                related.clear();
            } else if related.len() > ANCESTORS {
                related.remove(1);
            }
            related.push(next.clone());
            snapshot = Some(next);
        }
        for snapshot in related {
            if let Some(layer) = self.handle(snapshot.id) {
                layer.make_resident(snapshot);
            }
        }
        let id = handle.id;
        snapshot
            .ok_or_else(|| ErrorKind::NotFound.because(format_args!("the store has no layer {id}")))
    }

    /// A layer's snapshot, if anything has that in memory, over a golden file that has not changed.
    fn live(&self, layer: &SnapshotHandle) -> Option<Arc<Snapshot>> {
        let elsewhere = || self.layers.lock().all.get(&layer.id)?.live.upgrade();
        layer.resident().or_else(elsewhere).filter(|snapshot| snapshot.check().is_ok())
    }

    fn load_layer(
        &self,
        layer: &SnapshotHandle,
        base: Option<&Arc<Snapshot>>,
    ) -> Result<Arc<Snapshot>> {
        let _loading = layer.loading.lock();
        if let Some(snapshot) = self.live(layer) {
            return Ok(snapshot);
        }
        // All that are paged in from a layer do with one descriptor of it.
        let open = self.layers.lock().all.get(&layer.id).and_then(|known| known.file.upgrade());
        let file = match open {
            Some(container) => LayerFile::of(container, layer.id)?,
            None => {
                let container = Container::open(&self.layer_path(layer.id))?;
                LayerFile::of(container.supplied_by(self.config.supplier.clone()).into(), layer.id)?
            }
        };
        let snapshot = Arc::new(self.read(&file, base)?);
        if let Some(known) = self.layers.lock().all.get_mut(&layer.id) {
            known.live = Arc::downgrade(&snapshot);
            // Unless a merge has replaced the file meanwhile.
            if known.base == file.head.base {
                known.file = Arc::downgrade(&file.container);
            }
        }
        Ok(snapshot)
    }

    fn read(&self, file: &LayerFile, base: Option<&Arc<Snapshot>>) -> Result<Snapshot> {
        let id = file.head.id;
        let (machine, mut drives) = match base {
            Some(base) => self.extend(file, base)?,
            None => self.equip(file)?,
        };
        for (index, disk) in drives.iter_mut().filter_map(Drive::overlay_mut).enumerate() {
            disk.apply(&file.drive(index, disk.bytes())?)?;
        }
        let drives = drives.iter_mut().map(Drive::seal).collect();

        let delta = file.memory(&machine)?;
        let bytes = machine.shape.memory_bytes();
        let pool = self.config.pools.memory.clone();
        let (memory, origin) = if delta.pages() > SMALL {
            let how =
                if self.config.lazy { Load::Lazily(self.working_set(id)) } else { Load::Eagerly };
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

    /// The machine of a layer over `base`, and its drives before its own blocks.
    fn extend(&self, file: &LayerFile, base: &Snapshot) -> Result<(Arc<Machine>, Vec<Drive>)> {
        let machine = file.machine(&base.machine)?;
        let mut drives = base.drives.clone();
        if file.head.attached.is_empty() {
            return Ok((machine, drives));
        }
        let mut config = machine.config.clone();
        let attached = config.drives.iter_mut().skip(drives.len());
        for (drive, (_, wanted)) in attached.zip(&file.head.attached) {
            drives.push(self.open_drive(drive, wanted)?);
        }
        Ok((machine.with(config), drives))
    }

    /// It notes where the file is now.
    fn open_drive(&self, drive: &mut DriveConfig, wanted: &Fingerprint) -> Result<Drive> {
        let base = self.base_of(drive, wanted)?;
        self.keep_open(&base, wanted)?;
        drive.path = base.path().into();
        Ok(Drive::over(base, drive, &self.config.pools.disk))
    }

    /// The machine of a root layer, and its drives' bases, if this host has what they need.
    pub(crate) fn equip(&self, file: &LayerFile) -> Result<(Arc<Machine>, Vec<Drive>)> {
        let (root, machine) = file.root()?;
        self.config.host.check_can_run(&root.cpu)?;
        let mut config = root.machine;
        let mut drives = Vec::new();
        for (drive, wanted) in config.drives.iter_mut().zip(&root.bases) {
            drives.push(self.open_drive(drive, wanted)?);
        }
        Ok((Machine::described(config, root.cpu, machine.image.clone())?, drives))
    }

    pub(crate) fn working_set(&self, id: LayerId) -> Vec<u32> {
        let path = self.folder.path(HINTS, &id.to_string());
        let read = path.exists().then(|| Container::open(&path)?.decode(WORKING_SET));
        let read =
            read.transpose().inspect_err(|error| tracing::warn!("{error}; going on without it"));
        read.ok().flatten().unwrap_or_default()
    }
}
