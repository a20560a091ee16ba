//! Running a call in the guest, as a transaction if asked.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::StateGuard;
use coppice_protocol::{Exit, Task};

use super::call::{TIMED_OUT, interrupted, milliseconds};
use super::{Call, GiveUp, Lifecycle, Outcome, PATIENT, Sandbox, TICK, cancelled, deleted};
use crate::error::{ErrorKind, Result};
use crate::tenant::Operation;
use crate::vm::{CallEnd, CallRequest, DeviceBus, Finished};

/// How long a guest may take to start init, before the tenant's time scale.
const BOOT_LIMIT: Duration = Duration::from_secs(30);
/// How long a guest that gets to run may ignore us during a call, before the tenant's time scale.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// How long after its time limit we end a call that init has not, before the tenant's time scale.
const GRACE: Duration = Duration::from_secs(1);

impl Sandbox {
    /// Runs a call, waking the sandbox if need be.
    pub fn exec(&self, call: &Call) -> Result<Outcome> {
        self.exec_unless(call, PATIENT)
    }

    /// As [`Self::exec`], asking `give_up` every so often whether the caller still waits. If not,
    /// the call is killed, and rolled back if it is atomic.
    pub fn exec_unless(&self, call: &Call, give_up: &dyn Fn() -> bool) -> Result<Outcome> {
        self.exec_request(call, call.to_request(None)?, give_up)
    }

    /// As [`Self::exec_unless`], given what is to be sent to init.
    pub(super) fn exec_request(
        &self,
        call: &Call,
        call_request: CallRequest,
        give_up: GiveUp<'_>,
    ) -> Result<Outcome> {
        let give_up = || give_up() || self.tenant.is_closing();
        let outcome =
            self.transact(call, call_request, &give_up, self.tenant.scaled(SILENCE_LIMIT));
        outcome.or_else(|error| self.tenant.check_open().and(Err(error)))
    }

    /// As [`Self::exec_unless`], with a limit of its own on the guest's silence.
    pub(crate) fn exec_with_silence(
        &self,
        call: &Call,
        give_up: GiveUp<'_>,
        silence: Duration,
    ) -> Result<Outcome> {
        self.transact(call, call.to_request(None)?, give_up, silence)
    }

    fn transact(
        &self,
        call: &Call,
        mut call_request: CallRequest,
        give_up: GiveUp<'_>,
        silence: Duration,
    ) -> Result<Outcome> {
        let timer = self.tenant.metrics.start(Operation::Exec);
        let began = Instant::now();
        let claim = call.claim(call_request.stream.is_some());
        let wait_limit = claim.limit;
        let pass = self.enter_gate(claim, give_up)?;
        self.tenant.make_room();
        self.wake_within(began, wait_limit, give_up)?;
        let timeout = call.timeout.filter(|_| !call.background);
        let timeout = timeout.map(|limit| limit.saturating_sub(began.elapsed()));
        let mut state = self.wake_to_init(give_up)?;
        if let Task::Run(exec, _) = &mut call_request.task {
            state.machine.config.defaults.complete(exec, call.trusted.then_some(&self.inner.env));
            exec.timeout_ms = timeout.map(milliseconds).or(exec.timeout_ms);
        }
        // This snapshot never enters the tree, so it is gone as soon as nothing is measured from it.
        let undo = call
            .atomic
            .then(|| state.machine.check_can_roll_back().and_then(|()| self.capture(&mut state)));
        let undo = undo.transpose()?;
        let (timeline, bus) = (state.timeline, state.vm()?.bus().clone());
        let (id, finished) = bus.start_call(call_request)?;
        drop(state);
        let _pass = call.holds_gate.then_some(pass);

        let deadline = timeout.map(|limit| limit.saturating_add(self.tenant.scaled(GRACE)));
        let watch = Watch { bus: &bus, id, silence, deadline, time_scale: self.tenant.time_scale };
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
        let mut state = self.inner.state.lock();
        if matches!(state.lifecycle, Lifecycle::Deleted) {
            return Err(deleted());
        } else if state.timeline != timeline {
            return Err(interrupted());
        } else if !keep {
            match self.move_to(&mut state, &before) {
                Ok(moved) => pages += moved.pages,
                Err(error) => self
                    .tenant
                    .warn(format_args!("{} is rolled back, but suspended: {error}", self.id())),
            }
        }
        timer.finish(pages);
        outcome.map(|outcome| Outcome { rolled_back: !keep, pages, ..outcome })
    }

