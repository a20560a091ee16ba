//! Background processes, their logs, and the ports that they listen on.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::calls::Encoding;

/// A background process that has started.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Started {
    /// Its id.
    pub id: u64,
}

/// A call that is running, has left processes behind, or has ended in the background.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Process {
    /// The same after a rollback and in a fork. It is not a pid.
    pub id: u64,
    /// What it was started under.
    pub name: Option<String>,
    /// Its first 256 characters.
    pub command: String,
    /// Any of its processes is alive.
    pub running: bool,
    /// Of its first process.
    pub exit_code: Option<i32>,
    /// A client is getting its output.
    pub attached: bool,
}

impl From<coppice_protocol::Process> for Process {
    fn from(process: coppice_protocol::Process) -> Self {
        let coppice_protocol::Process { id, name, command, running, exit_code, attached, .. } =
            process;
        Self { id, name, command, running, exit_code, attached }
    }
}

/// A sandbox's processes.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Processes {
    /// Oldest first.
    pub processes: Vec<Process>,
}

/// How to read a process's log.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AttachRequest {
    /// How many bytes of stdout to pass over. By default none.
    pub stdout_offset: Option<u64>,
    /// The same, for stderr.
    pub stderr_offset: Option<u64>,
    /// More input, which does not end it.
    pub stdin: Option<String>,
    /// When to let go, with timed_out.
    pub timeout_ms: Option<u64>,
    /// Of stdin, stdout and stderr. By default utf8.
    pub encoding: Option<Encoding>,
}

/// The signal to send.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalRequest {
    /// By default 15.
    #[schemars(range(min = 1, max = 31))]
    pub signal: Option<u8>,
}

/// What a process has written so far.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Logs {
    /// The process, unless a rollback has taken the sandbox to a state without it.
    pub process: Option<Process>,
    /// The last 4 MiB of its output.
    pub stdout: String,
    /// The last 4 MiB of its error output.
    pub stderr: String,
    /// There was more before that.
    pub truncated: bool,
    /// Where an attachment is to go on.
    pub stdout_offset: u64,
    /// The same, for stderr.
    pub stderr_offset: u64,
    /// The end of the output that rollbacks have undone. It is no part of the sandbox's state.
    pub undone_stdout: String,
    /// The same, for stderr.
    pub undone_stderr: String,
}

/// How long to wait for a port.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WaitRequest {
    /// By default 30 s, times the monitor's time scale.
    pub timeout_ms: Option<u64>,
    /// The id or name of the process that is to listen. If it ends, so does the wait.
    pub process: Option<String>,
}
