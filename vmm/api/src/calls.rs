//! Running things in a sandbox: calls, background processes and cells.

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_protocol::Resource;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::sandboxes::Env;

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
    /// By default the image's, or the user's home.
    pub cwd: Option<String>,
    /// A name or uid, with or without :group. By default the image's, or root.
    pub user: Option<String>,
    /// Its wait to start counts too. By default there is no limit.
    pub timeout_ms: Option<u64>,
    /// What it may use.
    pub limits: Option<CallLimits>,
    /// Roll the sandbox back unless the call succeeds.
    pub atomic: Option<bool>,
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
        let coppice_protocol::Process { id, command, running, exit_code, attached, .. } = process;
        Self { id, command, running, exit_code, attached }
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

/// Which of a sandbox's interpreters. Each is the image's own program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Language {
    /// `python3`
    #[default]
    Python,
    /// `node`
    Node,
}

impl TryFrom<String> for Language {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "python" => Ok(Self::Python),
            "node" | "javascript" => Ok(Self::Node),
            _ => {
                Err(format!("unknown language {name:?}, expected `python`, `node` or `javascript`"))
            }
        }
    }
}

impl std::fmt::Display for Language {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A cell to run.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CodeRequest {
    /// By default python. The last two are the same.
    #[schemars(with = "Option<String>", extend("enum" = ["python", "node", "javascript", null]))]
    pub language: Option<Language>,
    /// Its source.
    pub code: String,
    /// When to interrupt it.
    pub timeout_ms: Option<u64>,
    /// Roll the sandbox back on an error or a timeout.
    pub atomic: Option<bool>,
}

/// How a cell ended. Its exit_code is 1 if it raised an error, and the interpreter's own if that died.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CodeOutcome {
    /// As for any call.
    #[serde(flatten)]
    pub outcome: Outcome,
    /// What only a cell has.
    #[serde(flatten)]
    pub result: CellResult,
}

/// What a cell came to, besides its outcome as a call.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CellResult {
    /// Its last expression, as the language shows it.
    pub value: Option<String>,
    /// What it raised, or `InterpreterDied`.
    pub error: Option<CellError>,
    /// Its matplotlib figures, as PNG in base64.
    #[serde(deserialize_with = "figures")]
    pub figures: Vec<String>,
}

/// Refuses the first that is too short for a PNG: millions of those would fit in one report.
fn figures<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(try_from = "String")]
    struct Png(String);

    impl TryFrom<String> for Png {
        type Error = &'static str;

        fn try_from(text: String) -> Result<Self, Self::Error> {
            (text.len() >= 64).then_some(Self(text)).ok_or("a figure is no PNG")
        }
    }
    Ok(Vec::<Png>::deserialize(from)?.into_iter().map(|png| png.0).collect())
}

/// Why a cell failed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CellError {
    /// The exception's type.
    pub name: String,
    /// Its message.
    pub message: String,
    /// As the language prints it.
    pub traceback: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_of_empty_figures_is_refused() {
        let read = |text: &str| figures(&mut serde_json::Deserializer::from_str(text));
        assert!(read(r#"["", ""]"#).unwrap_err().to_string().contains("no PNG"));
        assert_eq!(read(&format!("[\"{:A<88}\"]", "iVBOR")).unwrap().len(), 1);
    }
}
