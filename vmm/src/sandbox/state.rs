//! A sandbox's state, under a lock that publishes a summary whenever it is released.
//!
//! An operation may hold the lock for as long as a disk takes. Listings, metrics and the store's
//! writer read the summary, and so never wait.
//!
//! Whoever takes the lock first sees to a call that has yet to be undone, and to a worker that has
//! ended, so no operation finds either.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use coppice_api::{Error, ErrorKind, LayerId, Moved, Result, SandboxId, Status};
use coppice_machine::Machine;
use coppice_snapshot::Memory;
use coppice_store::SnapshotHandle;
use coppice_vm::{CallEnd, CancelToken, Vm, VmStatus};
use parking_lot::{Mutex, MutexGuard};

use super::loss::Loss;
use super::{SandboxInner, Services};
use crate::metrics::Operation;
use crate::run_slots::RunPermit;

const STARTING: &str = "it is starting";

pub(super) struct State {
    lifecycle: Lifecycle,
    /// While it runs, its VM has the latest settings of its devices.
    pub machine: Arc<Machine>,
    /// The snapshot that it last took or moved to, where a rollback goes by default.
    pub rollback_target: Option<Arc<SnapshotHandle>>,
    /// How many rollbacks there have been.
    pub timeline: u64,
    /// Its memory when it was last saved to files, or loaded from them.
    pub saved: Option<Memory>,
    /// Its state at the start of the atomic call that is under way, if one is.
    pub before_atomic_call: Option<Arc<SnapshotHandle>>,
    /// The same for one that has failed and been answered, until it is undone.
    pub pending_undo: Option<Arc<SnapshotHandle>>,
    /// That undo has left it suspended, which nobody asked for.
    pub wants_wake: bool,
    /// Its last atomic call was kept, and the next has no snapshot yet.
    pub expects_atomic_call: bool,
    /// The state that was last given to the store, if it has gone straight on from there.
    pub written: Option<LayerId>,
    /// Its record is to be written again, once this state is published.
    pub changed: bool,
    /// Only for one that writes volumes: its last capture, or the last state that it went to.
    pub latest: Option<Arc<SnapshotHandle>>,
    /// It is kept only until its volumes have been saved, and can change no more.
    pub retired: bool,
    next_transition: Option<CancelToken>,
}

pub(super) enum Lifecycle {
    /// It has yet to get the VM in which it boots.
    Starting,
    Running {
        vm: Box<dyn Vm>,
        _permit: RunPermit<SandboxInner>,
    },
    Suspended(Arc<SnapshotHandle>),
    /// It has no VM and no present state, for this reason. A rollback revives it.
    Stopped(String),
    Deleted,
}

/// What a sandbox was at the end of its last operation.
#[derive(Clone)]
pub(crate) struct Summary {
    pub status: Status,
    pub stop_reason: Option<String>,
    pub pid: Option<u32>,
    pub machine: Arc<Machine>,
    pub has_vm: bool,
    /// The snapshot that its next one will be written against.
    pub rollback_target: Option<LayerId>,
}

pub(super) struct StateLock {
    id: SandboxId,
    state: Mutex<State>,
    /// `None` once the sandbox is deleted.
    published: Mutex<Option<Summary>>,
    /// What its next caller is to be told.
    pub loss: Mutex<Option<Loss>>,
    services: Arc<Services>,
}

pub(super) struct StateGuard<'a> {
    state: MutexGuard<'a, State>,
    lock: &'a StateLock,
}

impl State {
    pub fn new(lifecycle: Lifecycle, machine: Arc<Machine>) -> Self {
        Self {
            lifecycle,
            machine,
            rollback_target: None,
            timeline: 0,
            saved: None,
            before_atomic_call: None,
            pending_undo: None,
            wants_wake: false,
            expects_atomic_call: false,
            written: None,
            changed: false,
            latest: None,
            retired: false,
            next_transition: None,
        }
    }

    pub fn suspended_at(handle: Arc<SnapshotHandle>) -> Self {
        let state = Self::new(Lifecycle::Suspended(handle.clone()), handle.machine.clone());
        Self { rollback_target: Some(handle), ..state }
    }

    pub fn lifecycle(&self) -> &Lifecycle {
        &self.lifecycle
    }

    pub fn is_suspended(&self) -> bool {
        matches!(self.lifecycle, Lifecycle::Suspended(_))
    }

    pub fn check_exists(&self) -> Result<()> {
        let is_gone = self.retired || matches!(self.lifecycle, Lifecycle::Deleted);
        if is_gone { Err(Error::deleted()) } else { Ok(()) }
    }

    /// Every change of state is made here. If it had a VM, that is stopped and its calls end with
    /// `end`.
    pub fn transition(&mut self, to: Lifecycle, end: CallEnd) {
        self.changed |= !matches!(to, Lifecycle::Running { .. });
        self.wants_wake = false;
        if let Lifecycle::Running { vm, _permit } = std::mem::replace(&mut self.lifecycle, to) {
            self.machine = vm.machine().clone();
            vm.stop(end);
        }
        if let Lifecycle::Suspended(handle) = &self.lifecycle {
            self.machine = handle.machine.clone();
            self.note_latest(&handle.clone());
        }
        if let Some(waiters) = self.next_transition.take() {
            waiters.cancel();
        }
    }

    pub fn note_latest(&mut self, handle: &Arc<SnapshotHandle>) {
        self.latest.iter_mut().for_each(|latest| *latest = handle.clone());
    }

    /// A token that is cancelled at its next transition.
    pub fn next_transition(&mut self) -> &CancelToken {
        self.next_transition.get_or_insert_default()
    }

