//! What a fleet's node and its monitor say to each other, to move sandboxes and snapshots.
//!
//! A *bundle* is a folder with the layers of one sandbox or snapshot, each named by its id, and the
//! file [`RECORDS`]. A layer may be a *stub*, whose pages are fetched from its *origin* as they are read.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::id::{BadId, LeaseId, SandboxId, SnapshotId};
use crate::layer_id::LayerId;
use crate::snapshots::BaseImage;

/// In a bundle: the sandbox's and the snapshots' records.
pub const RECORDS: &str = "records";

/// The id of a sandbox or of a snapshot.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(untagged)]
pub enum Subject {
    /// A snapshot's.
    Snapshot(SnapshotId),
    /// A sandbox's.
    Sandbox(SandboxId),
}

impl Subject {
    /// The id's 64 bits.
    pub fn bits(self) -> u64 {
        match self {
            Self::Sandbox(id) => id.bits(),
            Self::Snapshot(id) => id.bits(),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sandbox(id) => id.fmt(f),
            Self::Snapshot(id) => id.fmt(f),
        }
    }
}

impl FromStr for Subject {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        text.parse().map(Self::Sandbox).or_else(|_| text.parse().map(Self::Snapshot))
    }
}

/// What to put in a bundle.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BundleRequest {
    /// It comes with the snapshots that it holds, has named or descends from.
    pub subject: Subject,
    /// An empty folder on the store's file system.
    pub folder: PathBuf,
    /// Suspend a sandbox that runs. Otherwise that is refused.
    pub suspend: Option<bool>,
}

/// What has been put in a bundle.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Bundle {
    /// Its layers.
    pub layers: Vec<LayerId>,
    /// The disk images under their drives, which it does not contain.
    pub bases: Vec<BaseImage>,
    /// Those of its snapshots that stay until they are deleted.
    pub lasting: Vec<SnapshotId>,
}

/// A bundle to add to the store.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UnbundleRequest {
    /// On the store's file system.
    pub folder: PathBuf,
    /// The absolute path of each disk image that the monitor lacks, by digest.
    pub bases: Option<BTreeMap<String, PathBuf>>,
    /// Snapshots to leave out, since they have been deleted.
    pub except: Option<Vec<SnapshotId>>,
    /// Its sandbox may have gone on since, and so is to report state_lost.
    pub stale: Option<bool>,
}

/// All that a monitor has, in brief.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Inventory {
    /// Sandboxes that have a VM, or are ephemeral.
    pub active: Vec<SandboxId>,
    /// The other sandboxes.
    pub resting: Vec<SandboxId>,
    /// Snapshots that stay until they are deleted.
    pub lasting: Vec<SnapshotId>,
    /// Those that stay for a lease.
    pub leased: Vec<SnapshotId>,
    /// The leases that anything is under.
    pub leases: Vec<LeaseId>,
    /// The origins of the store's stubs.
    pub origins: Vec<String>,
}

/// What a monitor asks of a supplier, as JSON in a stdout frame. Offsets are in the file that `origin`
/// names, and a range is its first and the one after its last.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Want {
    /// The answer is one stdin frame, within a second or so. An empty one says to ask again.
    Read {
        /// Of the stub.
        origin: String,
        /// At most 64 KiB.
        range: [u64; 2],
        /// What was given before was wrong, so no cached copy will do.
        afresh: bool,
    },
    /// These are about to be read, in this order. There is no answer.
    Soon {
        /// Of the stub.
        origin: String,
        /// The ranges.
        ranges: Vec<[u64; 2]>,
    },
}
