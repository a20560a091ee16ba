//! A snapshot wherever it is: in memory, in the store, or both.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::layer_id::LayerId;
use crate::machine::Machine;
use crate::snapshot::Snapshot;

/// What nodes and sandboxes hold. The snapshot is *resident* while it is in memory. Once stored, it may
/// be evicted, and is loaded again at its next use.
pub struct SnapshotHandle {
    pub id: LayerId,
    pub machine: Arc<Machine>,
    /// With the time of its last use.
    resident: Mutex<Option<(Arc<Snapshot>, Instant)>>,
}

impl SnapshotHandle {
    pub fn new(snapshot: Arc<Snapshot>) -> Arc<Self> {
        let this = Self::stored(snapshot.id, snapshot.machine.clone());
        this.make_resident(snapshot);
        this
    }

    pub(super) fn stored(id: LayerId, machine: Arc<Machine>) -> Arc<Self> {
        Arc::new(Self { id, machine, resident: Mutex::new(None) })
    }

    /// The snapshot, if it is in memory.
    pub fn resident(&self) -> Option<Arc<Snapshot>> {
        self.resident.lock().as_ref().map(|(snapshot, _)| snapshot.clone())
    }

    /// Counts as a use.
    pub fn make_resident(&self, snapshot: Arc<Snapshot>) -> Arc<Snapshot> {
        *self.resident.lock() = Some((snapshot.clone(), Instant::now()));
        snapshot
    }

    pub(super) fn last_used(&self) -> Option<Instant> {
        self.resident.lock().as_ref().map(|(_, when)| *when)
    }

    pub(super) fn evict(&self) -> Option<Arc<Snapshot>> {
        self.resident.lock().take().map(|(snapshot, _)| snapshot)
    }
}
