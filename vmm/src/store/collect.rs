//! Reclaiming disk: removing records and layers, and merging away deleted ones inside a chain.

use std::sync::{Arc, Weak};

use super::layer::LayerFile;
use super::{HINTS, LAYERS, Layer, LayerId, Records, SANDBOXES, SNAPSHOTS, Store};
use crate::error::Result;
use crate::tenant::Shared;

/// A merge may write this many pages for each that it frees, which bounds the waste at a fifth.
const EFFORT: usize = 4;
/// One of up to this many pages is always worth a file less.
const CHEAP: usize = 256;

impl Shared {
    /// Makes the deletions so far durable, and frees the disk that they leave unused.
    pub fn flush_deletions(&self) -> Result<()> {
        match &self.store {
            // A writer may be about to add the first record of what has just been deleted.
            Some(store) if store.writing.is_locked() || !store.doomed.lock().is_empty() => {
                store.collect(self)
            }
            _ => Ok(()),
        }
    }
}

impl Layer {
    /// Whether its memory is the base of other snapshots in memory, which may yet be written over it.
    fn is_paged_from(&self) -> bool {
        let others = self.live.strong_count() > usize::from(self.contents.warm().is_some());
        others
            && self.base.is_some()
            && self.live.upgrade().is_some_and(|snapshot| snapshot.origin.is_none())
    }
}

impl Store {
    pub(super) fn remove_doomed(&self, records: &mut Records) -> Result<()> {
        let doomed = self.doomed.lock().clone();
        for shelf in [SANDBOXES, SNAPSHOTS] {
            let files = doomed.iter().map(|key| key.file()).filter(|file| file.0 == shelf);
            self.folder.remove(shelf, &files.map(|(_, name)| name).collect::<Vec<_>>())?;
        }
        self.doomed.lock().drain(..doomed.len());
        let freed: Vec<_> = doomed.into_iter().flat_map(|key| records.release(key)).collect();
        if !freed.is_empty() {
            self.layers.lock().suspects.extend(freed);
        }
        Ok(())
    }

    pub(super) fn collect(&self, tenant: &Shared) -> Result<()> {
        let mut records = self.writing.lock();
        self.remove_doomed(&mut records)?;
        let (mut unused, mut busy) = (Vec::new(), Vec::new());
        loop {
            let mut layers = self.layers.lock();
            let Some(id) = layers.suspects.pop_first() else { break };
            // One that a record holds is suspected again when that goes.
            let Some(layer) = layers.all.get(&id).filter(|_| !records.need(id)) else { continue };
            if Arc::strong_count(&layer.contents) > 1 || layer.is_paged_from() {
                busy.push(id);
                continue;
            }
            let only_child = layer
                .children
                .first()
                .copied()
                .filter(|_| layer.children.len() == 1 && layer.base.is_some());
            if !layer.children.is_empty() {
                let is_half_merged =
                    |id: &LayerId| layers.all.get(id).is_some_and(|it| it.half_merged);
                let only_child = only_child.filter(|child| !is_half_merged(child));
                drop(layers);
                // The layer merely stays if the disk is full or one of the two is damaged.
                let merged = only_child.map_or(Ok(()), |child| self.merge(id, child));
                if let Err(error) = merged {
                    tenant.warn(format_args!("cannot merge the layer {id} away: {error}"));
                    busy.extend(
                        self.layers.lock().all.get(&id).filter(|it| it.half_merged).map(|_| id),
                    );
                }
                continue;
            }
            let base = layers.all.remove(&id).and_then(|layer| layer.base);
            if let Some((id_of_base, base)) =
                base.and_then(|base| Some((base, layers.all.get_mut(&base)?)))
            {
                base.children.remove(&id);
                layers.suspects.insert(id_of_base);
            }
            unused.push(id.to_string());
        }

        self.layers.lock().suspects.extend(busy);
        [HINTS, LAYERS].into_iter().try_for_each(|shelf| Ok(self.folder.remove(shelf, &unused)?))
    }

    /// If it is worth the writing, makes `child` lie directly over the base of `id`.
    fn merge(&self, id: LayerId, child: LayerId) -> Result<()> {
        let Some(machine) = self.contents(id).map(|contents| contents.machine.clone()) else {
            return Ok(());
        };
        let [older, newer] = [id, child].map(|id| LayerFile::open(&self.layer_path(id), id));
        let (older, newer) = (older?, newer?);
        let (mut freed, mut written) = (0, 0);
        for (older, newer) in older.deltas(&machine)?.iter().zip(newer.deltas(&machine)?) {
            let replaced = older.pages_replaced_by(&newer);
            (freed, written) =
                (freed + replaced, written + older.pages() + newer.pages() - replaced);
        }
        if written > EFFORT * freed + CHEAP {
            return Ok(());
        }

        let mut batch = self.folder.batch();
        let (head, bytes) = batch
            .write(LAYERS, child.to_string(), |writer| newer.absorb(&older, &machine, writer))?;
        // The new file is as good over the old base as over the new, so a reader needs no lock yet.
        let committed = batch.commit();
        let mut layers = self.layers.lock();
        // After a failure either file may be in place, so both bases stay until a merge has worked.
        layers.all.entry(id).and_modify(|layer| layer.half_merged = committed.is_err());
        committed?;
        if let Some(layer) = layers.all.get_mut(&child) {
            (layer.base, layer.own, layer.bytes) = (head.base, head.own, bytes);
            layer.file = Weak::new();
        }
        layers.all.entry(id).and_modify(|layer| layer.children.clear());
        head.base
            .and_then(|base| layers.all.get_mut(&base))
            .map(|base| base.children.insert(child));
        layers.suspects.insert(id);
        Ok(())
    }
}
