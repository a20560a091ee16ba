//! Getting a VM and giving it back: boot, wake, pause, suspend and delete.

use std::sync::Arc;
use std::time::Instant;

use coppice_api::{Error, ErrorKind, Result};
use coppice_store::SnapshotHandle;
use coppice_vm::{BootSource, CallEnd, CancelToken, Capture, Launch, Resume, Then, Vm};

use super::SandboxInner;
use super::call_gate::{Access, Claim};
use super::state::{Lifecycle, State, StateGuard};
use crate::metrics::Operation;
use crate::run_slots::RunPermit;

/// How a suspended sandbox is to get a VM.
#[derive(Clone, Copy, Default)]
pub(super) struct Wake {
    /// When to stop waiting for a run slot.
    pub deadline: Option<Instant>,
    /// Its guest starts out paused.
    pub paused: bool,
    /// How many more are about to be woken at the same snapshot.
    pub siblings: usize,
}

impl SandboxInner {
    pub fn boot(self: &Arc<Self>, source: &BootSource, cancel: &CancelToken) -> Result<()> {
        let permit = self.services.run_slots.acquire(self, cancel, None)?;
        self.services.check_open()?;
        let permit = permit.ok_or_else(Error::cancelled)?;
        let mut state = self.state.lock();
        state.check_exists()?;
        let vm = self.services.hypervisor.boot(self.launch(), state.machine.clone(), source)?;
        self.occupy(&mut state, vm, permit);
        Ok(())
    }

    /// Gives a new sandbox its first VM, waiting for a run slot if need be.
    pub fn start(self: &Arc<Self>, paused: bool, cancel: &CancelToken) -> Result<()> {
        let _pass = self.enter_gate(Claim::new(Access::Shared, "its start"), cancel)?;
        self.wake(Wake { paused, ..Wake::default() }, cancel).map(drop)
    }

    /// The same for a fork, if a slot is free. Returns how many pages that copied.
    pub fn start_if_room(self: &Arc<Self>, siblings: usize) -> Result<usize> {
        self.wake_if_room(&mut self.state.lock(), Wake { siblings, ..Wake::default() })
    }

    pub fn set_paused(self: &Arc<Self>, paused: bool, cancel: &CancelToken) -> Result<()> {
        let mut state = self.wake(Wake::default(), cancel)?;
        self.try_in_vm(&mut state, |state| state.vm()?.set_paused(paused))
    }

    /// Gives its VM back, once the calls under way have ended, and then does `next` before any other
    /// call can wake it.
    pub fn suspend(&self, cancel: &CancelToken, next: impl FnOnce() -> Result<()>) -> Result<()> {
        let _pass = self.enter_gate(Claim::new(Access::Exclusive, "a suspend"), cancel)?;
        self.with_state(|state| self.suspend_locked(state))?;
        next()
    }

    /// Takes its VM away as the tenant shuts down, keeping its state if `keep`. Calls are giving up
    /// by now, and an atomic one rolls back first.
    pub fn wind_down(&self, keep: bool) -> Result<()> {
        let claim = Claim::new(Access::Exclusive, "the shutdown");
        let _pass =
            self.gate.take(claim, &CancelToken::default(), &self.services.run_slots.vacancy)?;
        let mut state = self.state.lock();
        let Ok(vm) = state.vm() else { return Ok(()) };
        let stopped = vm.status().stop_reason;
        let keep = keep && stopped.is_none() && state.machine.check_can_roll_back().is_ok();
        let mut kept = if keep { self.suspend_locked(&mut state) } else { Ok(()) };
        if state.recover_from_worker() {
            kept = Ok(());
        } else if state.vm().is_ok() {
            let reason = stopped
                .unwrap_or_else(|| "its state was not kept when the monitor shut down".into());
            state.transition(Lifecycle::Stopped(reason), CallEnd::Cancelled);
        }
        kept.map_err(|error| error.context(self.id))
    }

