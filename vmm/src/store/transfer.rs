//! Moving snapshots between stores, layer by layer.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

use coppice_snapshot::{Lifetime, Place, SnapshotId};
use serde::Serialize;
use tempfile::TempPath;

use super::bases::PATH;
use super::layer::LayerFile;
use super::{BASES, LAYERS, Layer, LayerId, SnapshotHandle, Store};
use crate::digests::is_digest;
use crate::error::{Error, ErrorKind, Result, host};
use crate::sandbox::Tags;
use crate::tenant::{Entry, Shared, SnapshotInfo, Tenant, missing};

/// The most bytes of a layer that are read at once.
const PIECE: u64 = 8 << 20;

/// What a durable snapshot is made of.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Manifest {
    /// Its id.
    pub id: SnapshotId,
    /// Its name.
    pub name: Option<String>,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its layers, the root first.
    pub layers: Vec<LayerInfo>,
    /// The disk images under its drives, which no layer contains.
    pub bases: Vec<BaseImage>,
}

/// A layer in a store.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerInfo {
    /// Its id.
    pub id: LayerId,
    /// The size of its file, which changes if a deleted layer is merged into it.
    pub bytes: u64,
}

/// A disk image that a snapshot needs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BaseImage {
    /// Its digest.
    pub digest: String,
    /// Where it is on this host, if any file there has that digest.
    pub path: Option<PathBuf>,
    /// Its size.
    pub bytes: u64,
}

/// A snapshot to add to a store.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Import {
    /// Its layers, the root first. Those above the last that the store has must be staged.
    pub layers: Vec<LayerId>,
    /// The id that it had, to keep it.
    pub id: Option<SnapshotId>,
    /// Its name, labels and lifetime.
    pub tags: Tags,
    /// Disk images that came with it, by digest. They must stay where they are.
    pub bases: BTreeMap<String, PathBuf>,
}

impl Tenant {
    /// Lists the layers and base images of a durable snapshot.
    pub fn manifest(&self, id_or_name: &str) -> Result<Manifest> {
        let (store, info) = (self.0.store()?, self.snapshot(id_or_name)?);
        let (_, handle) = self.0.registry.lock().snapshot(&info.id.to_string(), None)?;
        if !info.durable {
            return Err(
                ErrorKind::WrongState.because("the snapshot is not durable: persist it first")
            );
        }
        let describe = |layer: &Layer| LayerInfo { id: layer.handle.id, bytes: layer.bytes };
        let mut layers: Vec<_> = store.layers.lock().chain(handle.id).map(describe).collect();
        layers.reverse();
        let root = layers.first().map_or(handle.id, |root| root.id);
        let (root, _) = LayerFile::open(&store.layer_path(root), root)?.root()?;
        let bases = root.machine.drives.iter().zip(root.bases).map(|(drive, wanted)| {
            let base = store.base_of(&self.0, drive, &wanted).ok();
            let path = base.and_then(|base| base.path().canonicalize().ok());
            BaseImage { digest: wanted.digest, path, bytes: wanted.bytes }
        });
        Ok(Manifest {
            id: info.id,
            name: info.name,
            labels: info.labels,
            layers,
            bases: bases.collect(),
        })
    }

    /// Describes a layer of the store.
    pub fn layer(&self, id: LayerId) -> Result<LayerInfo> {
        let bytes = self.0.store()?.layers.lock().all.get(&id).map(|layer| layer.bytes);
        Ok(LayerInfo { id, bytes: bytes.ok_or_else(|| missing("layer", &id.to_string()))? })
    }

    /// Up to 8 MiB of a layer's file. Offset 0 checks all of it first, so that no damage is passed
    /// on as a good copy.
    pub fn read_layer(&self, id: LayerId, offset: u64) -> Result<Vec<u8>> {
        let (offset, path) = (offset.min(self.layer(id)?.bytes), self.0.store()?.layer_path(id));
        if let Some(handle) = self.0.store()?.handle(id).filter(|_| offset == 0) {
            LayerFile::open(&path, id)?.check(&handle.machine)?;
        }
        let mut bytes = Vec::new();
        let read = File::open(&path).and_then(|mut file| {
            file.seek(SeekFrom::Start(offset))?;
            file.take(PIECE).read_to_end(&mut bytes)
        });
        read.map_err(host(&format!("read {path:?}"))).map(|_| bytes)
    }

    /// Adds to this thread's staged copy of a layer, which [`Self::import`] takes up. Offset 0 starts
    /// anew.
    pub fn stage_layer(&self, id: LayerId, offset: u64, bytes: &[u8]) -> Result<()> {
        self.0.store()?.stage(id, offset, bytes)
    }

    /// Whether a disk image with this digest is in the store or among the images.
    pub fn has_base_image(&self, digest: &str) -> Result<bool> {
        Ok(self.0.store()?.find_base(&self.0, None, digest, None)?.is_some())
    }

