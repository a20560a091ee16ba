//! The dispatcher: runs a named tool on the tier, and within the grants, that a policy gives it.

mod policy;
mod process;
mod wasm;

use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coppice_wasm_wire::Capability;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use crate::audit::{self, AuditLog};
use crate::error::{ErrorKind, Result};
use crate::{Config, Outcome, Resource, Sandbox};
use policy::{Policy, Program, Tool};

/// Where init puts the runner, in any image.
const RUNNER: &str = "/run/coppice/coppice-wasm";
const DEFAULT_POLICY: &str = include_str!("default.toml");
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_POLICY: u64 = 1 << 20;
const MAX_INPUT: usize = 16 << 20;

/// Calls tools by name, in any sandbox. `docs/tools.md` describes the policy and the audit log.
pub struct Dispatcher {
    path: PathBuf,
    /// Whether the default policy stands in for a missing file.
    optional: bool,
    /// The text that was last read, and what it says.
    last: Mutex<Option<(Vec<u8>, Arc<Policy>)>>,
    /// In place of the tenant's.
    audit: Option<AuditLog>,
    time_scale: u32,
}

/// One call of a tool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ToolCall {
    /// Its name in the policy.
    pub name: String,
    /// Its input, of up to 16 MiB.
    pub input: Vec<u8>,
    /// Run it in a throwaway fork, even if the policy does not ask for one.
    pub fork: bool,
}

/// What a tool did. Its failure is an outcome too.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ToolOutcome {
    /// The tier that ran it.
    pub tier: Tier,
    /// Its own, unless it was halted.
    pub exit_code: i32,
    /// Its output.
    pub stdout: Vec<u8>,
    /// Its error output.
    pub stderr: Vec<u8>,
    /// What ended it early, and the same in words.
    pub halted: Option<(Halt, String)>,
    /// It failed, and its own state, or the whole sandbox if it is atomic, is as it was before.
    pub rolled_back: bool,
}

/// Where a tool runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[non_exhaustive]
pub enum Tier {
    /// In the guest's Wasmtime.
    Wasm,
    /// As a confined process of the guest.
    Process,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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

impl ToolCall {
    /// A call in the sandbox itself, unless the policy asks for a fork.
    pub fn new(name: impl Into<String>, input: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into(), input: input.into(), fork: false }
    }
}

impl Dispatcher {
    /// Files that are given must be usable now. By default the policy is `policy.toml` in
    /// `COPPICE_HOME` if that exists, and denials go to the [tenant's log](Config::audit_log).
    pub fn new(config: &Config, policy: Option<&Path>, audit_log: Option<&Path>) -> Result<Self> {
        let dispatcher = Self {
            path: policy.map_or_else(|| Config::home().join("policy.toml"), Into::into),
            optional: policy.is_none(),
            last: Mutex::default(),
            audit: audit_log.map(|path| AuditLog::checked(path, config.warn)).transpose()?,
            time_scale: config.time_scale,
        };
        policy.map(|_| dispatcher.policy()).transpose()?;
        Ok(dispatcher)
    }

