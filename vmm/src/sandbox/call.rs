//! Calls: running a program in the guest, as a transaction if asked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use coppice_protocol::{Exec, Exit, INIT, Program};
use parking_lot::MutexGuard;

use super::{Access, GiveUp, Life, PATIENT, Sandbox, State, TICK, cancelled, deleted};
use crate::error::{Error, ErrorKind, Result};
use crate::tenant::Operation;
use crate::vm::{Board, End, Finished};

/// How much of each output stream is kept.
const OUTPUT_LIMIT: u64 = 8 << 20;
/// How long a guest may take to start init, before the tenant's time scale.
const BOOT_LIMIT: Duration = Duration::from_secs(30);
/// How long a guest may ignore us during a call, before the tenant's time scale.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// How long after its time limit we end a call that init has not, before the tenant's time scale.
const GRACE: Duration = Duration::from_secs(1);
/// The exit code of a call that its time limit ended.
const TIMED_OUT: i32 = 124;
/// The exit code of a call whose guest failed.
const GUEST_FAILED: i32 = 255;

/// A program to run in a sandbox.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    program: Program,
    /// Its input. By default that is closed.
    pub stdin: Option<Vec<u8>>,
    /// Set over the default environment.
    pub env: BTreeMap<String, String>,
    /// Its working directory; by default the user's home.
    pub cwd: Option<String>,
    /// `name`, `uid`, or either with `:group`; by default root.
    pub user: Option<String>,
    /// When to kill all its processes.
    pub timeout: Option<Duration>,
    /// Roll the whole sandbox back unless it succeeds.
    pub atomic: bool,
    /// What else an atomic call's outcome must pass to be kept, besides [`Outcome::success`].
    pub(crate) succeeded: Option<fn(&Outcome) -> bool>,
}

impl Call {
    /// A program, found through `PATH`, and its arguments.
    pub fn argv(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(Program::Argv(argv.into_iter().map(Into::into).collect()))
    }

    /// A command for bash, or for sh in an image without it.
    pub fn shell(command: impl Into<String>) -> Self {
        Self::new(Program::Shell(command.into()))
    }

    /// One connection to the service `argv`, which init starts unless it is running. The call's
    /// input is written to it, and what comes back is the call's stdout.
    #[allow(dead_code)]
    pub(crate) fn service(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let words = [INIT, "service"].map(String::from);
        Self::argv(words.into_iter().chain(argv.into_iter().map(Into::into)))
    }

    /// The same call, as a transaction.
    pub fn atomic(self) -> Self {
        Self { atomic: true, ..self }
    }

    fn new(program: Program) -> Self {
        let env = BTreeMap::new();
        Self {
            program,
            stdin: None,
            env,
            cwd: None,
            user: None,
            timeout: None,
            atomic: false,
            succeeded: None,
        }
    }

    fn to_exec(&self) -> Result<Exec> {
        if matches!(&self.program, Program::Argv(argv) if argv.is_empty()) {
            return Err(ErrorKind::BadRequest.because("argv is empty: it must name a program"));
        }
        Ok(Exec {
            program: self.program.clone(),
            env: self.env.clone().into_iter().collect(),
            cwd: self.cwd.clone(),
            user: self.user.clone(),
            stdin: self.stdin.is_some(),
            timeout_ms: self.timeout.map(|limit| limit.as_millis().try_into().unwrap_or(u64::MAX)),
            output_limit: OUTPUT_LIMIT,
            now_ns: 0,
        })
    }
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
    /// One of its processes was killed for lack of memory.
    pub out_of_memory: bool,
    /// Why the guest stopped, or that it stopped answering.
    pub guest_failure: Option<String>,
    /// It was atomic and did not succeed, so it has left no trace.
    pub rolled_back: bool,
    /// The pages that an atomic call's checkpoint and rollback moved.
    pub pages: usize,
}

impl Outcome {
    /// Whether an atomic call with this outcome is kept.
    pub fn success(&self) -> bool {
        self.exit_code == 0 && !self.timed_out && !self.out_of_memory
    }

    fn new(Finished { end, output }: Finished) -> Result<Self> {
        let (exit, guest_failure) = match end {
            End::Exited(exit) => (exit, None),
            End::GuestFailed(why) => (Exit { code: GUEST_FAILED, ..Exit::default() }, Some(why)),
            End::Refused(why) => return Err(ErrorKind::BadRequest.because(why)),
            End::RolledBack => return Err(interrupted()),
            End::Cancelled => return Err(cancelled()),
            End::Deleted => return Err(deleted()),
        };
        Ok(Self {
            exit_code: exit.code,
            stdout: output.stdout,
            stderr: output.stderr,
            truncated: output.truncated || exit.truncated,
            timed_out: exit.timed_out,
            out_of_memory: exit.out_of_memory,
            guest_failure,
            ..Self::default()
        })
    }
}

impl Sandbox {
    /// Runs a call, waking the sandbox if need be.
    pub fn exec(&self, call: &Call) -> Result<Outcome> {
        self.exec_unless(call, PATIENT)
    }

