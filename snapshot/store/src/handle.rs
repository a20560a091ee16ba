//! A snapshot wherever it is: in memory, in the store, or both.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use coppice_api::LayerId;
use coppice_machine::{Machine, Snapshot};

/// What nodes and sandboxes hold. The snapshot is *resident* while it is in memory. Once stored, it may
/// be evicted, and is loaded again at its next use.
pub struct SnapshotHandle {
    /// Names its contents.
    pub id: LayerId,
    /// What it is a snapshot of.
    pub machine: Arc<Machine>,
    /// With the time of its last use.
    resident: Mutex<Option<(Arc<Snapshot>, Instant)>>,
    /// Held while its layer is read, so that all who need it share one copy.
    pub(crate) loading: Mutex<()>,
}

impl SnapshotHandle {
    /// One that is resident.
    pub fn new(snapshot: Arc<Snapshot>) -> Arc<Self> {
        let this = Self::stored(snapshot.id, snapshot.machine.clone());
        this.make_resident(snapshot);
        this
    }

    pub(crate) fn stored(id: LayerId, machine: Arc<Machine>) -> Arc<Self> {
        Arc::new(Self { id, machine, resident: Mutex::new(None), loading: Mutex::new(()) })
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

    pub(crate) fn last_used(&self) -> Option<Instant> {
        self.resident.lock().as_ref().map(|(_, when)| *when)
    }

    /// Lets go of the snapshot. It must be in the store.
    pub fn evict(&self) -> Option<Arc<Snapshot>> {
        self.resident.lock().take().map(|(snapshot, _)| snapshot)
    }
}
