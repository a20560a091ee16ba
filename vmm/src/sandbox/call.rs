//! What a call is, and what comes of it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::{CallLimits, Error, ErrorKind, Result};
use coppice_protocol::{Exec, Exit, INIT, Program, Resource, Setting, Size, Task};
use coppice_vm::{CallEnd, CallRequest, CallStream, Finished};

use super::call_gate::{Access, Claim, Pace};
use crate::tags::check_name;

/// How much of each output stream is kept.
const OUTPUT_LIMIT: usize = 8 << 20;
/// The exit code of a call whose guest failed.
const GUEST_FAILED: i32 = 255;

/// How much of its command is shown to a call that waits for it.
const LONGEST_COMMAND: usize = 100;

/// A program to run in a sandbox.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    pub(crate) work: Work,
    pub(crate) background: bool,
    /// What it is called as a [background process](crate::Sandbox::spawn).
    pub name: Option<String>,
    pub(crate) output_limit: usize,
    /// Whether atomic calls and suspends wait for its end.
    pub(crate) holds_gate: bool,
    /// How long it may wait to start, if that is less than its `timeout`.
    pub(crate) wait_limit: Option<Duration>,
    /// How long its guest may ignore us, if not the usual time.
    pub(crate) silence: Option<Duration>,
    /// Whether it gets the sandbox's own environment, which may hold secrets.
    pub(crate) trusted: bool,
    /// Its input. By default that is closed.
    pub stdin: Option<Vec<u8>>,
    /// Its input stays open after that, for a [`Stream`](crate::Stream) to write more.
    pub interactive: bool,
    /// Gives it a terminal, whose output is its stdout.
    pub terminal: Option<Size>,
    /// What it may use.
    pub limits: CallLimits,
    /// Set over the image's environment, and the sandbox's.
    pub env: BTreeMap<String, String>,
    /// Its working directory; by default the sandbox's, the image's, or the user's home.
    pub cwd: Option<String>,
    /// `name`, `uid`, or either with `:group`; by default the image's user, or root.
    pub user: Option<String>,
    /// When to kill all its processes. Its wait for other calls, or for a VM, counts too.
    pub timeout: Option<Duration>,
    /// Roll the whole sandbox back unless it succeeds.
    pub atomic: bool,
    /// The exit codes besides 0 that are a success.
    pub ok_exit_codes: Vec<u8>,
    /// Whether its outcome is to have [`Outcome::pages`], as by default. Otherwise it need not wait
    /// for the rollback, which still comes before anything else can see the sandbox.
    pub count_pages: bool,
    /// What else an atomic call's outcome must pass to be kept, besides [`Outcome::success`].
    pub(crate) succeeded: Option<fn(&Outcome) -> bool>,
}

#[derive(Clone, Debug)]
pub(crate) enum Work {
    Run(Program),
    /// With the offsets in its stdout and its stderr.
    Attach(u64, [u64; 2]),
    /// Something that init does itself.
    Ask(Task),
}

impl Call {
    /// A program, found through `PATH`, and its arguments.
    pub fn argv(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(Work::Run(Program::Argv(argv.into_iter().map(Into::into).collect())))
    }

    /// A command for bash, or for sh in an image without it.
    pub fn shell(command: impl Into<String>) -> Self {
        Self::new(Work::Run(Program::Shell(command.into())))
    }

    /// Reads a [process](crate::Sandbox::processes)'s output, feeds its input, and ends when it does.
    /// A timeout or a cancellation only lets go of it. The offsets in its stdout and stderr are zeros,
    /// or where an [earlier attachment](Outcome::offsets) got to.
    pub fn attach(process: u64, offsets: [u64; 2]) -> Self {
        let work = Work::Attach(process, offsets);
        Self { interactive: true, holds_gate: false, ..Self::new(work) }
    }

    /// One connection to the service `argv`, which init starts unless it is running. The call's
    /// input is written to it, and what comes back is the call's stdout.
    pub(crate) fn service(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let words = [INIT, "service"].map(String::from);
        Self::argv(words.into_iter().chain(argv.into_iter().map(Into::into)))
    }

