//! What the tenant does to a sandbox unasked. One thread does it for all, so none of this waits for
//! long, and a sandbox that is waiting for a disk is passed over.

use std::time::Duration;

use coppice_api::Result;
use coppice_store::AutoSuspend;
use coppice_vm::{Activity, CallEnd};

use super::SandboxInner;
use super::state::{Lifecycle, StateGuard};
use crate::run_slots::Occupant;

/// How long to wait for an operation that holds the state, before the tenant's time scale.
const PATIENCE: Duration = Duration::from_secs(1);

impl Occupant for SandboxInner {
    /// One that makes a golden snapshot is in no catalog, and soon ends.
    fn is_pinned(&self) -> bool {
        self.is_never_evicted() && self.services.catalog.lock().member(self.id).is_some()
    }

    fn idle_for(&self) -> Option<Duration> {
        self.gate.idle_for().filter(|_| !self.is_never_evicted())
    }

    fn try_evict(&self) -> Result<bool> {
        let Some(_pass) = self.gate.take_if_idle() else { return Ok(false) };
        let Some(mut state) = self.state.try_lock() else { return Ok(false) };
        let Some(status) = state.responsive_vm().map(|vm| vm.status()) else { return Ok(false) };
        match status.stop_reason {
            Some(reason) => state.transition(Lifecycle::Stopped(reason), CallEnd::Cancelled),
            None if status.paused => return Ok(false),
            None => self.suspend_locked(&mut state)?,
        }
        Ok(true)
    }
}

impl SandboxInner {
    pub(super) fn is_never_evicted(&self) -> bool {
        self.auto_suspend == AutoSuspend::Never
    }

    /// One step towards suspending a sandbox that has been idle for long enough. Init is asked
    /// whether it is busy in one step, and the answer is used in the next.
    pub fn suspend_if_idle(&self) -> Result<()> {
        let Some(mut state) = self.state.try_lock() else { return Ok(()) };
        let Some(vm) = state.responsive_vm() else { return Ok(()) };
        let regardless =
            self.auto_suspend == AutoSuspend::EvenWhenBusy || vm.status().stop_reason.is_some();
        match if regardless { Activity::Quiet } else { vm.activity()? } {
            Activity::Unknown => Ok(()),
            Activity::Busy => {
                self.gate.touch();
                vm.release_clean_pages(Duration::MAX)
            }
            Activity::Quiet => {
                drop(state);
                self.try_evict().map(drop).inspect_err(|_| self.gate.touch())
            }
        }
    }

    /// Returns to the host what memory it can without being suspended.
    pub fn release_clean_pages(&self, idle: Duration) -> Result<()> {
        let Some(mut state) = self.state.try_lock() else { return Ok(()) };
        state.vm().map_or(Ok(()), |vm| vm.release_clean_pages(idle))
    }

    /// The memory that only its VM uses, or 0 if that cannot be looked at right now.
    pub fn measure(&self) -> u64 {
        let state = self.state.try_lock();
        state.and_then(|mut state| state.vm().ok()?.measure().ok()).unwrap_or(0)
    }

    /// What stopping it would free: its VM's own memory, and its unsaved disk writes. One in this
    /// process that is waiting for a disk takes no more memory meanwhile.
    pub fn reclaimable_bytes(&self) -> u64 {
        let Some(mut state) = self.state_soon() else { return 0 };
        let Ok(vm) = state.vm() else { return 0 };
        if vm.is_stalled() {
            // A worker may only be saying so, and can be killed whatever it waits for.
            return vm.status().pid.and_then(|_| vm.measure().ok()).unwrap_or(0);
        }
        let unspilled = self.services.budget.pools.disk.bytes();
        vm.measure().unwrap_or(0) + vm.dirty_disk_bytes().unwrap_or(0).min(unspilled)
    }

    /// Takes its VM away without a checkpoint, unless it is held up. It can still be rolled back.
    pub fn try_stop(&self, reason: &str) {
        if let Some(mut state) = self.state_soon()
            && state.vm().is_ok()
        {
            state.stop(reason);
        }
    }

    /// Whether an operation has held its state for so long that it must be waiting for a disk.
    pub fn is_held_up(&self) -> bool {
        self.state_soon().is_none()
    }

    pub(super) fn state_soon(&self) -> Option<StateGuard<'_>> {
        self.state.try_lock_for(self.services.scaled(PATIENCE))
    }
}
