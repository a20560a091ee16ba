//! Taking in a snapshot of another store.

use std::collections::BTreeMap;
use std::path::PathBuf;

use coppice_api::{ErrorKind, LayerId, Result, SnapshotId};
use coppice_snapshot::{Lifetime, Place};
use coppice_store::StagedLayers;

use super::Durability;
use crate::catalog::Entry;
use crate::tags::Tags;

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

impl Durability {
    pub fn import(&self, import: &Import, staged: StagedLayers) -> Result<SnapshotId> {
        let Import { layers, tags, bases, .. } = import;
        let store = self.store()?;
        tags.check()?;
        let _importing = self.importing.lock();
        let id = import.id.unwrap_or_else(SnapshotId::random);
        let present = self.catalog.lock().tree.get(id).map(|node| node.value.handle.id);
        match present {
            Some(layer) if Some(&layer) == layers.last() => return self.persist(id).map(|()| id),
            Some(_) => {
                return Err(ErrorKind::Conflict
                    .because(format_args!("there is already another snapshot {id}")));
            }
            None => self.catalog.lock().check_snapshot_fits(None, tags)?,
        }
        let handle = store.adopt(layers, bases, staged)?;

        let chain = store.chain(handle.id);
        let mut catalog = self.catalog.lock();
        catalog.check_snapshot_fits(None, tags)?;
        let nodes = catalog.tree.nodes().into_iter();
        let by_layer: BTreeMap<_, _> = nodes.map(|(id, node)| (node.value.handle.id, id)).collect();
        let parent = chain.iter().rev().skip(1).find_map(|layer| by_layer.get(&layer.id).copied());
        let place = Place { id, parent, order: 0, owner: None };
        let lifetime = tags.name.clone().map_or(Lifetime::Pinned, Lifetime::Named);
        catalog.put_snapshot(place, lifetime, Entry::new(handle, tags));
        drop(catalog);
        self.persist(id).inspect_err(|_| drop(self.delete_snapshot(id)))?;
        Ok(id)
    }
}
