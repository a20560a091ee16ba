//! Merging deleted layers into the one above them, which bounds a chain's size and its length.

use std::sync::Weak;

use coppice_api::{LayerId, Result};

use crate::Store;
use crate::folder::LAYERS;
use crate::layer_file::LayerFile;
use crate::layers::{Layer, Layers};

/// Layers are merged when all but the largest make up at least one in so many parts of them. So a
/// chain takes at most half again as much as its largest layer, and a page is rewritten only
/// when the layer that holds it has grown by half.
const PARTS: u64 = 3;
/// Up to this many pages are always worth writing for a file less.
const CHEAP: u64 = 256;
/// The most layers in one merge, which has them all open.
const MOST: usize = 24;

impl Layers {
    /// Layers around `id` that are worth merging, newest first. All but that one are `unused`.
    pub(crate) fn worth_merging(
        &self,
        id: LayerId,
        unused: impl Fn(&Layer) -> bool,
    ) -> Option<Vec<LayerId>> {
        let is_plain = |layer: &Layer| {
            layer.base.is_some() && layer.base_images.is_empty() && layer.origin.is_none()
        };
        let can_go = |layer: &Layer| is_plain(layer) && layer.children.len() == 1 && unused(layer);
        let mut top = self.all.get(&id).filter(|layer| can_go(layer))?;
        while can_go(top) {
            top = self.all.get(top.children.first()?)?;
        }
        // A merge holds up every write, and so is not to wait for a registry.
        if top.origin.is_some() {
            return None;
        }
        let below = self.chain(top.base?).take_while(|layer| can_go(layer));
        let run: Vec<_> = [top].into_iter().chain(below).collect();
        let mut stretches = (0..run.len()).flat_map(|start| {
            let longest = &run[start..run.len().min(start + MOST)];
            (2..=longest.len()).rev().map(move |len| &longest[..len])
        });
        let chosen = stretches.find(|layers| is_worth_merging(layers))?;
        Some(chosen.iter().map(|layer| layer.handle.id).collect())
    }
}

/// Pages count as well as bytes, since pages of zeros take no room and yet replace others.
fn is_worth_merging(layers: &[&Layer]) -> bool {
    let is_even = |size: fn(&Layer) -> u64, allowance: u64| {
        let total: u64 = layers.iter().map(|layer| size(layer)).sum();
        let largest = layers.iter().map(|layer| size(layer)).max().unwrap_or(0);
        total <= PARTS * (total - largest) + allowance
    };
    is_even(|layer| layer.bytes, 0)
        || is_even(|layer| (layer.own.pages + layer.own.blocks) as u64, CHEAP)
}

impl Store {
    /// Writes the first of these layers anew with all that they hold, over the base of the last.
    pub(crate) fn merge(&self, ids: &[LayerId]) -> Result<()> {
        let Some(top) = ids.first().and_then(|&id| self.handle(id)) else { return Ok(()) };
        let files = ids.iter().map(|&id| LayerFile::open(&self.layer_path(id), id));
        let files = files.collect::<Result<Vec<_>>>()?;
        let mut batch = self.folder.batch();
        let (head, bytes) = batch.write(LAYERS, top.id.to_string(), |writer| {
            files[0].absorb(&files[1..], &top.machine, writer)
        })?;
        // The new file is as good over the old base as over the new, so a reader needs no lock yet.
        let committed = batch.commit();
        let mut layers = self.layers.lock();
        layers.half_merged = committed.is_err().then(|| ids.to_vec());
        committed?;
        if let Some(layer) = layers.all.get_mut(&top.id) {
            layer.base = head.base;
            layer.own = head.own;
            layer.bytes = bytes;
            layer.file = Weak::new();
        }
        if let Some(old_base) = layers.all.get_mut(&ids[1]) {
            old_base.children.remove(&top.id);
        }
        if let Some(new_base) = head.base.and_then(|base| layers.all.get_mut(&base)) {
            new_base.children.insert(top.id);
        }
        layers.gc_candidates.extend([top.id, ids[1]]);
        Ok(())
    }
}
