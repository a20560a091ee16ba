//! Getting a VM and giving it back: boot, wake, pause and suspend.

use std::sync::Arc;
use std::time::Duration;

use super::StateGuard;

use super::{
    Access, AutoSuspend, Claim, GiveUp, Lifecycle, PATIENT, Running, Sandbox, State, cancelled,
};
use crate::boot::BootSource;
use crate::drive::Drive;
use crate::error::Result;
use crate::snapshot::Snapshot;
use crate::store::SnapshotHandle;
use crate::tenant::{Operation, RunPermit};
use crate::vm::{CallEnd, Vm};

/// How long init has to freeze the guest's processes, before the tenant's time scale.
const FREEZE_LIMIT: Duration = Duration::from_secs(1);

impl Sandbox {
    /// Gives its VM back, once the calls under way have ended. Its next call wakes it. With a store,
    /// it is durable when this returns.
    pub fn suspend(&self) -> Result<()> {
        self.suspend_unless(PATIENT)
    }

    /// As [`Self::suspend`], unless `give_up` says so while it waits.
    pub fn suspend_unless(&self, give_up: GiveUp<'_>) -> Result<()> {
        let _pass = self.enter_gate(Claim::new(Access::Exclusive, "a suspend"), give_up)?;
        self.tenant.make_room();
        self.suspend_locked(&mut self.inner.state.lock())?;
        self.tenant
            .persist_sandbox(self)
            .map_err(|error| error.context("the sandbox is suspended, but not durable"))
    }

    /// Takes its VM away as the tenant shuts down, keeping its state if `keep`. Calls are giving up
    /// by now, and an atomic one rolls back first.
    pub(crate) fn wind_down(&self, keep: bool) -> Result<()> {
        let _pass = self.inner.gate.take(
            Claim::new(Access::Exclusive, "the shutdown"),
            PATIENT,
            self.tenant.run_slots.vacancy(),
        )?;
        self.tenant.make_room();
        let mut state = self.inner.state.lock();
        let Ok(vm) = state.vm() else { return Ok(()) };
        let stopped = vm.bus().stop_reason();
        let keep = keep && stopped.is_none() && state.machine.check_can_roll_back().is_ok();
        let kept = if keep { self.suspend_locked(&mut state) } else { Ok(()) };
        if matches!(state.lifecycle, Lifecycle::Running(_)) {
            let reason = stopped
                .unwrap_or_else(|| "its state was not kept when the monitor shut down".into());
            self.set_lifecycle(&mut state, Lifecycle::Stopped(reason), CallEnd::Cancelled);
        }
        kept.map_err(|error| error.context(self.id()))
    }

    /// Holds the guest still in its VM, or lets it go on. Calls are refused meanwhile.
    pub fn set_paused(&self, paused: bool) -> Result<()> {
        let mut state = self.wake(PATIENT)?;
        let vm = state.vm()?;
        if paused {
            // A snapshot may follow, and init cannot be asked then.
            self.freeze(vm);
        }
        vm.pause().set_user_paused(paused);
        Ok(())
    }

    pub(crate) fn boot(&self, source: &BootSource) -> Result<()> {
        let permit = self.tenant.acquire_permit(&self.inner, PATIENT)?.ok_or_else(cancelled)?;
        let mut state = self.inner.state.lock();
        if matches!(state.lifecycle, Lifecycle::Deleted) {
            return Err(super::deleted());
        }
        let (machine, pools) = (state.machine.clone(), &self.tenant.pools);
        let vm = self.spare(&state)?.boot(machine, source, pools, &self.inner.resources)?;
        self.occupy(&mut state, vm, permit);
        Ok(())
    }

    /// Gives a new sandbox its first VM, waiting for a place if need be.
    pub(crate) fn start(&self, user_paused: bool, give_up: GiveUp<'_>) -> Result<()> {
        let _pass = self.enter_gate(Claim::new(Access::Shared, "its start"), give_up)?;
        self.wake_as(give_up, user_paused).map(drop)
    }

