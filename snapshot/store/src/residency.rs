//! What is in memory of the stored snapshots, and the hints that bring it back sooner.

use std::sync::Arc;

use coppice_api::Result;

use crate::Store;
use crate::folder::HINTS;
use crate::handle::SnapshotHandle;
use crate::load::WORKING_SET;

impl Store {
    /// The stored snapshots that are in memory too, the least recently used first.
    pub fn resident(&self) -> Vec<Arc<SnapshotHandle>> {
        let layers = self.layers.lock();
        let handles = layers.all.values().map(|layer| &layer.handle);
        let mut used: Vec<_> =
            handles.filter_map(|it| Some((it.last_used()?, it.clone()))).collect();
        drop(layers);
        used.sort_unstable_by_key(|(when, _)| *when);
        used.into_iter().map(|(_, handle)| handle).collect()
    }

    /// Saves the working sets that have grown.
    pub fn write_hints(&self) -> Result<()> {
        let _writing = self.writing.lock();
        let mut layers = self.layers.lock();
        let grown = layers.all.iter_mut().filter_map(|(id, layer)| {
            let windows = layer
                .live
                .upgrade()
                .filter(|snapshot| snapshot.origin.is_none())?
                .memory
                .working_set()?;
            (std::mem::replace(&mut layer.hinted, windows.len()) < windows.len())
                .then_some((*id, windows))
        });
        let grown: Vec<_> = grown.collect();
        drop(layers);
        let mut batch = self.folder.batch();
        for (id, windows) in grown {
            batch.write(HINTS, id.to_string(), |writer| writer.encode(WORKING_SET, &windows))?;
        }
        Ok(batch.commit()?)
    }
}
