//! Moving snapshots between stores, layer by layer.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

use coppice_api::{BaseImage, Error, ErrorKind, LayerId, LayerInfo, Result, host};
use coppice_machine::{Machine, is_digest};

use crate::Store;
use crate::bases::PATH;
use crate::budget::Room;
use crate::folder::{BASES, LAYERS};
use crate::handle::SnapshotHandle;
use crate::layer_file::LayerFile;
use crate::layers::Layer;
use crate::staging::StagedLayers;

/// The most bytes of a layer that are read at once.
const PIECE: u64 = 8 << 20;

impl Store {
    /// A layer and those under it, the root first.
    pub fn chain(&self, top: LayerId) -> Vec<LayerInfo> {
        let describe = |layer: &Layer| LayerInfo { id: layer.handle.id, bytes: layer.bytes };
        let mut layers: Vec<_> = self.layers.lock().chain(top).map(describe).collect();
        layers.reverse();
        layers
    }

    /// The disk images under the drives of a layer.
    pub fn base_images(&self, top: LayerId) -> Result<Vec<BaseImage>> {
        let layers = self.layers.lock();
        let with_bases = layers.chain(top).filter(|layer| !layer.base_images.is_empty());
        let handles: Vec<_> = with_bases.map(|layer| layer.handle.clone()).collect();
        drop(layers);
        let mut images: Vec<BaseImage> = Vec::new();
        for handle in handles.iter().rev() {
            for (drive, wanted) in self.new_drives(handle.id)? {
                if images.iter().any(|image| image.digest == wanted.digest) {
                    continue;
                }
                let path = self.real_path_of(&drive, &wanted);
                images.push(BaseImage { digest: wanted.digest, path, bytes: wanted.bytes });
            }
        }
        Ok(images)
    }

    /// Describes a layer.
    pub fn layer(&self, id: LayerId) -> Result<LayerInfo> {
        let bytes = self.layers.lock().all.get(&id).map(|layer| layer.bytes);
        Ok(LayerInfo { id, bytes: bytes.ok_or_else(|| Error::missing("layer", &id.to_string()))? })
    }

    /// Up to 8 MiB of a layer's file. Offset 0 checks all of it first, so that no damage is passed
    /// on as a good copy.
    pub fn read_layer(&self, id: LayerId, offset: u64) -> Result<Vec<u8>> {
        let offset = offset.min(self.layer(id)?.bytes);
        let path = self.layer_path(id);
        if let Some(handle) = self.handle(id).filter(|_| offset == 0) {
            LayerFile::open(&path, id)?.check(&handle.machine)?;
        }
        let mut bytes = Vec::new();
        let read = File::open(&path).and_then(|mut file| {
            file.seek(SeekFrom::Start(offset))?;
            file.take(PIECE).read_to_end(&mut bytes)
        });
        read.map_err(host(&format!("read {path:?}"))).map(|_| bytes)
    }

    /// Checks in full those of `layers` that it lacks, and takes them in, with the disk images that
    /// came along, by digest. Returns the top layer, which stays while that is held.
    pub fn adopt(
        &self,
        layers: &[LayerId],
        bases: &BTreeMap<String, PathBuf>,
        staged: StagedLayers,
    ) -> Result<Arc<SnapshotHandle>> {
        self.adopt_checked_by(LayerFile::check, layers, bases, staged)
    }

    pub(crate) fn adopt_checked_by(
        &self,
        check: fn(&LayerFile, &Machine) -> Result<()>,
        layers: &[LayerId],
        bases: &BTreeMap<String, PathBuf>,
        StagedLayers(mut copies): StagedLayers,
    ) -> Result<Arc<SnapshotHandle>> {
        let _writing = self.writing.lock();
        self.note_bases(bases)?;
        let known = layers
            .iter()
            .enumerate()
            .rev()
            .find_map(|(index, &id)| Some((index, self.handle(id)?)));
        let (staged, mut top) = match known {
            Some((index, handle)) => (&layers[index + 1..], Some(handle)),
            None => (layers, None),
        };

        let mut batch = self.folder.batch();
        let mut new = BTreeMap::new();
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
            let (machine, root) = match &top {
                Some(top) => {
                    for (drive, wanted) in &file.head.attached {
                        self.base_of(drive, wanted)?;
                    }
                    (file.head.extend(&top.machine).map_err(unusable)?, None)
                }
                None => {
                    let (root, _) = file.root().map_err(unusable)?;
                    (self.equip(&file)?.0, Some(root))
                }
            };
            check(&file, &machine).map_err(unusable)?;
            batch.adopt(path, LAYERS, id.to_string());
            let handle = top.insert(SnapshotHandle::stored(id, machine)).clone();
            let layer = Layer::new(handle, &file.head, root.as_ref(), file.container.bytes());
            new.insert(id, Layer { origin: file.container.origin().map(Into::into), ..layer });
        }
        self.check_room(new.values().map(|layer| layer.bytes).sum(), Room::ForSnapshots)?;
        batch.commit()?;
        let mut layers = self.layers.lock();
        staged.iter().filter_map(|id| new.remove(id)).for_each(|layer| layers.add(layer));
        top.ok_or_else(|| ErrorKind::BadRequest.because("a snapshot has at least one layer"))
    }

    fn note_bases(&self, bases: &BTreeMap<String, PathBuf>) -> Result<()> {
        let mut batch = self.folder.batch();
        for (digest, path) in bases {
            if !is_digest(digest)
                || !path.is_absolute()
                || self.open_base(path, digest, None)?.is_none()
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