    /// Waits until a guest that has just booted has started our init.
    pub(crate) fn await_boot(&self) -> Result<()> {
        self.wake_to_init(PATIENT).map(drop)
    }

    /// Wakes the sandbox, unless there is no place to run it before a call's time limit has passed.
    fn wake_within(
        &self,
        began: Instant,
        limit: Option<Duration>,
        give_up: GiveUp<'_>,
    ) -> Result<()> {
        let is_late = || limit.is_some_and(|limit| began.elapsed() > limit);
        match self.wake(&|| give_up() || is_late()) {
            Err(error) if error.kind() == ErrorKind::Cancelled && !give_up() => {
                Err(ErrorKind::OverBudget.because(format_args!(
                    "the call's time limit passed before it could start: it waited for one of the \
                     {} places to run, which were all busy",
                    self.tenant.limits.max_running
                )))
            }
            woken => woken.map(drop),
        }
    }

    /// Wakes the sandbox if need be, and returns its state once it has an init to take calls.
    fn wake_to_init(&self, give_up: GiveUp<'_>) -> Result<StateGuard<'_>> {
        let limit = self.tenant.scaled(BOOT_LIMIT);
        let mut started = None;
        loop {
            let mut state = self.wake(give_up)?;
            if state.vm()?.bus().accepts_calls()? {
                return Ok(state);
            }
            let now = state.vm()?.bus().guest_time(self.tenant.time_scale);
            if state.machine.config.vsock_cid.is_none() {
                return Err(ErrorKind::WrongState
                    .because("calls need a vsock device, and this machine has none"));
            } else if now.saturating_sub(*started.get_or_insert(now)) > limit {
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
    bus: &'a Arc<DeviceBus>,
    id: u64,
    silence: Duration,
    deadline: Option<Duration>,
    time_scale: u32,
}

impl Watch<'_> {
    /// No time passes while the user holds the guest. Silence after a ping is counted in the time
    /// that the guest gets, but the deadline by the clock, as the caller counts it.
    fn wait(&self, finished: &Receiver<Finished>, give_up: GiveUp<'_>) -> Result<Finished> {
        const PING_AFTER: Duration = Duration::from_secs(1);
        let mut running = Duration::ZERO;
        let mut silent = Duration::ZERO;
        let mut heard = 0;
        let mut pinged_at = None;
        loop {
            let began = Instant::now();
            match finished.recv_timeout(TICK) {
                Ok(finished) => return Ok(finished),
                Err(RecvTimeoutError::Disconnected) => return Err(deleted()),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Some(now_heard) = self.bus.frames_heard() {
                running += began.elapsed();
                if now_heard != heard {
                    heard = now_heard;
                    silent = Duration::ZERO;
                    pinged_at = None;
                } else if silent < PING_AFTER {
                    silent += TICK;
                    if silent == PING_AFTER {
                        self.bus.ping();
                    }
                } else {
                    let now = self.bus.guest_time(self.time_scale);
                    silent = PING_AFTER + (now - *pinged_at.get_or_insert(now));
                }
            }
            let end = if give_up() {
                CallEnd::Cancelled
            } else if silent > self.silence {
                CallEnd::GuestFailed(format!("the guest stopped answering for {:?}", self.silence))
            } else if self.deadline.is_some_and(|limit| running > limit) {
                CallEnd::Exited(Exit { code: TIMED_OUT, timed_out: true, ..Exit::default() }, None)
            } else {
                continue;
            };
            self.bus.abandon_call(self.id, end);
        }
    }
}
