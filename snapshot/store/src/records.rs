//! The small files that say which snapshots and sandboxes there are. The fields' names are the
//! format: one that is added needs `#[serde(default)]`, and a line in `docs/formats.md`.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use coppice_api::{LayerId, LeaseId, OnExpiry, SandboxId, SnapshotId, VolumeMount};
use coppice_devices::{Limited, RateLimit};
use coppice_snapshot::format::Tag;
use coppice_snapshot::{Cursor, Lifetime, Place};
use coppice_uplink::Policy;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Store;
use crate::folder::{SANDBOXES, SNAPSHOTS};
use crate::handle::SnapshotHandle;

pub const SNAPSHOT: Tag = Tag(*b"node", 0);
pub const SANDBOX: Tag = Tag(*b"sbox", 0);
pub const VOLUME: Tag = Tag(*b"volm", 0);

/// Names a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// That of a node of the tree.
    Snapshot(SnapshotId),
    /// That of a sandbox.
    Sandbox(SandboxId),
}

impl Key {
    pub(crate) fn file(self) -> (&'static str, String) {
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

    /// Each record, with the layers that it holds.
    pub fn all(&self) -> Vec<(Key, Vec<Arc<SnapshotHandle>>)> {
        self.held.iter().map(|(key, layers)| (*key, layers.clone())).collect()
    }

    pub fn need(&self, layer: LayerId) -> bool {
        self.holders.contains_key(&layer)
    }
}

/// A node of the tree.
#[derive(Serialize, Deserialize)]
pub struct SnapshotRecord {
    /// Where it is in the tree.
    pub place: Place,
    /// What keeps it.
    pub lifetime: Lifetime,
    /// Its contents.
    pub layer: LayerId,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// When it is to be deleted, as [`wall_ms`].
    pub expires_ms: Option<u64>,
    /// An image's golden snapshot, which is here only for what descends from it.
    pub golden: bool,
    /// The lease that holds it.
    #[serde(default)]
    pub lease: Option<LeaseId>,
}

/// A sandbox, as it was at one moment.
#[derive(Serialize, Deserialize)]
pub struct SandboxRecord {
    /// Its id.
    pub id: SandboxId,
    /// Higher for later sandboxes.
    pub order: u64,
    /// What is its own.
    pub settings: Settings,
    /// Its state; or, if it has stopped, its last snapshot.
    pub layer: LayerId,
    /// Why its guest ended, if it has.
    pub stop_reason: Option<String>,
    /// Where a rollback goes by default.
    #[serde(rename = "home")]
    pub rollback_target: Option<LayerId>,
    /// The nodes that it holds.
    pub cursor: Cursor,
    /// That moment, as [`wall_ms`]. The first release did not write it.
    #[serde(default)]
    pub written_ms: Option<u64>,
}

/// A volume, whose name is that of the file.
#[derive(Clone, Serialize, Deserialize)]
pub struct VolumeRecord {
    /// The digest of its contents.
    pub disk: String,
    /// Its size.
    pub bytes: u64,
    /// The last sandbox that was given it to write. No other's copy may replace its contents.
    pub writer: Option<SandboxId>,
}

/// What is a sandbox's own, and in no snapshot.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    /// Its name.
    pub name: Option<String>,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// When it expires, as [`wall_ms`].
    pub expires_ms: Option<u64>,
    /// What becomes of it then.
    #[serde(default)]
    pub on_expiry: OnExpiry,
    /// When it may be suspended unasked.
    pub auto_suspend: AutoSuspend,
    /// Its `/etc/machine-id`.
    #[serde(with = "serde_bytes")]
    pub machine_id: [u8; 16],
    /// Its socket for vsock connections.
    pub vsock_path: Option<PathBuf>,
    /// Its TAPs, by interface.
    pub taps: BTreeMap<String, String>,
    /// The rate limits that were set while it ran.
    pub limits: Vec<(Limited, RateLimit)>,
    /// For its calls.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Where they start.
    #[serde(default)]
    pub cwd: Option<String>,
    /// Where it may connect.
    #[serde(default)]
    pub network: Policy,
    /// The volumes whose writer or reader it is.
    #[serde(default)]
    pub volumes: Vec<VolumeMount>,
    /// The secrets that it may use.
    #[serde(default)]
    pub secrets: Vec<String>,
    /// The processes of its snapshots stay frozen.
    #[serde(default)]
    pub frozen: bool,
    /// The lease that it ends with.
    #[serde(default)]
    pub lease: Option<LeaseId>,
}

/// When a sandbox with no call under way is suspended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum AutoSuspend {
    /// When another needs its place; and after the idle time, unless calls left processes running.
    #[default]
    WhenQuiet,
    /// When another needs its place, and after the idle time.
    EvenWhenBusy,
    /// Only on request.
    Never,
}

/// An instant as milliseconds since 1970, which mean the same to the next process.
pub fn wall_ms(when: Option<Instant>) -> Option<u64> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.checked_add(when?.saturating_duration_since(Instant::now()))?.as_millis().try_into().ok()
}

/// How long it is until such a time.
pub fn time_left(wall_ms: Option<u64>) -> Option<Duration> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Some(Duration::from_millis(wall_ms?).saturating_sub(now))
}

/// Held by a node or sandbox that has a record. Dropping it marks the record for removal, which is
/// only ever carried out by a tenant that lives on.
pub struct Receipt {
    key: Key,
    pending_deletes: Arc<Mutex<Vec<Key>>>,
}

impl Store {
    /// The receipt for a record that may be on disk. There must be only one.
    pub fn receipt(&self, key: Key) -> Receipt {
        Receipt { key, pending_deletes: self.pending_deletes.clone() }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.pending_deletes.lock().push(self.key);
    }
}
