//! Describing snapshots, and moving them between stores.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::id::{SandboxId, SnapshotId};
use crate::layer_id::LayerId;

pub(crate) const NAME_PATTERN: &str = "^(?!s[bn]-)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$";

/// A user's notes on a sandbox or a snapshot. Coppice only keeps them.
pub type Labels = BTreeMap<String, String>;

/// How much an operation moved, or how much two snapshots differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Moved {
    /// 4 KiB pages of memory.
    pub pages: usize,
    /// 4 KiB blocks of disk.
    pub blocks: usize,
}

/// A description of a snapshot. Its pages and blocks are those not shared with its parent, and none
/// for a root.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Snapshot")]
pub struct SnapshotInfo {
    /// Its id.
    pub id: SnapshotId,
    /// Its nearest ancestor that has not been deleted.
    pub parent: Option<SnapshotId>,
    /// Its name.
    pub name: Option<String>,
    /// The sandbox that took it, among whose names its own is.
    pub sandbox: Option<SandboxId>,
    /// In a fleet, when it was taken, in microseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created_us: Option<u64>,
    /// How much it differs from its parent.
    #[serde(flatten)]
    pub own: Moved,
    /// Whether it would survive power loss.
    pub durable: bool,
    /// The size of its own pages and blocks.
    pub own_bytes: u64,
    /// The size of the rest of its memory.
    pub shared_bytes: u64,
    /// The image that it descends from.
    pub image: Option<String>,
    /// Its labels.
    pub labels: Labels,
    /// How long it has left.
    pub expires_in_ms: Option<u64>,
}

/// Every snapshot.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Snapshots {
    /// Oldest first.
    pub snapshots: Vec<SnapshotInfo>,
}

/// What a durable snapshot is made of.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Manifest {
    /// Its id.
    pub id: SnapshotId,
    /// Its name.
    pub name: Option<String>,
    /// Its labels.
    pub labels: Labels,
    /// Its layers, the root first.
    pub layers: Vec<LayerInfo>,
    /// The disk images under its drives, which no layer contains.
    pub bases: Vec<BaseImage>,
}

/// A layer in a store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Layer")]
pub struct LayerInfo {
    /// Its id.
    pub id: LayerId,
    /// The size of its file, which changes if a deleted layer is merged into it.
    pub bytes: u64,
}

/// A disk image that a snapshot needs.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BaseImage {
    /// Its digest.
    pub digest: String,
    /// Where it is on this host, if any file there has that digest.
    pub path: Option<PathBuf>,
    /// Its size.
    pub bytes: u64,
}

/// A snapshot to add to the store.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImportRequest {
    /// The root first. Those above the last that the store has must be staged.
    pub layers: Vec<LayerId>,
    /// The id that it had, to keep it.
    pub id: Option<SnapshotId>,
    /// Usable wherever its id is.
    #[schemars(pattern(NAME_PATTERN))]
    pub name: Option<String>,
    /// Up to 64, of 4 KiB in all.
    pub labels: Option<Labels>,
    /// Delete it after this long.
    pub ttl_ms: Option<u64>,
    /// The absolute path of each disk image that came with it, by digest.
    pub bases: Option<BTreeMap<String, PathBuf>>,
}

/// A file under a drive.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BaseUse {
    /// Where it is, or was.
    pub path: PathBuf,
    /// Whether a sandbox needs it, or a snapshot that is not golden.
    pub used: bool,
    /// The golden snapshots over it, which can be made again.
    pub golden: Vec<SnapshotId>,
}

/// The files under every drive.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Bases {
    /// By path.
    pub bases: Vec<BaseUse>,
}
