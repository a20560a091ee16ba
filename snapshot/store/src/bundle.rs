//! Bundles: a sandbox or a snapshot on its way to another store, with its place in the tree.
//!
//! A bundle's layers are hard links. So they take no room, and no later merge changes them.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_api::{Bundle, ErrorKind, LayerId, RECORDS, Result, bad_request, host};
use coppice_snapshot::Lifetime;
use coppice_snapshot::format::{Container, Tag};
use serde::{Deserialize, Serialize};

use crate::Store;
use crate::commit::{Transaction, WriteSet};
use crate::folder::HINTS;
use crate::handle::SnapshotHandle;
use crate::layer_file::LayerFile;
use crate::load::WORKING_SET;
use crate::records::{SandboxRecord, SnapshotRecord};
use crate::staging::StagedLayers;

const BUNDLE: Tag = Tag(*b"bndl", 0);

/// What a bundle has besides its layers. The fields' names are the format.
#[derive(Serialize, Deserialize)]
pub struct BundleRecords {
    /// Parents first. With no sandbox, the last is what the bundle is of.
    pub snapshots: Vec<SnapshotRecord>,
    /// Its sandbox.
    pub sandbox: Option<SandboxRecord>,
    /// That is to have no record in a store.
    pub ephemeral: bool,
    /// What that has yet to report.
    pub loss: Option<ToldLoss>,
    working_sets: Vec<(LayerId, Vec<u32>)>,
}

/// Why a sandbox has gone back to an earlier state.
#[derive(Clone, Serialize, Deserialize)]
pub struct ToldLoss {
    /// In words.
    pub cause: String,
    /// The time of that state, as [`wall_ms`](crate::wall_ms).
    pub state_ms: Option<u64>,
}

/// A bundle whose layers are in the store, and stay while this does.
pub struct OpenBundle {
    /// Its records.
    pub records: BundleRecords,
    /// Each layer that those name.
    pub layers: HashMap<LayerId, Arc<SnapshotHandle>>,
}

impl Transaction<'_> {
    /// Writes the layers that are missing, and makes `folder` a bundle. No record of the store changes.
    pub fn bundle(
        &mut self,
        set: WriteSet,
        ephemeral: bool,
        loss: Option<ToldLoss>,
        folder: &Path,
    ) -> Result<Bundle> {
        let store = self.store;
        let tops = self.write_layers(&set)?.into_iter().flat_map(|(_, layers)| layers);
        let known = store.layers.lock();
        if known.half_merged.is_some() {
            return Err(ErrorKind::Unavailable.because("the store has yet to finish a merge"));
        }
        // Whether each brings a drive.
        let mut layers = BTreeMap::new();
        for top in tops {
            for layer in known.chain(top.id) {
                if layers.insert(layer.handle.id, !layer.base_images.is_empty()).is_some() {
                    break;
                }
            }
        }
        drop(known);

        let mut bases = BTreeMap::new();
        let mut working_sets = Vec::new();
        for (&id, &brings_drive) in &layers {
            let link = folder.join(id.to_string());
            fs::hard_link(store.layer_path(id), &link).map_err(host(&format!("link {link:?}")))?;
            if brings_drive {
                bases.extend(store.base_images(id)?.into_iter().map(|it| (it.digest.clone(), it)));
            }
            working_sets.extend(Some((id, store.working_set(id))).filter(|it| !it.1.is_empty()));
        }
        let snapshots: Vec<_> = set.snapshots.into_iter().map(|write| write.record).collect();
        let lasting = snapshots.iter().filter(|it| it.lifetime != Lifetime::Held && !it.golden);
        let lasting = lasting.map(|record| record.place.id).collect();
        let sandbox = set.sandboxes.into_iter().next().map(|write| write.record);
        let records = BundleRecords { snapshots, sandbox, ephemeral, loss, working_sets };
        Container::create(&folder.join(RECORDS), |writer| writer.encode(BUNDLE, &records))?;
        let layers = layers.into_keys().collect();
        Ok(Bundle { layers, bases: bases.into_values().collect(), lasting })
    }
}

impl Store {
    /// Takes in the layers of a bundle that it lacks, with the disk images that came along.
    pub fn open_bundle(
        &self,
        folder: &Path,
        mut bases: BTreeMap<String, PathBuf>,
    ) -> Result<OpenBundle> {
        let records: BundleRecords = Container::open(&folder.join(RECORDS))?.decode(BUNDLE)?;
        let sandbox = records.sandbox.iter();
        let of_sandbox = sandbox.flat_map(|it| it.rollback_target.into_iter().chain([it.layer]));
        let mut layers = HashMap::new();
        for top in records.snapshots.iter().map(|record| record.layer).chain(of_sandbox) {
            layers.insert(top, self.adopt_chain(folder, top, &std::mem::take(&mut bases))?);
        }
        self.adopt_working_sets(&records.working_sets)?;
        Ok(OpenBundle { records, layers })
    }

    /// The origins of the layers that are stubs.
    pub fn origins(&self) -> Vec<String> {
        self.layers.lock().all.values().filter_map(|layer| layer.origin.clone()).collect()
    }

    fn adopt_chain(
        &self,
        folder: &Path,
        top: LayerId,
        bases: &BTreeMap<String, PathBuf>,
    ) -> Result<Arc<SnapshotHandle>> {
        let mut chain = Vec::new();
        let mut staged = BTreeMap::new();
        let mut next = Some(top);
        let mut _known = None;
        while let Some(id) = next {
            chain.push(id);
            _known = self.handle(id);
            if _known.is_some() {
                break;
            }
            let path = folder.join(id.to_string());
            next = LayerFile::open(&path, id)?.head.base;
            let link = self.folder.scratch()?.into_temp_path();
            let linked = fs::remove_file(&link).and_then(|()| fs::hard_link(&path, &link));
            linked.map_err(host(&format!("link {path:?}")))?;
            if staged.insert(id, link).is_some() {
                return Err(bad_request(format_args!("the layer {id} lies over itself")));
            }
        }
        chain.reverse();
        self.adopt_checked_by(LayerFile::check_what_is_here, &chain, bases, StagedLayers(staged))
    }

    fn adopt_working_sets(&self, working_sets: &[(LayerId, Vec<u32>)]) -> Result<()> {
        let _writing = self.writing.lock();
        let mut batch = self.folder.batch();
        for (id, windows) in working_sets {
            if self.handle(*id).is_some() && self.working_set(*id).len() < windows.len() {
                batch.write(HINTS, id.to_string(), |writer| writer.encode(WORKING_SET, windows))?;
            }
        }
        Ok(batch.commit()?)
    }
}