    /// The state of the sandbox, which is not suspended.
    pub(super) fn wake(&self, give_up: GiveUp<'_>) -> Result<StateGuard<'_>> {
        self.wake_as(give_up, false)
    }

    fn wake_as(&self, give_up: GiveUp<'_>, user_paused: bool) -> Result<StateGuard<'_>> {
        let asleep = || matches!(self.inner.state.lock().lifecycle, Lifecycle::Suspended(_));
        loop {
            let state = self.inner.state.lock();
            if !matches!(state.lifecycle, Lifecycle::Suspended(_)) {
                return Ok(state);
            }
            drop(state);
            self.tenant.check_open()?;
            self.tenant.make_room();
            let timer = self.tenant.metrics.start(Operation::Wake);
            // Another caller may wake it while this one waits for a place.
            match self.tenant.acquire_permit(&self.inner, &|| {
                give_up() || !asleep() || self.tenant.is_closing()
            })? {
                Some(permit) => {
                    let mut state = self.inner.state.lock();
                    timer.finish(self.place(&mut state, permit, 1, user_paused)?);
                    return Ok(state);
                }
                None if give_up() => return Err(cancelled()),
                None => {}
            }
        }
    }

    /// If it is suspended and a place is free, wakes it as one of `count` alike. Returns how many
    /// pages that copied.
    pub(super) fn wake_if_room(
        &self,
        state: &mut State,
        count: usize,
        user_paused: bool,
    ) -> Result<usize> {
        let permit = self.tenant.run_slots.try_acquire(&self.inner);
        permit.map_or(Ok(0), |permit| self.place(state, permit, count, user_paused))
    }

    /// Moves a spare VM to the snapshot at which the sandbox is suspended.
    fn place(
        &self,
        state: &mut State,
        permit: RunPermit,
        count: usize,
        user_paused: bool,
    ) -> Result<usize> {
        let Lifecycle::Suspended(handle) = &state.lifecycle else { return Ok(0) };
        self.tenant.check_open()?;
        let snapshot = &self.tenant.load_snapshot(handle)?;
        snapshot.check()?;
        state.machine = snapshot.machine.clone();
        let placement = self.tenant.plan(&snapshot.memory, count)?;
        let (vm, copied) =
            self.spare(state)?.resume(snapshot, placement, &self.inner.resources, user_paused)?;
        self.occupy(state, vm, permit);
        Ok(copied)
    }

    fn spare(&self, state: &State) -> Result<crate::vm::BareVm> {
        // A sandbox that is never evicted is usually its process's only one, and needs no spares.
        self.tenant.vm_pool.take(&state.machine.shape, !self.is_never_evicted())
    }

    fn occupy(&self, state: &mut State, vm: Vm, permit: RunPermit) {
        permit.set_memory(state.machine.shape.memory_bytes());
        state.lifecycle = Lifecycle::Running(Box::new(Running { vm, _permit: permit }));
        self.inner.gate.touch();
    }

    /// Changes its state. If it had a VM, that is retired and its calls end with `end`.
    pub(super) fn set_lifecycle(&self, state: &mut State, lifecycle: Lifecycle, end: CallEnd) {
        if let Lifecycle::Running(running) = std::mem::replace(&mut state.lifecycle, lifecycle) {
            let shape = running.vm.machine().shape.clone();
            self.tenant.vm_pool.destroy_later(shape, running.vm.retire(end));
        }
        self.tenant.note_change(self.id());
    }

    /// The sandbox as it is now, and how many pages that stored.
    pub(super) fn capture(&self, state: &mut State) -> Result<(Arc<SnapshotHandle>, usize)> {
        if let Lifecycle::Suspended(snapshot) = &state.lifecycle {
            return Ok((snapshot.clone(), 0));
        }
        let vm = state.vm()?;
        let is_first = vm.dirty_baseline().is_none();
        self.freeze(vm);
        let (snapshot, pages) =
            vm.pause().capture(&self.tenant.pools.memory, self.tenant.room())?;
        if is_first {
            self.learn_digests(&snapshot);
        }
        Ok((SnapshotHandle::new(snapshot), pages))
    }

    fn freeze(&self, vm: &Vm) {
        vm.bus().freeze(self.tenant.scaled(FREEZE_LIMIT));
    }

    /// So that a `touch` of a file under a booted machine does not cost its snapshots.
    fn learn_digests(&self, snapshot: &Snapshot) {
        for disk in snapshot.drives.iter().filter_map(Drive::overlay) {
            self.tenant.digests.learn(disk.base());
        }
    }

    fn suspend_locked(&self, state: &mut State) -> Result<()> {
        if matches!(state.lifecycle, Lifecycle::Suspended(_)) {
            return Ok(());
        }
        state.machine.check_can_roll_back()?;
        let timer = self.tenant.metrics.start(Operation::Suspend);
        let vm = state.vm()?;
        // The VM's own copies are about to go, which makes room for the stored ones.
        let room = self.tenant.room_without(vm.measure()?);
        self.freeze(vm);
        let mut paused = vm.pause();
        let (snapshot, pages) = paused.capture(&self.tenant.pools.memory, room)?;
        // It must not take another step, which would be lost.
        paused.set_user_paused(true);
        drop(paused);
        self.set_lifecycle(
            state,
            Lifecycle::Suspended(SnapshotHandle::new(snapshot)),
            CallEnd::Cancelled,
        );
        timer.finish(pages);
        Ok(())
    }

    /// Waits, for a few seconds at most, until the guest has finished what its kernel put off.
    /// Otherwise every copy of its next snapshot would do that work, and pay for those pages, again.
    pub(crate) fn settle(&self) -> Result<()> {
        const QUIET_PAGES: usize = 64;
        const INTERVAL: Duration = Duration::from_millis(100);
        let mut state = self.inner.state.lock();
        let (here, _) = self.capture(&mut state)?;
        // A kernel's first restore starts threads and fills caches, which later ones find ready.
        self.move_to(&mut state, &here)?;
        drop(state);
        for _ in 0..10 {
            std::thread::sleep(self.tenant.scaled(INTERVAL));
            let (_, pages) = self.capture(&mut self.inner.state.lock())?;
            if pages < QUIET_PAGES {
                break;
            }
        }
        Ok(())
    }

    /// Whether it keeps its run slot until its user suspends it.
    pub(crate) fn is_never_evicted(&self) -> bool {
        self.inner.auto_suspend == AutoSuspend::Never
    }

    /// How long it has been idle, unless it is never evicted.
    pub(crate) fn idle_for(&self) -> Option<Duration> {
        self.inner.gate.idle_for().filter(|_| !self.is_never_evicted())
    }

    /// Suspends the sandbox if it is idle, which frees its run slot. Returns whether it did.
    pub(crate) fn try_evict(&self) -> Result<bool> {
        let Some(_pass) = self.inner.gate.take_if_idle() else { return Ok(false) };
        let Some(mut state) = self.inner.state.try_lock() else { return Ok(false) };
        let Some(vm) = state.responsive_vm() else { return Ok(false) };
        match vm.bus().stop_reason() {
            Some(reason) => {
                self.set_lifecycle(&mut state, Lifecycle::Stopped(reason), CallEnd::Cancelled)
            }
            None if vm.bus().is_user_paused() => return Ok(false),
            None => self.suspend_locked(&mut state)?,
        }
        Ok(true)
    }

    /// One step towards suspending a sandbox that has been idle for long enough. Init is asked
    /// whether it is busy in one step, and the answer is used in the next.
    pub(crate) fn suspend_if_idle(&self) -> Result<()> {
        let Some(mut state) = self.inner.state.try_lock() else { return Ok(()) };
        let Some(vm) = state.responsive_vm() else { return Ok(()) };
        let bus = vm.bus();
        let wanted =
            self.inner.auto_suspend == AutoSuspend::EvenWhenBusy || bus.stop_reason().is_some();
        let busy = match bus.take_busy() {
            _ if wanted => false,
            Some(busy) => busy,
            None if bus.ping() => return Ok(()),
            // Without our init there is no telling what it is doing.
            None => true,
        };
        if busy {
            self.inner.gate.touch();
            return vm.give_back_memory();
        }
        drop(state);
        self.try_evict().map(drop).inspect_err(|_| self.inner.gate.touch())
    }

    /// Returns to the host what memory it can without being suspended.
    pub(crate) fn release_clean_pages(&self) -> Result<()> {
        let Some(mut state) = self.inner.state.try_lock() else { return Ok(()) };
        state.responsive_vm().map_or(Ok(()), Vm::give_back_memory)
    }

    /// The memory that only its VM uses, or 0 if that cannot be looked at right now.
    pub(crate) fn measure(&self) -> u64 {
        let state = self.inner.state.try_lock();
        state.and_then(|mut state| state.vm().and_then(Vm::measure).ok()).unwrap_or(0)
    }

    /// What stopping it would free: its VM's own memory, and its unsaved disk writes. One that is
    /// waiting for a disk cannot be stopped, and takes no more memory meanwhile.
    pub(crate) fn reclaimable_bytes(&self) -> u64 {
        const PATIENCE: Duration = Duration::from_secs(1);
        let Some(mut state) = self.inner.state.try_lock_for(self.tenant.scaled(PATIENCE)) else {
            return 0;
        };
        let unspilled = self.tenant.pools.disk.bytes();
        state
            .responsive_vm()
            .map_or(0, |vm| vm.private_bytes() + vm.dirty_disk_bytes().min(unspilled))
    }

    /// Takes its VM away without a checkpoint. It can still be rolled back.
    pub(crate) fn stop(&self, reason: &str) {
        let mut state = self.inner.state.lock();
        if let Ok(vm) = state.vm() {
            vm.bus().fail(reason);
            self.set_lifecycle(&mut state, Lifecycle::Stopped(reason.into()), CallEnd::Cancelled);
        }
    }
}