    /// The same call, as a transaction.
    pub fn atomic(self) -> Self {
        Self { atomic: true, ..self }
    }

    /// The same call as root in `/`, whatever the image says, and without the sandbox's environment.
    pub(crate) fn apart(self) -> Self {
        Self { user: Some("0".into()), cwd: Some("/".into()), trusted: false, ..self }
    }

    pub(crate) fn new(work: Work) -> Self {
        Self {
            work,
            background: false,
            name: None,
            output_limit: OUTPUT_LIMIT,
            holds_gate: true,
            wait_limit: None,
            silence: None,
            trusted: true,
            stdin: None,
            interactive: false,
            terminal: None,
            limits: CallLimits::default(),
            env: BTreeMap::new(),
            cwd: None,
            user: None,
            timeout: None,
            atomic: false,
            ok_exit_codes: Vec::new(),
            count_pages: true,
            succeeded: None,
        }
    }

    pub(crate) fn to_request(&self, stream: Option<Arc<CallStream>>) -> Result<CallRequest> {
        let output_limit = if stream.is_some() { u64::MAX } else { self.output_limit as u64 };
        let timeout_ms = self.timeout.map(milliseconds);
        let task = match &self.work {
            Work::Run(Program::Argv(argv)) if argv.is_empty() => {
                return Err(ErrorKind::BadRequest.because("argv is empty: it must name a program"));
            }
            Work::Run(program) => {
                let exec = Exec {
                    program: program.clone(),
                    env: self.env.clone().into_iter().collect(),
                    cwd: self.cwd.clone(),
                    user: self.user.clone(),
                    stdin: self.stdin.is_some() || self.interactive,
                    timeout_ms,
                    output_limit,
                    now_ns: 0,
                };
                match &self.name {
                    None => Task::Run(exec, self.setting()?),
                    Some(name) => Task::RunNamed(exec, self.setting()?, self.checked_name(name)?),
                }
            }
            &Work::Attach(process, offsets) => {
                Task::Follow { process, offsets, timeout_ms, output_limit }
            }
            Work::Ask(task) => task.clone(),
        };
        Ok(CallRequest {
            task,
            stdin: self.stdin.clone().unwrap_or_default(),
            close_stdin: self.stdin.is_some() && !self.interactive,
            limit: self.output_limit,
            atomic: self.atomic,
            stream,
            keeps_streamed: self.succeeded.is_some(),
        })
    }

    fn checked_name(&self, name: &str) -> Result<String> {
        if !self.background {
            return Err(ErrorKind::BadRequest.because("only a background process has a name"));
        } else if name.bytes().all(|byte| byte.is_ascii_digit()) {
            let why =
                format_args!("a process cannot be named {name:?}, which would pass for an id");
            return Err(ErrorKind::BadRequest.because(why));
        }
        check_name(name).map(|()| name.into())
    }

    /// What it asks of the call gate. It `streams` if its client takes its output as that comes.
    pub(super) fn claim(&self, streams: bool) -> Claim {
        let access = match self.work {
            _ if self.atomic => Access::Exclusive,
            Work::Ask(_) => Access::Urgent,
            _ => Access::Shared,
        };
        let pace = match (streams, self.interactive) {
            (false, _) => Pace::Guest,
            (true, false) => Pace::Reader,
            (true, true) => Pace::Writer,
        };
        let words = match &self.work {
            Work::Run(Program::Argv(argv)) => argv.as_slice(),
            Work::Run(Program::Shell(command)) => std::slice::from_ref(command),
            Work::Attach(..) | Work::Ask(_) => &[],
        };
        let spaced = words.iter().flat_map(|word| word.chars().chain([' ']));
        let command: String = spaced.take(LONGEST_COMMAND).collect();
        let kind = if self.atomic { "atomic call" } else { "call" };
        let what = format!("the {kind} {:?}", command.trim_end());
        Claim { access, what, pace, limit: self.wait_limit.or(self.timeout) }
    }

