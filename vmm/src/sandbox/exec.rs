//! Running a call in the guest, as a transaction if asked.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{Error, ErrorKind, Result};
use coppice_vm::{CallRequest, CancelToken, PendingCall, Readiness, WaitLimits};

use super::SandboxInner;
use super::call::{Call, Outcome, milliseconds};
use super::lifecycle::Wake;
use super::state::{State, StateGuard};
use super::undo::UndoPoint;
use crate::metrics::Operation;

/// How long a guest may take to start init, before the tenant's time scale.
const BOOT_LIMIT: Duration = Duration::from_secs(30);
/// How long a guest that gets to run may ignore us during a call, before the tenant's time scale.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// How long after its time limit we end a call that init has not, before the tenant's time scale.
const GRACE: Duration = Duration::from_secs(1);

impl SandboxInner {
    /// Runs `call`, given what is to be sent to init for it.
    pub fn exec(
        self: &Arc<Self>,
        call: &Call,
        request: CallRequest,
        cancel: &CancelToken,
    ) -> Result<Outcome> {
        let timer = self.services.metrics.start(Operation::Exec);
        let outcome = self.transact(call, request, cancel);
        let outcome = outcome.or_else(|error| self.services.check_open().and(Err(error)))?;
        timer.finish(outcome.pages);
        Ok(if call.count_pages { outcome } else { Outcome { pages: 0, ..outcome } })
    }

    fn transact(
        self: &Arc<Self>,
        call: &Call,
        mut request: CallRequest,
        cancel: &CancelToken,
    ) -> Result<Outcome> {
        let began = Instant::now();
        let claim = call.claim(request.stream.is_some());
        let deadline = claim.limit.and_then(|limit| began.checked_add(limit));
        let pass = self.enter_gate(claim, cancel)?;
        let state = self.wake(Wake { deadline, ..Wake::default() }, cancel)?;
        let timeout = call.timeout.filter(|_| !call.background);
        let timeout = timeout.map(|limit| limit.saturating_sub(began.elapsed()));
        let mut state = self.await_init(state, cancel)?;
        if let Some(exec) = request.task.exec_mut() {
            let env = call.trusted.then_some(&*self.env);
            state.machine.config.defaults.complete(exec, env, self.cwd.as_deref());
            exec.timeout_ms = timeout.map(milliseconds).or(exec.timeout_ms);
        }

        let (pending, undo) =
            self.try_in_vm(&mut state, |state| self.start_call(state, request))?;
        drop(state);
        let _pass = call.holds_gate.then_some(pass);

        let limits = WaitLimits {
            silence: call.silence.unwrap_or_else(|| self.services.scaled(SILENCE_LIMIT)),
            deadline: timeout.map(|limit| limit.saturating_add(self.services.scaled(GRACE))),
        };
        let outcome = Outcome::new(call, pending.wait(limits, cancel));
        match undo {
            None => outcome,
            Some(undo) if cancel.is_cancelled() => {
                self.conclude(call, undo, outcome.and(Err(Error::cancelled())))
            }
            Some(undo) => self.conclude(call, undo, outcome),
        }
    }

    fn start_call(
        &self,
        state: &mut State,
        request: CallRequest,
    ) -> Result<(Box<dyn PendingCall>, Option<UndoPoint>)> {
        let mut undo = None;
        if request.atomic {
            state.machine.check_can_roll_back()?;
            undo = Some(self.undo_point(state)?);
        }
        let pending = state.vm()?.start_call(request)?;
        if let Some(undo) = &undo {
            state.before_atomic_call = Some(undo.handle.clone());
        }
        Ok((pending, undo))
    }

    /// Keeps what an atomic call did if it succeeded, and else puts the sandbox back as it was.
    fn conclude(
        self: &Arc<Self>,
        call: &Call,
        undo: UndoPoint,
        outcome: Result<Outcome>,
    ) -> Result<Outcome> {
        let keep = outcome.as_ref().is_ok_and(|outcome| call.is_success(outcome));
        let mut pages = undo.pages;
        let mut state = self.state.lock();
        state.before_atomic_call = None;
        state.check_exists()?;
        if state.timeline != undo.timeline {
            return Err(Error::interrupted());
        }
        if keep {
            state.expects_atomic_call = undo.was_idle();
        } else {
            pages += self.undo(&mut state, undo, call.count_pages);
        }
        outcome.map(|outcome| Outcome { rolled_back: !keep, pages, ..outcome })
    }

    /// Waits until a guest that has just booted has started our init.
    pub fn await_boot(self: &Arc<Self>, cancel: &CancelToken) -> Result<()> {
        self.await_init(self.state.lock(), cancel).map(drop)
    }

    /// Gives the state back once the guest has an init to take calls.
    fn await_init<'a>(
        self: &'a Arc<Self>,
        mut state: StateGuard<'a>,
        cancel: &CancelToken,
    ) -> Result<StateGuard<'a>> {
        let limit = self.services.scaled(BOOT_LIMIT);
        let mut started = None;
        let readiness = |state: &mut State| state.vm()?.readiness();
        while let Readiness::Booting(now) = self.try_in_vm(&mut state, readiness)? {
            if state.machine.config.vsock_cid.is_none() {
                return Err(ErrorKind::WrongState
                    .because("calls need a vsock device, and this machine has none"));
            } else if now.saturating_sub(*started.get_or_insert(now)) > limit {
                return Err(ErrorKind::GuestFailed.because(format_args!(
                    "calls need Coppice's init, and none connected from the guest in {limit:?}"
                )));
            } else if cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
            drop(state);
            std::thread::sleep(Duration::from_millis(2));
            state = self.wake(Wake::default(), cancel)?;
        }
        Ok(state)
    }
}
