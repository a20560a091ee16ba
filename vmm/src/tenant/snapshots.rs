//! The tenant's snapshots: describing, keeping and deleting them, and moving them between stores.

use coppice_api::{BaseUse, LayerId, LayerInfo, Manifest, Result, SnapshotId, SnapshotInfo};

use super::Tenant;
use crate::durability::Import;
use crate::metrics::Operation;

impl Tenant {
    /// Describes the snapshot with this id or name.
    pub fn snapshot(&self, id_or_name: &str) -> Result<SnapshotInfo> {
        self.durability.describe(id_or_name, None)
    }

    /// Describes every snapshot, oldest first.
    pub fn snapshots(&self) -> Vec<SnapshotInfo> {
        self.durability.describe_all()
    }

    /// Takes a snapshot out of the tree, and frees the pages that nothing else needs. Its children
    /// and the sandboxes on it are unharmed.
    pub fn delete_snapshot(&self, id_or_name: &str) -> Result<()> {
        let timer = self.services.metrics.start(Operation::Delete);
        self.durability.delete_snapshot(self.find_snapshot(id_or_name)?)?;
        timer.finish(0);
        Ok(())
    }

    /// Writes a snapshot and its ancestors to the store, and returns once they would survive power
    /// loss. From then on it stays until it is deleted.
    pub fn persist(&self, id_or_name: &str) -> Result<SnapshotInfo> {
        let id = self.find_snapshot(id_or_name)?;
        self.durability.persist(id)?;
        self.snapshot(&id.to_string())
    }

    /// Lists the layers and base images of a durable snapshot.
    pub fn manifest(&self, id_or_name: &str) -> Result<Manifest> {
        self.durability.manifest(id_or_name)
    }

    /// Describes a layer of the store.
    pub fn layer(&self, id: LayerId) -> Result<LayerInfo> {
        self.durability.store()?.layer(id)
    }

    /// Up to 8 MiB of a layer's file. Offset 0 checks all of it first, so that no damage is passed
    /// on as a good copy.
    pub fn read_layer(&self, id: LayerId, offset: u64) -> Result<Vec<u8>> {
        self.durability.store()?.read_layer(id, offset)
    }

    /// Adds to this thread's staged copy of a layer, which [`Self::import`] takes up. Offset 0 starts
    /// anew.
    pub fn stage_layer(&self, id: LayerId, offset: u64, bytes: &[u8]) -> Result<()> {
        self.durability.store()?.stage(id, offset, bytes)
    }

    /// Whether a disk image with this digest is in the store or among the images.
    pub fn has_base_image(&self, digest: &str) -> Result<bool> {
        self.durability.store()?.has_base(digest)
    }

    /// Lists the files under the drives of every sandbox and snapshot. It fails while the store is
    /// damaged, since there is no telling what the damaged part needs.
    pub fn bases(&self) -> Result<Vec<BaseUse>> {
        self.durability.bases()
    }

    /// Checks staged layers in full, and adds their snapshot to the tree, durable. Whatever the
    /// outcome, they are staged no longer.
    pub fn import(&self, import: &Import) -> Result<SnapshotInfo> {
        let staged = self.durability.store()?.take_staged(&import.layers);
        self.services.check_open()?;
        let id = self.durability.import(import, staged)?;
        self.snapshot(&id.to_string())
    }

    fn find_snapshot(&self, id_or_name: &str) -> Result<SnapshotId> {
        self.services.catalog.lock().node(id_or_name, None).map(|(id, _)| id)
    }
}