    /// Whether an atomic call with this outcome is kept.
    pub(super) fn is_success(&self, outcome: &Outcome) -> bool {
        outcome.success() && self.succeeded.is_none_or(|succeeded| succeeded(outcome))
    }

    fn setting(&self) -> Result<Setting> {
        let CallLimits { memory_mib, cpus, processes, output_bytes } = self.limits;
        let wrong = |why| Err(ErrorKind::BadRequest.because(why));
        if memory_mib.is_some_and(|mib| !(1..=1 << 20).contains(&mib)) {
            return wrong("the limit memory_mib is 1 to 1048576");
        } else if cpus.is_some_and(|cpus| !(0.01..=32.0).contains(&cpus)) {
            return wrong("the limit cpus is 0.01 to 32");
        } else if processes == Some(0) {
            return wrong("the limit processes is at least 1");
        }
        #[allow(clippy::cast_sign_loss, reason = "its range is checked above")]
        let millicpus = cpus.map(|cpus| (cpus * 1000.0).round() as u32);
        Ok(Setting {
            background: self.background,
            terminal: self.terminal,
            memory_bytes: memory_mib.map(|mib| mib << 20),
            millicpus,
            processes,
            output_bytes,
        })
    }
}

pub(crate) fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// What a call did. Failure of the program, or of the guest under it, is an outcome too.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// As a shell has it; 124 after a timeout, and 255 if the guest failed.
    pub exit_code: i32,
    /// Up to 8 MiB of its output.
    pub stdout: Vec<u8>,
    /// Up to 8 MiB of its error output.
    pub stderr: Vec<u8>,
    /// There was more output than that.
    pub truncated: bool,
    /// Its time limit ended it.
    pub timed_out: bool,
    /// It ended on a signal that a client had sent.
    pub stopped: bool,
    /// One of its processes was killed for lack of memory.
    pub out_of_memory: bool,
    /// What it ran out of.
    pub exceeded: Option<Resource>,
    /// Why the guest stopped, or that it stopped answering.
    pub guest_failure: Option<String>,
    /// It was atomic and did not succeed, so it has left no trace.
    pub rolled_back: bool,
    /// The pages that an atomic call's checkpoint and rollback moved, if it was to count them.
    pub pages: usize,
    /// For an attachment, where the next one is to go on in stdout and in stderr.
    pub offsets: Option<[u64; 2]>,
    /// It exited with one of its call's `ok_exit_codes`.
    pub(crate) has_ok_code: bool,
}

impl Outcome {
    /// Whether an atomic call with this outcome is kept.
    pub fn success(&self) -> bool {
        (self.exit_code == 0 || self.has_ok_code) && !self.timed_out && self.exceeded.is_none()
    }

    pub(crate) fn new(call: &Call, Finished { end, output }: Finished) -> Result<Self> {
        let (exit, exceeded, guest_failure) = match end {
            CallEnd::Exited(exit, exceeded) => (exit, exceeded, None),
            CallEnd::GuestFailed(why) => {
                (Exit { code: GUEST_FAILED, ..Exit::default() }, None, Some(why))
            }
            CallEnd::NotStarted(fault) => return Err(fault.into()),
            CallEnd::Refused(why) => return Err(ErrorKind::BadRequest.because(why)),
            CallEnd::Unknown => return Err(ErrorKind::NotFound.because("there is no such process")),
            CallEnd::RolledBack => return Err(Error::interrupted()),
            CallEnd::Cancelled => return Err(Error::cancelled()),
            CallEnd::Deleted => return Err(Error::deleted()),
        };
        let is_listed = call.ok_exit_codes.iter().any(|&code| i32::from(code) == exit.code);
        Ok(Self {
            exit_code: exit.code,
            has_ok_code: is_listed && guest_failure.is_none(),
            stopped: output.stopped,
            stdout: output.stdout,
            stderr: output.stderr,
            truncated: output.truncated || exit.truncated,
            timed_out: exit.timed_out,
            out_of_memory: exit.out_of_memory,
            exceeded: exceeded.or(exit.out_of_memory.then_some(Resource::Memory)),
            guest_failure,
            offsets: output.offsets,
            ..Self::default()
        })
    }
}