    /// Checks staged layers in full, and adds their snapshot to the tree, durable. Whatever the
    /// outcome, they are staged no longer.
    pub fn import(&self, import: &Import) -> Result<SnapshotInfo> {
        let id = self.add_import(self.0.store()?, import)?;
        self.snapshot(&id.to_string())
    }

    fn add_import(&self, store: &Store, import: &Import) -> Result<SnapshotId> {
        let (tenant, tags) = (&self.0, &import.tags);
        let copies = store.take_staged(&import.layers);
        tenant.check_open().and_then(|()| tags.check())?;
        let _importing = store.importing.lock();
        let id = import.id.unwrap_or_else(SnapshotId::random);
        let present = tenant.registry.lock().tree.get(id).map(|node| node.value.handle.id);
        match present {
            Some(layer) if Some(&layer) == import.layers.last() => {
                return tenant.persist(id).map(|()| id);
            }
            Some(_) => {
                return Err(ErrorKind::Conflict
                    .because(format_args!("there is already another snapshot {id}")));
            }
            None => tenant.registry.lock().check_snapshot_fits(None, tags)?,
        }
        let handle = store.adopt(tenant, import, copies)?;

        let below: Vec<_> =
            store.layers.lock().chain(handle.id).skip(1).map(|layer| layer.handle.id).collect();
        let mut registry = tenant.registry.lock();
        registry.check_snapshot_fits(None, tags)?;
        let by_layer: BTreeMap<_, _> = registry
            .tree
            .nodes()
            .into_iter()
            .map(|(id, node)| (node.value.handle.id, id))
            .collect();
        let parent = below.iter().find_map(|layer| by_layer.get(layer).copied());
        let lifetime = tags.name.clone().map_or(Lifetime::Pinned, Lifetime::Named);
        registry.put_snapshot(
            Place { id, parent, order: 0, owner: None },
            lifetime,
            Entry::new(handle, tags),
        );
        drop(registry);
        tenant.persist(id).inspect_err(|_| drop(self.delete_snapshot(&id.to_string())))?;
        Ok(id)
    }
}

impl Store {
    /// Returns the top layer.
    fn adopt(
        &self,
        tenant: &Shared,
        import: &Import,
        mut copies: BTreeMap<LayerId, TempPath>,
    ) -> Result<Arc<SnapshotHandle>> {
        let _writing = self.writing.lock();
        self.note_bases(tenant, &import.bases)?;
        let known = import
            .layers
            .iter()
            .enumerate()
            .rev()
            .find_map(|(index, &id)| Some((index, self.handle(id)?)));
        let (staged, mut top) = match known {
            Some((index, handle)) => (&import.layers[index + 1..], Some(handle)),
            None => (&import.layers[..], None),
        };

        let (mut batch, mut new) = (self.folder.batch(), BTreeMap::new());
        for &id in staged {
            let bad =
                |why: &str| ErrorKind::BadRequest.because(format_args!("the layer {id} {why}"));
            let path =
                copies.remove(&id).ok_or_else(|| bad("is neither in the store nor staged"))?;
            // It is the client that sent these bytes.
            let unusable = |error: Error| bad(&format!("is unusable: {error}"));
            let file = LayerFile::open(&path, id).map_err(unusable)?;
            if file.head.base != top.as_ref().map(|top| top.id) || new.contains_key(&id) {
                return Err(bad("does not lie over the one listed before it"));
            }
            let machine = match &top {
                Some(top) => top.machine.clone(),
                None => file.root().map_err(unusable).and_then(|_| self.equip(tenant, &file))?.0,
            };
            file.check(&machine).map_err(unusable)?;
            batch.adopt(path, LAYERS, id.to_string());
            let handle = top.insert(SnapshotHandle::stored(id, machine)).clone();
            new.insert(id, Layer::new(handle, &file.head, file.container.bytes()));
        }
        batch.commit()?;
        let mut layers = self.layers.lock();
        staged.iter().filter_map(|id| new.remove(id)).for_each(|layer| layers.add(layer));
        top.ok_or_else(|| ErrorKind::BadRequest.because("a snapshot has at least one layer"))
    }

    fn note_bases(&self, tenant: &Shared, bases: &BTreeMap<String, PathBuf>) -> Result<()> {
        let mut batch = self.folder.batch();
        for (digest, path) in bases {
            if !is_digest(digest)
                || !path.is_absolute()
                || self.open_base(tenant, path, digest, None)?.is_none()
            {
                return Err(ErrorKind::BadRequest.because(format_args!(
                    "{path:?} is not the absolute path of a base image with the digest {digest:.64?}"
                )));
            }
            batch.write(BASES, format!("{digest}.path"), |writer| writer.encode(PATH, path))?;
        }
        batch.commit()?;
        Ok(())
    }
}
