//! Making, describing and moving sandboxes.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::id::{LeaseId, SandboxId, SnapshotId};
use crate::snapshots::{Labels, Moved, NAME_PATTERN};
use crate::volumes::{FolderMount, VolumeMount};

/// The TAP for each network interface, by its id. One that has none has its link down.
pub type Taps = BTreeMap<String, String>;

/// Environment variables. One that is `None` is left out.
pub type Env = BTreeMap<String, Option<String>>;

/// Where a sandbox may connect. See network.md.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a network is \"none\", \"open\" or a list of strings")]
pub enum Network {
    /// Nowhere, or all of the internet.
    Word(#[schemars(extend("enum" = ["none", "open"]))] String),
    /// Only where these rules allow.
    List(#[schemars(length(max = 1024))] Vec<String>),
}

/// A new sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateRequest {
    /// A name, or the reference that it was pulled by, such as python:3.13-slim. By default `default`.
    pub image: Option<String>,
    /// An id or a name. It excludes image, vcpus, memory_mib and disk_mib.
    pub snapshot: Option<String>,
    /// By default the image's.
    #[schemars(range(min = 1, max = 32))]
    pub vcpus: Option<u32>,
    /// By default the image's.
    #[schemars(range(min = 2, max = 1_048_576))]
    pub memory_mib: Option<u64>,
    /// At least the size of the image's root disk.
    #[schemars(range(max = 16_777_215))]
    pub disk_mib: Option<u64>,
    /// For every call and cell. Forks inherit it.
    pub env: Option<Env>,
    /// Where its calls and cells start: an absolute path, which is created. Forks inherit it.
    pub cwd: Option<String>,
    /// Delete it when this lease ends.
    pub lease: Option<LeaseId>,
    /// By default `none`.
    pub network: Option<Network>,
    /// With `mounts`, up to 8. A fork has private copies.
    pub volumes: Option<Vec<VolumeMount>>,
    /// Folders of the monitor's host.
    pub mounts: Option<Vec<FolderMount>>,
    /// The names of the secrets that it and its forks may use.
    pub secrets: Option<Vec<String>>,
    /// A Unix socket for vsock connections, as Firecracker has them.
    pub vsock_path: Option<PathBuf>,
    /// The TAP for each network interface, by its id. One that has none has its link down.
    pub taps: Option<Taps>,
    /// Usable wherever its id is.
    #[schemars(pattern(NAME_PATTERN))]
    pub name: Option<String>,
    /// Up to 64, of 4 KiB in all.
    pub labels: Option<Labels>,
    /// It expires after this long.
    pub ttl_ms: Option<u64>,
    /// By default `delete`.
    pub on_expiry: Option<OnExpiry>,
    /// It gets no VM until its first call.
    pub suspended: Option<bool>,
    /// Suspend it when idle, even if calls left processes running.
    pub suspend_when_busy: Option<bool>,
    /// The processes of its snapshot stay frozen, and only new calls run.
    pub frozen: Option<bool>,
    /// Never write it or its forks to the store, so that they end with the monitor.
    pub ephemeral: Option<bool>,
}

/// What becomes of a sandbox when its time to live has passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnExpiry {
    /// It is deleted, with its calls.
    #[default]
    Delete,
    /// It is suspended once its calls have ended, and then has no time to live.
    Suspend,
}

/// Changes to a sandbox's labels and lifetime. What is left out stays as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpdateRequest {
    /// Set over its labels. One that is null is removed.
    pub labels: Option<BTreeMap<String, Option<String>>>,
    /// It expires this long from now.
    pub ttl_ms: Option<u64>,
    /// It never expires. This excludes ttl_ms.
    pub keep: Option<bool>,
    /// What becomes of it when it expires.
    pub on_expiry: Option<OnExpiry>,
}

/// What a sandbox is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It has a VM, which runs.
    Running,
    /// It has a VM, which its user has paused.
    Paused,
    /// It is only a snapshot, until its next call.
    Suspended,
    /// Its guest has ended. It can still be rolled back.
    Stopped,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A description of a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Sandbox")]
pub struct SandboxInfo {
    /// Its id.
    pub id: SandboxId,
    /// Its name.
    pub name: Option<String>,
    /// What it is doing.
    pub state: Status,
    /// Why it is stopped.
    pub stop_reason: Option<String>,
    /// The process id of its worker, while it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// In a fleet, the node that it is on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// In a fleet, when it was made, in microseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created_us: Option<u64>,
    /// The snapshot that it stands on, unless there is none yet or that was deleted.
    pub snapshot: Option<SnapshotId>,
    /// The image that it descends from.
    pub image: Option<String>,
    /// How many vCPUs it has.
    pub vcpus: u32,
    /// How much memory it has.
    pub memory_mib: u64,
    /// How large its root disk is, if its image or its creator said.
    pub disk_mib: Option<u64>,
    /// Where its calls start, if its creator said.
    pub cwd: Option<String>,
    /// Where it may connect.
    pub network: Network,
    /// The volumes whose reader it is, and those that it writes unless it has gone to a snapshot that lacks them.
    #[serde(default)]
    pub volumes: Vec<VolumeMount>,
    /// The secrets that it may use.
    #[serde(default)]
    pub secrets: Vec<String>,
    /// Whether it ends with a lease.
    pub leased: bool,
    /// Its labels.
    pub labels: Labels,
    /// How long it has left.
    pub expires_in_ms: Option<u64>,
}

