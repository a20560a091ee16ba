//! Which layers there are, and which lies over which. Nothing here touches a file.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use coppice_api::{LayerId, Moved};
use coppice_machine::Snapshot;
use coppice_snapshot::format::Container;

use crate::handle::SnapshotHandle;
use crate::layer_file::{Head, Root};

#[derive(Default)]
pub struct Layers {
    pub all: HashMap<LayerId, Layer>,
    /// Those that nothing may need any more.
    pub gc_candidates: BTreeSet<LayerId>,
    /// A merge that failed halfway, so that its top layer's file may name either base.
    pub half_merged: Option<Vec<LayerId>>,
    /// The layers whose base images may not be pinned yet.
    pub unpinned: BTreeSet<LayerId>,
    /// Something is damaged, and there is no telling what that needs.
    pub keeps_all: bool,
}

pub struct Layer {
    /// Any other reference to this keeps the layer.
    pub handle: Arc<SnapshotHandle>,
    pub base: Option<LayerId>,
    pub children: BTreeSet<LayerId>,
    pub bytes: u64,
    pub own: Moved,
    /// Its snapshot, while anything at all still has that in memory.
    pub live: Weak<Snapshot>,
    /// Its file, while any snapshot is paged in from that.
    pub file: Weak<Container>,
    /// The size of its working set on disk.
    pub hinted: usize,
    /// The digests of the files under the drives that it brings.
    pub base_images: Vec<String>,
    /// Where its pages are, if it is a stub.
    pub origin: Option<String>,
}

impl Layer {
    pub fn new(handle: Arc<SnapshotHandle>, head: &Head, root: Option<&Root>, bytes: u64) -> Self {
        let bases = root.into_iter().flat_map(|root| &root.bases);
        let bases = bases.chain(head.attached.iter().map(|(_, base)| base));
        let live = handle.resident().as_ref().map_or_else(Weak::new, Arc::downgrade);
        Self {
            handle,
            base: head.base,
            children: BTreeSet::new(),
            bytes,
            own: head.own,
            live,
            file: Weak::new(),
            hinted: 0,
            origin: None,
            base_images: bases.map(|base| base.digest.clone()).collect(),
        }
    }
}

impl Layers {
    /// Adds a layer whose base is here.
    pub fn add(&mut self, layer: Layer) {
        let id = layer.handle.id;
        if let Some(base) = layer.base.and_then(|base| self.all.get_mut(&base)) {
            base.children.insert(id);
        }
        self.unpinned.extend((!layer.base_images.is_empty()).then_some(id));
        self.all.insert(id, layer);
        self.gc_candidates.insert(id);
    }

    pub fn needs_base(&self, digest: &str) -> bool {
        self.all.values().flat_map(|layer| &layer.base_images).any(|needed| needed == digest)
    }

    /// A layer and those under it, newest first.
    pub fn chain(&self, top: LayerId) -> impl Iterator<Item = &Layer> {
        std::iter::successors(self.all.get(&top), |layer| self.all.get(&layer.base?))
    }
}
