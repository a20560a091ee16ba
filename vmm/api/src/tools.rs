//! Calling tools, and the record of what sandboxes were denied.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::id::SandboxId;

/// Where a tool runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[schemars(!try_from)]
pub enum Tier {
    /// In the guest's Wasmtime.
    Wasm,
    /// As a confined process of the guest.
    Process,
}

impl std::fmt::Display for Tier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl TryFrom<String> for Tier {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "wasm" => Ok(Self::Wasm),
            "process" => Ok(Self::Process),
            _ => Err(format!("unknown tier {name:?}, expected `wasm` or `process`")),
        }
    }
}

/// What ended a tool's call early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Halt {
    /// It reached for something that is not granted.
    Denied,
    /// Its Wasm trapped.
    Trap,
    /// Its limit on time.
    Timeout,
    /// Its limit on fuel.
    Fuel,
    /// Its limit on memory, or all that there is.
    Memory,
    /// Its limit on output.
    Output,
    /// Its limit on processes.
    Processes,
    /// The disk is full.
    Disk,
    /// The guest stopped, or stopped answering.
    GuestFailure,
}

/// How a tool ended, well or not.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ToolOutcome {
    /// The tier that ran it.
    pub tier: Tier,
    /// Its own, unless it was halted.
    pub exit_code: i32,
    /// Its output.
    pub stdout: String,
    /// Its error output.
    pub stderr: String,
    /// What ended it early.
    pub halted: Option<Halt>,
    /// The same in words.
    pub message: Option<String>,
    /// Its limit on time ended it.
    pub timed_out: bool,
    /// Its own state is as before, or the whole sandbox if it is atomic.
    pub rolled_back: bool,
}

/// A line of the audit log.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    /// Since 1970.
    pub time_ms: u64,
    /// The sandbox's id.
    pub sandbox: SandboxId,
    /// Its name.
    pub sandbox_name: Option<String>,
    /// The kind of thing that it was denied.
    #[schemars(extend("enum" = ["read", "write", "http", "socket", "tool", "dns", "network"]))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub denied: Option<String>,
    /// The secret that it used, if this is no denial.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// The path, address or name that it wanted.
    pub target: String,
    /// The tool that tried.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    /// Of a network's denial.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Denials before it that were too many to log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<u64>,
}

/// The end of the audit log.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Audit {
    /// Oldest first.
    pub entries: Vec<AuditEntry>,
}
