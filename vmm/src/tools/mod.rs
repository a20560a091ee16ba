//! The dispatcher: runs a named tool on the tier, and within the grants, that a policy gives it.

mod policy;
mod process;
mod wasm;

use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coppice_api::{ErrorKind, Halt, Result, Tier};
use coppice_protocol::Resource;
use coppice_wasm_wire::Capability;
use parking_lot::Mutex;

use crate::audit::{self, AuditLog};
use crate::config::Config;
use crate::handle::Sandbox;
use crate::sandbox::Outcome;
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
            audit: audit_log.map(AuditLog::checked).transpose()?,
            time_scale: config.time_scale,
        };
        policy.map(|_| dispatcher.policy()).transpose()?;
        Ok(dispatcher)
    }

    /// Runs a tool.
    pub fn call(
        &self,
        sandbox: &Sandbox,
        ToolCall { name, input, fork }: ToolCall,
    ) -> Result<ToolOutcome> {
        let policy = self.policy()?;
        let Some(tool) = policy.tools.get(&name) else {
            self.record(sandbox, &name, "tool", &name);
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
            sandbox.exec_in_throwaway(&call)?
        } else {
            call.atomic = tool.atomic;
            call.count_pages = false;
            sandbox.exec(&call)?
        };
        match &tool.program {
            Program::Wasm(wasm) => {
                let denied = |what: Capability, target: &str| {
                    self.record(
                        sandbox,
                        &name,
                        serde_json::json!(what).as_str().unwrap_or_default(),
                        target,
                    );
                };
                wasm.outcome(tool, outcome, denied).map_err(|error| error.context(&name))
            }
            Program::Process(process) => {
                let denied = |kind: &str, target: &str| self.record(sandbox, &name, kind, target);
                Ok(process.outcome(tool, outcome, denied))
            }
        }
    }

    fn record(&self, sandbox: &Sandbox, tool: &str, denied: &str, target: &str) {
        let name = sandbox.inner.name.as_deref();
        let mut entry = audit::entry(sandbox.id(), name, target);
        entry.denied = Some(denied.into());
        entry.tool = Some(audit::clip(tool));
        self.audit.as_ref().unwrap_or(&sandbox.inner.services().network.audit).record(entry);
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
            (_, true, _) => Some(limit(Halt::Timeout, tool)),
            (.., Some(Resource::Memory)) => Some(limit(Halt::Memory, tool)),
            (.., Some(Resource::Output)) => Some(limit(Halt::Output, tool)),
            (.., Some(Resource::Processes)) => Some(limit(Halt::Processes, tool)),
            (.., Some(_)) => Some(limit(Halt::Disk, tool)),
            (.., None) => None,
        };
        Self { tier, exit_code, stdout, stderr, halted, rolled_back }
    }
}

/// A limit that ended a tool, and the same in words.
fn limit(halt: Halt, tool: &Tool) -> (Halt, String) {
    let words = match halt {
        Halt::Timeout => "the tool ran out of time".into(),
        Halt::Fuel => "the tool ran out of fuel".into(),
        Halt::Memory => format!("the tool ran out of memory (memory_mib is {})", tool.memory_mib),
        Halt::Output => format!("the tool wrote over {} bytes", tool.output_bytes),
        Halt::Processes => "the tool started too many processes".into(),
        _ => "the sandbox's disk is full".into(),
    };
    (halt, words)
}