/// Every sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Sandboxes {
    /// Oldest first.
    pub sandboxes: Vec<SandboxInfo>,
}

/// A new snapshot of a sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckpointRequest {
    /// A snapshot with a name stays until it is deleted and, with a store, is durable at once.
    #[schemars(pattern(NAME_PATTERN))]
    pub name: Option<String>,
    /// Up to 64, of 4 KiB in all.
    pub labels: Option<Labels>,
    /// Delete it after this long.
    pub ttl_ms: Option<u64>,
    /// It stays at least as long as this lease.
    pub lease: Option<LeaseId>,
    /// The target of the sandbox's default rollback stays what it was.
    pub aside: Option<bool>,
}

/// A new snapshot, and how much it differs from the one that the sandbox stood on.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Checkpoint {
    /// Its id.
    pub id: SnapshotId,
    /// Its parent in the tree.
    pub parent: Option<SnapshotId>,
    /// How much it differs.
    #[serde(flatten)]
    pub moved: Moved,
}

/// Where to roll back to.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackRequest {
    /// An id or a name. By default the last checkpoint that it took or went to.
    pub snapshot: Option<String>,
    /// The target of the sandbox's default rollback stays what it was.
    pub aside: Option<bool>,
}

/// Where a rollback went, and how much had to change.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Rollback {
    /// The snapshot that the sandbox stands on, unless that has been deleted from the tree.
    pub snapshot: Option<SnapshotId>,
    /// Its name.
    pub name: Option<String>,
    /// How much had to change.
    #[serde(flatten)]
    pub moved: Moved,
}

/// Whose state to take on.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AdoptRequest {
    /// The id or name of another sandbox, which stays as it is.
    pub fork: String,
}

/// The children to make.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkRequest {
    /// By default the number of vsock_paths or taps, or 1.
    #[schemars(range(min = 1))]
    pub count: Option<usize>,
    /// Delete them when this lease ends.
    pub lease: Option<LeaseId>,
    /// One for each child.
    pub vsock_paths: Option<Vec<Option<PathBuf>>>,
    /// One for each child.
    pub taps: Option<Vec<Option<Taps>>>,
    /// Only with a count of 1.
    #[schemars(pattern(NAME_PATTERN))]
    pub name: Option<String>,
    /// Up to 64, of 4 KiB in all.
    pub labels: Option<Labels>,
    /// They expire after this long.
    pub ttl_ms: Option<u64>,
    /// By default `delete`.
    pub on_expiry: Option<OnExpiry>,
    /// They get no VM until their first call.
    pub suspended: Option<bool>,
    /// Suspend them when idle, even if calls left processes running.
    pub suspend_when_busy: Option<bool>,
    /// Never write them to the store. The forks of an ephemeral sandbox are so anyway.
    pub ephemeral: Option<bool>,
}

/// The children of a fork.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Fork {
    /// The snapshot that they stand on.
    pub snapshot: SnapshotId,
    /// Their ids.
    pub sandboxes: Vec<SandboxId>,
}

/// A change to where a sandbox may connect.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkRequest {
    /// The new rules.
    pub network: Network,
    /// Keep what it may reach already.
    pub add: Option<bool>,
}

/// Where to write a drive.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportRequest {
    /// A new file of the monitor's host.
    pub path: PathBuf,
}

/// Which lease a connection is to hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LeaseRequest {
    /// One that was held before the monitor was restarted. By default a new one.
    pub id: Option<LeaseId>,
    /// How long it waits to be taken up again, once the connection has closed. By default not at all.
    pub linger_ms: Option<u64>,
}

/// A connection's lease.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Lease")]
pub struct LeaseInfo {
    /// Its id.
    pub id: LeaseId,
}

/// What a comparison of a sandbox with its last snapshot found.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Verification {
    /// Every difference is tracked as dirty, so a checkpoint or rollback would miss nothing.
    pub clean: bool,
    /// The pages of memory compared.
    pub pages: u64,
    /// The blocks of disk covered.
    pub blocks: u64,
    /// The pages tracked as dirty.
    pub dirty_pages: usize,
    /// The first 1,000 pages that differ without being tracked.
    pub untracked_pages: Vec<u32>,
    /// The first 1,000 such blocks.
    pub untracked_blocks: Vec<UntrackedBlock>,
}

/// A block of a drive.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Block")]
pub struct UntrackedBlock {
    /// The drive's id.
    pub drive: String,
    /// The number of the 4 KiB block.
    pub block: u32,
}

/// A description of an image.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Image")]
pub struct ImageInfo {
    /// Its name.
    pub name: String,
    /// How many vCPUs it has by default.
    pub vcpus: Option<u32>,
    /// How much memory it has by default.
    pub memory_mib: Option<u64>,
    /// How large its root disk is by default.
    pub disk_mib: Option<u64>,
    /// Where it came from.
    pub source: Option<String>,
    /// Its ENTRYPOINT and then its CMD, which `coppice run` runs by default.
    #[serde(default)]
    pub command: Vec<String>,
    /// Why it cannot be used.
    pub error: Option<String>,
}

/// Every image.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Images {
    /// By name.
    pub images: Vec<ImageInfo>,
}
