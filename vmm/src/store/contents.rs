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

/// What nodes and sandboxes hold. It is *warm* while it has its snapshot in memory. Once that is in
/// the store it may go cold, and [`thaw`](crate::tenant::Shared::thaw) brings it back.
pub struct Contents {
    pub id: LayerId,
    pub machine: Arc<Machine>,
    /// With the time of its last use.
    warm: Mutex<Option<(Arc<Snapshot>, Instant)>>,
}

impl Contents {
    pub fn new(snapshot: Arc<Snapshot>) -> Arc<Self> {
        let this = Self::cold(snapshot.id, snapshot.machine.clone());
        this.warm_with(snapshot);
        this
    }

    pub(super) fn cold(id: LayerId, machine: Arc<Machine>) -> Arc<Self> {
        Arc::new(Self { id, machine, warm: Mutex::new(None) })
    }

    /// The snapshot, if it is in memory.
    pub fn warm(&self) -> Option<Arc<Snapshot>> {
        self.warm.lock().as_ref().map(|(snapshot, _)| snapshot.clone())
    }

    /// Counts as a use.
    pub fn warm_with(&self, snapshot: Arc<Snapshot>) -> Arc<Snapshot> {
        *self.warm.lock() = Some((snapshot.clone(), Instant::now()));
        snapshot
    }

    pub(super) fn last_used(&self) -> Option<Instant> {
        self.warm.lock().as_ref().map(|(_, when)| *when)
    }

    pub(super) fn cool(&self) -> Option<Arc<Snapshot>> {
        self.warm.lock().take().map(|(snapshot, _)| snapshot)
    }
}
