//! Running a program in a sandbox.

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_protocol::Resource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::sandboxes::Env;
use crate::snapshots::NAME_PATTERN;

/// How bytes are put in JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    /// As text. Invalid output becomes U+FFFD.
    #[default]
    Utf8,
    /// In standard base64.
    Base64,
}

impl Encoding {
    /// The text for these bytes.
    pub fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Utf8 => String::from_utf8_lossy(bytes).into(),
            Self::Base64 => BASE64_STANDARD.encode(bytes),
        }
    }

    /// The bytes of this text.
    pub fn decode(self, text: &str) -> Result<Vec<u8>, base64::DecodeError> {
        match self {
            Self::Utf8 => Ok(text.into()),
            Self::Base64 => BASE64_STANDARD.decode(text),
        }
    }
}

/// A program to run. Give one of argv and command.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecRequest {
    /// A program, found through PATH, and its arguments.
    #[schemars(length(min = 1))]
    pub argv: Option<Vec<String>>,
    /// For bash -c.
    pub command: Option<String>,
    /// By default the input is empty.
    pub stdin: Option<String>,
    /// Its input stays open. Only when streaming, or in the background.
    pub interactive: Option<bool>,
    /// Gives it a terminal, whose output is stdout.
    pub tty: Option<Tty>,
    /// Set over the image's environment, and the sandbox's.
    pub env: Option<Env>,
    /// By default the sandbox's, the image's, or the user's home.
    pub cwd: Option<String>,
    /// A name or uid, with or without :group. By default the image's, or root.
    pub user: Option<String>,
    /// Its wait to start counts too. By default there is no limit.
    pub timeout_ms: Option<u64>,
    /// What it may use.
    pub limits: Option<CallLimits>,
    /// Roll the sandbox back unless the call succeeds.
    pub atomic: Option<bool>,
    /// The exit codes besides 0 that are a success, such as 1 for grep. Not in the background.
    #[schemars(length(max = 255))]
    pub ok_exit_codes: Option<Vec<u8>>,
    /// Only in the background: usable wherever the process's id is. A running process keeps its name.
    #[schemars(pattern(NAME_PATTERN))]
    pub name: Option<String>,
    /// By default true. With false, `pages` is 0, and the reply need not wait for the rollback.
    pub count_pages: Option<bool>,
    /// Of stdin, stdout and stderr. By default utf8.
    pub encoding: Option<Encoding>,
}

/// A terminal's size.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tty {
    /// By default 24.
    pub rows: Option<u16>,
    /// By default 80.
    pub cols: Option<u16>,
}

/// Limits on all of a call's processes together. Passing any but cpus ends the call.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CallLimits {
    /// By default, what the other calls leave.
    #[schemars(range(min = 1, max = 1_048_576))]
    pub memory_mib: Option<u64>,
    /// CPU time for each second, such as 0.5.
    #[schemars(range(min = 0.01, max = 32))]
    pub cpus: Option<f64>,
    /// Processes and threads. By default, one for each MiB of the guest's free memory.
    #[schemars(range(min = 1))]
    pub processes: Option<u32>,
    /// Of both streams together. By default 256 MiB, unless it streams or is in the background.
    pub output_bytes: Option<u64>,
}

/// How a call ended, well or not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Outcome {
    /// It succeeded: its exit code is 0 or one of ok_exit_codes, and it ran into no limit.
    #[serde(default)]
    pub ok: bool,
    /// As a shell has it; 124 after a timeout, and 255 if the guest failed.
    pub exit_code: i32,
    /// Its output.
    pub stdout: String,
    /// Its error output.
    pub stderr: String,
    /// Some output was dropped.
    pub truncated: bool,
    /// Its time limit ended it.
    pub timed_out: bool,
    /// It ended on a signal that a client had sent.
    #[serde(default)]
    pub stopped: bool,
    /// One of its processes was killed for lack of memory.
    pub out_of_memory: bool,
    /// What it ran out of.
    #[schemars(with = "Option<String>")]
    #[schemars(extend("enum" = ["memory", "processes", "disk", "output", null]))]
    pub exceeded: Option<Resource>,
    /// Why the guest stopped, or that it stopped answering.
    pub guest_failure: Option<String>,
    /// It was atomic and did not succeed, so it has left no trace.
    pub rolled_back: bool,
    /// The pages that an atomic call's checkpoint and rollback moved.
    pub pages: usize,
    /// Only of an attachment: where the next one is to go on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdout_offset: Option<u64>,
    /// The same, for stderr.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr_offset: Option<u64>,
}
