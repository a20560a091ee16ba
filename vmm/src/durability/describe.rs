//! Describing snapshots, whether they are in memory or only in the store.

use std::sync::Arc;

use coppice_api::{ErrorKind, Manifest, Moved, Result, SandboxId, SnapshotId, SnapshotInfo};
use coppice_snapshot::{Node, PAGE_SIZE};
use coppice_store::SnapshotHandle;

use super::Durability;
use crate::catalog::{Catalog, Entry};
use crate::tags::millis_until;

/// A description that lacks its sizes, which take too long to work out under the catalog's lock.
struct Unmeasured {
    info: SnapshotInfo,
    handle: Arc<SnapshotHandle>,
    parent: Option<Arc<SnapshotHandle>>,
}

impl Durability {
    /// The snapshot that an id or a name means to `asker`.
    pub fn describe(&self, id_or_name: &str, asker: Option<SandboxId>) -> Result<SnapshotInfo> {
        let catalog = self.catalog.lock();
        let (id, node) = catalog.node(id_or_name, asker)?;
        let unmeasured = Unmeasured::of(&catalog, id, node);
        drop(catalog);
        Ok(self.measure(unmeasured))
    }

    /// Oldest first.
    pub fn describe_all(&self) -> Vec<SnapshotInfo> {
        let catalog = self.catalog.lock();
        let nodes = catalog.tree.nodes().into_iter();
        let all: Vec<_> = nodes.map(|(id, node)| Unmeasured::of(&catalog, id, node)).collect();
        drop(catalog);
        all.into_iter().map(|unmeasured| self.measure(unmeasured)).collect()
    }

    pub fn manifest(&self, id_or_name: &str) -> Result<Manifest> {
        let store = self.store()?;
        let catalog = self.catalog.lock();
        let (id, node) = catalog.node(id_or_name, None)?;
        let Unmeasured { info, handle, .. } = Unmeasured::of(&catalog, id, node);
        drop(catalog);
        if !info.durable {
            let why = "the snapshot is not durable: persist it first";
            return Err(ErrorKind::WrongState.because(why));
        }
        let layers = store.chain(handle.id);
        let bases = store.base_images(handle.id)?;
        Ok(Manifest { id, name: info.name, labels: info.labels, layers, bases })
    }

    fn measure(&self, Unmeasured { info, handle, parent }: Unmeasured) -> SnapshotInfo {
        let compared =
            |parent: &SnapshotHandle| handle.resident()?.difference(&*parent.resident()?);
        let stored = || self.store.as_ref()?.own(handle.id);
        let own = parent.and_then(|parent| compared(&parent).or_else(stored)).unwrap_or_default();
        let bytes = |pages| (pages * PAGE_SIZE) as u64;
        let own_bytes = bytes(own.pages + own.blocks);
        let shared_bytes = handle.machine.shape.memory_bytes().saturating_sub(bytes(own.pages));
        SnapshotInfo { own, own_bytes, shared_bytes, ..info }
    }
}

impl Unmeasured {
    fn of(catalog: &Catalog, id: SnapshotId, node: &Node<Entry>) -> Self {
        let Entry { handle, labels, expiry, durable, .. } = &node.value;
        let info = SnapshotInfo {
            id,
            parent: node.parent(),
            name: node.name().map(String::from),
            sandbox: node.owner(),
            created_us: catalog.created_us(node.order()),
            own: Moved::default(),
            durable: *durable,
            own_bytes: 0,
            shared_bytes: 0,
            image: handle.machine.image.clone(),
            labels: labels.clone(),
            expires_in_ms: millis_until(*expiry),
        };
        let parent = node.parent().and_then(|id| catalog.tree.get(id));
        Self { info, handle: handle.clone(), parent: parent.map(|node| node.value.handle.clone()) }
    }
}
