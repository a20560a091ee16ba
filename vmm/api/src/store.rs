//! The store as a whole.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a monitor takes of its disks and of memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct StoreUsage {
    /// How many layers the store has.
    pub layers: usize,
    /// Their size.
    pub layer_bytes: u64,
    /// The budget for that.
    pub max_layer_bytes: u64,
    /// How many disk images the store holds.
    pub bases: usize,
    /// The size of those that it had to copy. A hard link takes no room.
    pub base_bytes: u64,
    /// The size of the disks of volumes and mounts, which counts against the layers' budget.
    #[serde(default)]
    pub data_bytes: u64,
    /// The size of the folder of golden snapshots, which other monitors may share.
    pub golden_bytes: u64,
    /// What counts against the memory budget.
    pub memory_bytes: u64,
    /// That budget.
    pub max_memory_bytes: u64,
    /// How many sandboxes have a VM.
    #[serde(default)]
    pub running: usize,
}

/// What a check of the whole store found.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct StoreCheck {
    /// How many layers were read.
    pub layers: usize,
    /// How many records of snapshots and sandboxes were.
    pub records: usize,
    /// Empty if the store is whole.
    pub damage: Vec<StoreDamage>,
}

/// A file of the store that cannot be used.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoreDamage {
    /// Which it is, and what is wrong with it.
    pub cause: String,
    /// The snapshots and sandboxes that need it.
    pub affects: Vec<String>,
}

/// Where a backup goes.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BackupRequest {
    /// A folder that does not exist yet, in one that does.
    pub path: PathBuf,
}