    /// As [`Self::exec`], asking `give_up` every so often whether the caller still waits. If not,
    /// the call is killed, and rolled back if it is atomic.
    pub fn exec_unless(&self, call: &Call, give_up: &dyn Fn() -> bool) -> Result<Outcome> {
        let give_up = || give_up() || self.tenant.is_closing();
        let outcome = self.run(call, &give_up, self.tenant.scaled(SILENCE_LIMIT));
        outcome.or_else(|error| self.tenant.check_open().and(Err(error)))
    }

    /// As [`Self::exec_unless`], with a limit of its own on the guest's silence.
    pub(crate) fn run(
        &self,
        call: &Call,
        give_up: GiveUp<'_>,
        silence: Duration,
    ) -> Result<Outcome> {
        let exec = call.to_exec()?;
        let timer = self.tenant.metrics.start(Operation::Exec);
        let _turn =
            self.turn(if call.atomic { Access::Exclusive } else { Access::Shared }, give_up)?;
        self.tenant.make_room();
        let mut state = self.wait_for_init(give_up)?;

        // This snapshot never enters the tree, so it is gone as soon as nothing is measured from it.
        let undo = call
            .atomic
            .then(|| state.machine.check_can_roll_back().and_then(|()| self.capture(&mut state)));
        let undo = undo.transpose()?;
        let (timeline, board) = (state.timeline, state.vm()?.board().clone());
        let stdin = call.stdin.as_deref().unwrap_or_default();
        let (id, finished) = board.start_call(exec, stdin, call.atomic)?;
        drop(state);

        let deadline = call.timeout.map(|limit| limit.saturating_add(self.tenant.scaled(GRACE)));
        let watch = Watch { board: &board, id, silence, deadline };
        let mut outcome = watch.wait(&finished, give_up).and_then(Outcome::new);
        let Some((before, mut pages)) = undo else {
            return outcome.inspect(|_| timer.finish(0));
        };

        if outcome.is_ok() && give_up() {
            outcome = Err(cancelled());
        }
        let keep = outcome.as_ref().is_ok_and(|outcome| {
            outcome.success() && call.succeeded.is_none_or(|succeeded| succeeded(outcome))
        });
        let mut state = self.core.state.lock();
        if matches!(state.life, Life::Deleted) {
            return Err(deleted());
        } else if state.timeline != timeline {
            return Err(interrupted());
        } else if !keep {
            // Even if it gets no VM it is rolled back, and its next call will say why.
            pages += self.move_to(&mut state, &before).map_or(0, |moved| moved.pages);
        }
        timer.finish(pages);
        outcome.map(|outcome| Outcome { rolled_back: !keep, pages, ..outcome })
    }

    /// Waits until a guest that has just booted has started our init.
    pub(crate) fn await_boot(&self) -> Result<()> {
        self.wait_for_init(PATIENT).map(drop)
    }

    /// The state of the sandbox, which is running and has an init to take calls.
    fn wait_for_init(&self, give_up: GiveUp<'_>) -> Result<MutexGuard<'_, State>> {
        let (started, limit) = (Instant::now(), self.tenant.scaled(BOOT_LIMIT));
        loop {
            let mut state = self.wake(give_up)?;
            if state.vm()?.board().accepts_calls()? {
                return Ok(state);
            } else if state.machine.config.vsock_cid.is_none() {
                return Err(ErrorKind::WrongState
                    .because("calls need a vsock device, and this machine has none"));
            } else if started.elapsed() > limit {
                return Err(ErrorKind::GuestFailed.because(format_args!(
                    "calls need Coppice's init, and none connected from the guest in {limit:?}"
                )));
            } else if give_up() {
                return Err(cancelled());
            }
            drop(state);
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Watches over a call, since a guest cannot be trusted to end it.
struct Watch<'a> {
    board: &'a Arc<Board>,
    id: u64,
    silence: Duration,
    deadline: Option<Duration>,
}

impl Watch<'_> {
    /// Time is counted in ticks, so that none passes while the guest is paused or the host sleeps.
    fn wait(&self, finished: &Receiver<Finished>, give_up: GiveUp<'_>) -> Result<Finished> {
        const PING_AFTER: Duration = Duration::from_secs(1);
        let (mut running, mut silent, mut heard) = (Duration::ZERO, Duration::ZERO, 0);
        loop {
            match finished.recv_timeout(TICK) {
                Ok(finished) => return Ok(finished),
                Err(RecvTimeoutError::Disconnected) => return Err(deleted()),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Some(now_heard) = self.board.frames_heard() {
                running += TICK;
                silent = if now_heard == heard { silent + TICK } else { Duration::ZERO };
                heard = now_heard;
                if silent == PING_AFTER {
                    self.board.ping();
                }
            }
            let end = if give_up() {
                End::Cancelled
            } else if silent > self.silence {
                End::GuestFailed(format!("the guest stopped answering for {:?}", self.silence))
            } else if self.deadline.is_some_and(|limit| running > limit) {
                End::Exited(Exit { code: TIMED_OUT, timed_out: true, ..Exit::default() })
            } else {
                continue;
            };
            self.board.abandon_call(self.id, end);
        }
    }
}

fn interrupted() -> Error {
    ErrorKind::InterruptedByRollback.because("the call was interrupted by rollback")
}
