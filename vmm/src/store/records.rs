//! The small files that say which snapshots and sandboxes there are.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use coppice_devices::{Limited, RateLimit};
use coppice_snapshot::store::Tag;
use coppice_snapshot::{Cursor, Lifetime, Place, SandboxId, SnapshotId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{LayerId, SANDBOXES, SNAPSHOTS, SnapshotHandle, Store};

pub const SNAPSHOT: Tag = Tag(*b"node", 0);
pub const SANDBOX: Tag = Tag(*b"sbox", 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Snapshot(SnapshotId),
    Sandbox(SandboxId),
}

impl Key {
    pub fn file(self) -> (&'static str, String) {
        match self {
            Self::Snapshot(id) => (SNAPSHOTS, id.to_string()),
            Self::Sandbox(id) => (SANDBOXES, id.to_string()),
        }
    }
}

/// The records on disk, each holding the layers that it needs.
#[derive(Default)]
pub struct Records {
    held: HashMap<Key, Vec<Arc<SnapshotHandle>>>,
    holders: HashMap<LayerId, usize>,
}

impl Records {
    /// Adds to what a record holds.
    pub fn hold(&mut self, key: Key, layers: Vec<Arc<SnapshotHandle>>) {
        layers.iter().for_each(|layer| *self.holders.entry(layer.id).or_default() += 1);
        self.held.entry(key).or_default().extend(layers);
    }

    /// Forgets a record, and returns the layers that no record holds any more.
    pub fn release(&mut self, key: Key) -> Vec<LayerId> {
        let held = self.held.remove(&key).into_iter().flatten().map(|layer| layer.id);
        let was_last = |id: &LayerId| {
            let left = self.holders.remove(id).filter(|&count| count > 1);
            self.holders.extend(left.map(|count| (*id, count - 1)));
            left.is_none()
        };
        held.filter(was_last).collect()
    }

    pub fn need(&self, layer: LayerId) -> bool {
        self.holders.contains_key(&layer)
    }
}

#[derive(Serialize, Deserialize)]
pub struct SnapshotRecord {
    pub place: Place,
    pub lifetime: Lifetime,
    pub layer: LayerId,
    pub labels: BTreeMap<String, String>,
    pub expires_ms: Option<u64>,
    /// An image's golden snapshot, which is here only for what descends from it.
    pub golden: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SandboxRecord {
    pub id: SandboxId,
    /// Higher for later sandboxes.
    pub order: u64,
    pub settings: Settings,
    /// Its state; or, if it has stopped, its last snapshot.
    pub layer: LayerId,
    pub stop_reason: Option<String>,
    /// Where a rollback goes by default.
    #[serde(rename = "home")]
    pub rollback_target: Option<LayerId>,
    pub cursor: Cursor,
}

/// What is a sandbox's own, and in no snapshot.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub expires_ms: Option<u64>,
    pub auto_suspend: crate::AutoSuspend,
    #[serde(with = "serde_bytes")]
    pub machine_id: [u8; 16],
    pub vsock_path: Option<PathBuf>,
    pub taps: BTreeMap<String, String>,
    /// The rate limits that were set while it ran.
    pub limits: Vec<(Limited, RateLimit)>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub network: crate::NetworkPolicy,
    #[serde(default)]
    pub frozen: bool,
}

impl Settings {
    /// An instant as milliseconds since 1970, which mean the same to the next process.
    pub fn wall_ms(when: Option<Instant>) -> Option<u64> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        now.checked_add(when?.saturating_duration_since(Instant::now()))?
            .as_millis()
            .try_into()
            .ok()
    }

    /// How long it is until such a time.
    pub fn time_left(wall_ms: Option<u64>) -> Option<Duration> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Some(Duration::from_millis(wall_ms?).saturating_sub(now))
    }
}

/// Held by a node or sandbox that has a record. Dropping it marks the record for removal, which is
/// only ever carried out by a tenant that lives on.
pub struct Receipt {
    key: Key,
    pending_deletes: Arc<Mutex<Vec<Key>>>,
}

impl Store {
    pub(super) fn receipt(&self, key: Key) -> Receipt {
        Receipt { key, pending_deletes: self.pending_deletes.clone() }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.pending_deletes.lock().push(self.key);
    }
}
