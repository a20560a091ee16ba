//! A snapshot wherever it is: in memory, in the store, or both.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind};
use crate::machine::Machine;
use crate::snapshot::Snapshot;

/// Names what a snapshot holds, in any store, whichever layers that is put together from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct LayerId(pub(crate) u128);

impl LayerId {
    pub(crate) fn random() -> Self {
        let keys = RandomState::new();
        Self(u128::from(keys.hash_one(0)) << 64 | u128::from(keys.hash_one(1)))
    }
}

impl fmt::Display for LayerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for LayerId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let id = u128::from_str_radix(text, 16).map(Self).ok().filter(|id| id.to_string() == text);
        id.ok_or_else(|| {
            ErrorKind::BadRequest
                .because(format_args!("{text:.80?} is not a layer's id, which is 32 hex digits"))
        })
    }
}

impl TryFrom<String> for LayerId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<LayerId> for String {
    fn from(id: LayerId) -> Self {
        id.to_string()
    }
}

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
