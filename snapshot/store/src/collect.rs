//! Reclaiming disk and memory: removing the records and layers that nothing needs.

use std::sync::Arc;

use coppice_api::{LayerId, Result};

use crate::Store;
use crate::folder::{HINTS, LAYERS, SANDBOXES, SNAPSHOTS, stale_mark};
use crate::layers::Layer;
use crate::records::{Key, Records};

impl Layer {
    /// Whether something in memory may yet be read from it, or written over it.
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.handle) > 1 || self.is_paged_from()
    }

    /// Whether its memory is the base of other snapshots in memory, which may yet be written over it.
    fn is_paged_from(&self) -> bool {
        let others = self.live.strong_count() > usize::from(self.handle.resident().is_some());
        others
            && (self.base.is_some() || self.origin.is_some())
            && self.live.upgrade().is_some_and(|snapshot| snapshot.origin.is_none())
    }
}

impl Store {
    pub(crate) fn apply_pending_deletes(&self, records: &mut Records) -> Result<()> {
        let pending_deletes = self.pending_deletes.lock().clone();
        for shelf in [SANDBOXES, SNAPSHOTS] {
            let files = pending_deletes.iter().map(|key| key.file()).filter(|file| file.0 == shelf);
            self.folder.remove(shelf, &files.map(|(_, name)| name).collect::<Vec<_>>())?;
        }
        for key in &pending_deletes {
            if let Key::Sandbox(id) = *key {
                // One that stays, or comes back, is removed by the next scan.
                let _ = std::fs::remove_file(self.folder.path(SANDBOXES, &stale_mark(id)));
            }
        }
        self.pending_deletes.lock().drain(..pending_deletes.len());
        let freed: Vec<_> =
            pending_deletes.into_iter().flat_map(|key| records.release(key)).collect();
        if !freed.is_empty() {
            self.layers.lock().gc_candidates.extend(freed);
        }
        Ok(())
    }

    /// Makes the deletions so far durable, and frees the disk that they leave unused.
    pub fn flush_deletions(&self) -> Result<()> {
        // A writer may be about to add the first record of what has just been deleted.
        if self.writing.is_locked() || !self.pending_deletes.lock().is_empty() {
            self.collect()?;
        }
        Ok(())
    }

    /// Removes the records whose receipts have been dropped, and the layers that nothing needs.
    pub fn collect(&self) -> Result<()> {
        let mut records = self.writing.lock();
        self.apply_pending_deletes(&mut records)?;
        // Until this has worked, no other merge may take away a base that its file could name.
        let half_merged = self.layers.lock().half_merged.clone();
        if let Some(ids) = half_merged {
            self.merge_or_warn(&ids);
        }
        let mut unused = Vec::new();
        let mut busy = Vec::new();
        let mut may_free_bases = false;
        loop {
            let mut layers = self.layers.lock();
            let Some(id) = layers.gc_candidates.pop_first() else { break };
            // One that a record holds is a candidate again when that goes.
            let Some(layer) = layers.all.get(&id).filter(|_| !records.need(id)) else { continue };
            if layer.is_in_use() {
                busy.push(id);
                continue;
            }
            if !layer.children.is_empty() {
                // Its file stays for its children, but its pages need not.
                let evicted = layer.handle.evict();
                let is_unused = |it: &Layer| !records.need(it.handle.id) && !it.is_in_use();
                if layers.half_merged.is_some() {
                    busy.push(id);
                } else if let Some(ids) = layers.worth_merging(id, is_unused) {
                    drop((layers, evicted));
                    self.merge_or_warn(&ids);
                }
                continue;
            }
            layers.half_merged.take_if(|ids| ids[0] == id);
            let removed = layers.all.remove(&id);
            may_free_bases |= removed.as_ref().is_some_and(|layer| !layer.base_images.is_empty());
            let base = removed.and_then(|layer| layer.base);
            if let Some((id_of_base, base)) =
                base.and_then(|base| Some((base, layers.all.get_mut(&base)?)))
            {
                base.children.remove(&id);
                layers.gc_candidates.insert(id_of_base);
            }
            unused.push(id.to_string());
        }

        self.layers.lock().gc_candidates.extend(busy);
        [HINTS, LAYERS].into_iter().try_for_each(|shelf| self.folder.remove(shelf, &unused))?;
        if may_free_bases {
            self.data.lock().may_have_unused = true;
            self.remove_unused_pins()?;
        }
        self.remove_unused_disks()
    }

    /// The layers merely stay if the disk is full, or one of them is damaged.
    fn merge_or_warn(&self, ids: &[LayerId]) {
        if let Err(error) = self.merge(ids) {
            tracing::warn!("cannot merge the layer {} away: {error}", ids[1]);
        }
    }
}