    pub fn vm(&mut self) -> Result<&mut dyn Vm> {
        match &mut self.lifecycle {
            Lifecycle::Running { vm, .. } => Ok(&mut **vm),
            Lifecycle::Suspended(_) => {
                Err(ErrorKind::WrongState.because("the sandbox is suspended"))
            }
            Lifecycle::Starting => Err(Error::stopped(STARTING)),
            Lifecycle::Stopped(reason) => Err(Error::stopped(reason)),
            Lifecycle::Deleted => Err(Error::deleted()),
        }
    }

    /// Its VM, unless that would keep the caller waiting for a disk.
    pub fn responsive_vm(&mut self) -> Option<&mut dyn Vm> {
        self.vm().ok().filter(|vm| !vm.is_stalled())
    }

    fn summary(&self) -> Option<Summary> {
        let (status, stop_reason) = match &self.lifecycle {
            Lifecycle::Starting => (Status::Stopped, Some(STARTING.into())),
            Lifecycle::Running { vm, .. } => match vm.status() {
                VmStatus { stop_reason: None, paused: true, .. } => (Status::Paused, None),
                VmStatus { stop_reason: None, paused: false, .. } => (Status::Running, None),
                VmStatus { stop_reason, .. } => (Status::Stopped, stop_reason),
            },
            Lifecycle::Suspended(_) => (Status::Suspended, None),
            Lifecycle::Stopped(reason) => (Status::Stopped, Some(reason.clone())),
            Lifecycle::Deleted => return None,
        };
        let vm = match &self.lifecycle {
            Lifecycle::Running { vm, .. } => Some(vm),
            _ => None,
        };
        Some(Summary {
            status,
            stop_reason,
            pid: vm.and_then(|vm| vm.status().pid),
            machine: vm.map_or(&self.machine, |vm| vm.machine()).clone(),
            has_vm: vm.is_some(),
            rollback_target: self.rollback_target.as_ref().map(|target| target.id),
        })
    }
}

impl StateLock {
    pub fn new(id: SandboxId, state: State, services: Arc<Services>) -> Self {
        let published = Mutex::new(state.summary());
        Self { id, state: Mutex::new(state), published, loss: Mutex::default(), services }
    }

    pub fn lock(&self) -> StateGuard<'_> {
        self.guard(self.state.lock())
    }

    /// This never waits for a VM, and so takes an undo that is still to come as under way.
    pub fn try_lock(&self) -> Option<StateGuard<'_>> {
        let state = self.state.try_lock().filter(|state| state.pending_undo.is_none());
        state.map(|state| self.guard(state))
    }

    pub fn try_lock_for(&self, patience: Duration) -> Option<StateGuard<'_>> {
        self.state.try_lock_for(patience).map(|state| self.guard(state))
    }

    fn guard<'a>(&'a self, state: MutexGuard<'a, State>) -> StateGuard<'a> {
        let mut guard = StateGuard { state, lock: self };
        if let Some(target) = guard.pending_undo.take() {
            match self.revert(&mut guard, &target) {
                Some(moved) => self.services.metrics.add_pages(Operation::Exec, moved.pages),
                None => guard.wants_wake = true,
            }
        }
        guard.recover_from_worker();
        guard
    }

    /// Makes the sandbox `target` in place, if it has a VM that can go there. Otherwise this leaves it
    /// suspended there, and returns `None`.
    pub fn revert(&self, state: &mut State, target: &Arc<SnapshotHandle>) -> Option<Moved> {
        state.note_latest(target);
        if let Ok(vm) = state.vm()
            && let Some(snapshot) = target.resident()
        {
            match vm.revert(&snapshot) {
                Ok(Some(moved)) => return Some(moved),
                Ok(None) => {}
                Err(error) => {
                    self.services.metrics.failed_reverts.inc();
                    let id = self.id;
                    tracing::warn!("{id} gets a new VM, since a rollback in place failed: {error}");
                }
            }
        }
        state.transition(Lifecycle::Suspended(target.clone()), CallEnd::RolledBack);
        None
    }

    /// `None` once the sandbox is deleted.
    pub fn summary(&self) -> Option<Summary> {
        // A guest can stop by itself, between operations.
        drop(self.try_lock());
        self.published.lock().clone()
    }
}

impl StateGuard<'_> {
    /// If its worker has ended, takes it back to that one's last capture or revert, and returns true.
    pub fn recover_from_worker(&mut self) -> bool {
        let Some(lost) = self.vm().ok().and_then(|vm| vm.loss()) else { return false };
        let reason = lost.reason;
        tracing::warn!("{} has lost its VM: {reason}", self.lock.id);
        let lifecycle = match lost.last_state {
            Some((snapshot, time)) => {
                if lost.has_worked {
                    *self.lock.loss.lock() = Some(Loss::of_worker(&reason, time));
                }
                Lifecycle::Suspended(SnapshotHandle::new(snapshot))
            }
            None => Lifecycle::Stopped(reason.clone()),
        };
        self.transition(lifecycle, CallEnd::GuestFailed(reason));
        true
    }

    /// Takes its VM away. That is published first, since whoever hears of it from a call may ask next.
    pub fn stop(&mut self, reason: &str) {
        if let Some(summary) = &mut *self.lock.published.lock() {
            summary.status = Status::Stopped;
            summary.stop_reason = Some(reason.into());
        }
        self.transition(Lifecycle::Stopped(reason.into()), CallEnd::GuestFailed(reason.into()));
    }
}

impl Deref for StateGuard<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for StateGuard<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for StateGuard<'_> {
    fn drop(&mut self) {
        *self.lock.published.lock() = self.state.summary();
        if std::mem::take(&mut self.state.changed) {
            self.lock.services.catalog.lock().note_change(self.lock.id);
        }
    }
}