    /// Ends it and its calls, and takes it out of the catalog.
    pub fn delete(&self) {
        let mut state = self.state.lock();
        state.transition(Lifecycle::Deleted, CallEnd::Deleted);
        state.rollback_target = None;
        state.latest = None;
        state.saved = None;
        self.forget_record();
        self.resources.unplug();
        let freed = self.services.catalog.lock().remove_sandbox(self.id);
        drop(state);
        drop(freed);
    }

    /// The state of the sandbox, which is not suspended.
    pub(super) fn wake(
        self: &Arc<Self>,
        wake: Wake,
        cancel: &CancelToken,
    ) -> Result<StateGuard<'_>> {
        let slots = &self.services.run_slots;
        loop {
            let mut state = self.state.lock();
            self.report_loss()?;
            if !state.is_suspended() {
                return Ok(state);
            }
            // Another caller may wake it while this one waits for a slot.
            let needless = CancelToken::child_of(&[cancel, state.next_transition()]);
            drop(state);
            self.services.check_open()?;
            let timer = self.services.metrics.start(Operation::Wake);
            if let Some(permit) = slots.acquire(self, &needless, wake.deadline)? {
                let mut state = self.state.lock();
                self.report_loss()?;
                timer.finish(self.resume(&mut state, permit, wake)?);
                return Ok(state);
            }
            self.services.check_open()?;
            if cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
            if !needless.is_cancelled() {
                return Err(ErrorKind::OverBudget.because(format_args!(
                    "the call's time limit passed before it could start: it waited for one of the \
                     {} places to run, which were all busy",
                    slots.cap
                )));
            }
            timer.discard();
        }
    }

    /// Wakes it if it is suspended and a slot is free. Returns how many pages that copied.
    pub(super) fn wake_if_room(self: &Arc<Self>, state: &mut State, wake: Wake) -> Result<usize> {
        let permit = self.services.run_slots.try_acquire(self);
        permit.map_or(Ok(0), |permit| self.resume(state, permit, wake))
    }

    /// Starts a VM at the snapshot at which the sandbox is suspended.
    fn resume(&self, state: &mut State, permit: RunPermit<Self>, wake: Wake) -> Result<usize> {
        let Lifecycle::Suspended(handle) = state.lifecycle() else { return Ok(0) };
        self.services.check_open()?;
        state.check_exists()?;
        let snapshot = self.services.load(handle)?;
        snapshot.check()?;
        state.machine = snapshot.machine.clone();
        let placement = self.services.budget.plan(&snapshot.memory, wake.siblings + 1)?;
        let copied = placement.copy.len();
        let resume = Resume { snapshot, placement, paused: wake.paused };
        let vm = self.services.hypervisor.resume(self.launch(), resume)?;
        self.occupy(state, vm, permit);
        Ok(copied)
    }

    fn launch(&self) -> Launch {
        Launch {
            resources: self.resources.clone(),
            pools: self.services.budget.pools.clone(),
            // A sandbox that is never evicted is usually its process's only one.
            expect_more: !self.is_never_evicted(),
            in_process: self.in_process,
        }
    }

    fn occupy(&self, state: &mut State, vm: Box<dyn Vm>, permit: RunPermit<Self>) {
        permit.set_memory(state.machine.shape.memory_bytes());
        state.transition(Lifecycle::Running { vm, _permit: permit }, CallEnd::Cancelled);
        self.gate.touch();
    }

    pub(super) fn suspend_locked(&self, state: &mut State) -> Result<()> {
        if state.is_suspended() {
            return Ok(());
        }
        state.machine.check_can_roll_back()?;
        let timer = self.services.metrics.start(Operation::Suspend);
        let vm = state.vm()?;
        // The VM's own copies are about to go, which makes room for the stored ones.
        let room = self.services.budget.room_without(vm.measure()?);
        let captured = vm.capture(Capture { room, then: Then::End })?;
        let handle = SnapshotHandle::new(captured.snapshot);
        state.transition(Lifecycle::Suspended(handle), CallEnd::Cancelled);
        timer.finish(captured.pages);
        Ok(())
    }
}
