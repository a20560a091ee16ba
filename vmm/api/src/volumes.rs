//! Volumes, and folders of the host, in a sandbox.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::id::SandboxId;
use crate::snapshots::NAME_PATTERN;

/// A new, empty volume.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeRequest {
    /// Its name.
    #[schemars(pattern(NAME_PATTERN))]
    pub name: String,
    /// Rounded up to a multiple of 128. By default 8192.
    #[schemars(range(min = 1, max = 1_048_576))]
    pub size_mib: Option<u64>,
}

/// A named disk that outlives sandboxes.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Volume")]
pub struct VolumeInfo {
    /// Its name.
    pub name: String,
    /// The size that a guest sees.
    pub size_mib: u64,
    /// What it takes of the store's disk.
    pub bytes: u64,
    /// The sandbox whose copy becomes its contents, when that is deleted. There is none from then on.
    pub writer: Option<SandboxId>,
    /// The sandboxes that were created with it read-only.
    pub readers: Vec<SandboxId>,
}

/// Every volume.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Volumes {
    /// By name.
    pub volumes: Vec<VolumeInfo>,
}

/// A volume in a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    /// The volume.
    pub name: String,
    /// Where the guest has it: an absolute path, which is created.
    pub path: String,
    /// A volume has one writer, or any number of readers.
    #[serde(default)]
    pub read_only: bool,
}

/// A folder of the monitor's host in a sandbox, read-only and as it is at the start.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FolderMount {
    /// Its absolute path on the host.
    pub folder: PathBuf,
    /// Where the guest has it: an absolute path, which is created.
    pub path: String,
}