    /// Runs a tool, and stops it if `give_up` ever says so.
    pub fn call(
        &self,
        sandbox: &Sandbox,
        ToolCall { name, input, fork }: ToolCall,
        give_up: &dyn Fn() -> bool,
    ) -> Result<ToolOutcome> {
        let policy = self.policy()?;
        let Some(tool) = policy.tools.get(&name) else {
            self.record(sandbox, &name, json!("tool"), &name);
            let known = policy.tools.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let why = format!("the policy has no tool {name:?}; it has: {known}");
            return Err(ErrorKind::NotFound.because(why));
        };
        if input.len() > MAX_INPUT {
            return Err(ErrorKind::BadRequest.because("a tool's input is at most 16 MiB"));
        }
        let timeout = tool.timeout.unwrap_or(DEFAULT_TIMEOUT * self.time_scale);
        let mut call = match &tool.program {
            Program::Wasm(wasm) => wasm.call(&name, tool, input, timeout, self.time_scale)?,
            Program::Process(process) => process.call(tool, input, timeout),
        };
        let outcome = if fork || tool.fork {
            sandbox.in_throwaway(&call, give_up)?
        } else {
            call.atomic = tool.atomic;
            sandbox.exec_unless(&call, give_up)?
        };
        match &tool.program {
            Program::Wasm(wasm) => {
                let denied = |what: Capability, target: &str| {
                    self.record(sandbox, &name, json!(what), target);
                };
                wasm.outcome(tool, outcome, denied).map_err(|error| error.context(&name))
            }
            Program::Process(process) => {
                let denied =
                    |kind: &str, target: &str| self.record(sandbox, &name, json!(kind), target);
                Ok(process.outcome(tool, outcome, denied))
            }
        }
    }

    fn record(&self, sandbox: &Sandbox, tool: &str, denied: Value, target: &str) {
        let name = sandbox.inner.tags.name.as_deref();
        let mut entry = audit::entry(sandbox.id(), name, &[("tool", tool), ("target", target)]);
        entry["denied"] = denied;
        self.audit.as_ref().unwrap_or(&sandbox.tenant.audit).record(entry);
    }

    /// The file is read for every call, so an edit holds from the next one.
    fn policy(&self) -> Result<Arc<Policy>> {
        let wrong = |why: &dyn std::fmt::Display| {
            ErrorKind::BadRequest.because(format_args!("the policy {:?}: {why}", self.path))
        };
        let text = match read(&self.path) {
            Err(error) if self.optional && error.kind() == io::ErrorKind::NotFound => {
                DEFAULT_POLICY.into()
            }
            read => read.map_err(|error| wrong(&error))?,
        };
        let mut last = self.last.lock();
        if let Some((_, policy)) = last.as_ref().filter(|(known, _)| *known == text) {
            return Ok(policy.clone());
        }
        let policy = Arc::new(Policy::parse(&text).map_err(|why| wrong(&why))?);
        *last = Some((text, policy.clone()));
        Ok(policy)
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if !file.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_POLICY) {
        return Err(io::Error::other("it must be a regular file of at most 1 MiB"));
    }
    let mut text = Vec::new();
    file.take(MAX_POLICY).read_to_end(&mut text).map(|_| text)
}

impl ToolOutcome {
    /// What init says of a call.
    fn of(tier: Tier, tool: &Tool, outcome: Outcome) -> Self {
        let Outcome { exit_code, stdout, stderr, rolled_back, .. } = outcome;
        let halted = match (outcome.guest_failure, outcome.timed_out, outcome.exceeded) {
            (Some(why), ..) => Some((Halt::GuestFailure, format!("the guest failed: {why}"))),
            (_, true, _) => Some(Halt::Timeout.of(tool)),
            (.., Some(Resource::Memory)) => Some(Halt::Memory.of(tool)),
            (.., Some(Resource::Output)) => Some(Halt::Output.of(tool)),
            (.., Some(Resource::Processes)) => Some(Halt::Processes.of(tool)),
            (.., Some(_)) => Some(Halt::Disk.of(tool)),
            (.., None) => None,
        };
        Self { tier, exit_code, stdout, stderr, halted, rolled_back }
    }
}

impl Halt {
    /// A limit, in words.
    fn of(self, tool: &Tool) -> (Self, String) {
        let words = match self {
            Self::Timeout => "the tool ran out of time".into(),
            Self::Fuel => "the tool ran out of fuel".into(),
            Self::Memory => {
                format!("the tool ran out of memory (memory_mib is {})", tool.memory_mib)
            }
            Self::Output => format!("the tool wrote over {} bytes", tool.output_bytes),
            Self::Processes => "the tool started too many processes".into(),
            _ => "the sandbox's disk is full".into(),
        };
        (self, words)
    }
}
