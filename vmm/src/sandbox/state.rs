//! A sandbox's state, under a lock that publishes a summary whenever it is released.
//!
//! An operation may hold the lock for as long as a disk takes. Listings and metrics read the
//! summary, and so never wait.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use coppice_snapshot::Memory;
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;

use crate::error::{ErrorKind, Result, deleted, stopped};
use crate::machine::Machine;
use crate::store::{Receipt, SnapshotHandle};
use crate::tenant::RunPermit;
use crate::vm::Vm;

pub(super) struct State {
    pub lifecycle: Lifecycle,
    pub machine: Arc<Machine>,
    /// The snapshot that it last took or moved to, where a rollback goes by default.
    pub rollback_target: Option<Arc<SnapshotHandle>>,
    /// How many rollbacks there have been.
    pub timeline: u64,
    /// Its memory when it was last saved to files, or loaded from them.
    pub saved: Option<Memory>,
    /// It has a record in the store.
    pub receipt: Option<Receipt>,
}

pub(super) enum Lifecycle {
    Running(Box<Running>),
    Suspended(Arc<SnapshotHandle>),
    /// It has no VM and no present state, for this reason. A rollback revives it.
    Stopped(String),
    Deleted,
}

pub(super) struct Running {
    pub vm: Vm,
    pub _permit: RunPermit,
}

/// What a sandbox is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It has a VM, which runs.
    Running,
    /// It has a VM, which [`Sandbox::set_paused`] holds still.
    Paused,
    /// It is only a snapshot, until its next call.
    Suspended,
    /// Its guest has ended. It can still be rolled back.
    Stopped,
}

/// What a sandbox was at the end of its last operation.
#[derive(Clone)]
pub(super) struct Summary {
    pub status: Status,
    pub stop_reason: Option<String>,
    pub machine: Arc<Machine>,
}

pub(super) struct StateLock {
    state: Mutex<State>,
    /// `None` once the sandbox is deleted.
    published: Mutex<Option<Summary>>,
}

pub(super) struct StateGuard<'a> {
    state: MutexGuard<'a, State>,
    published: &'a Mutex<Option<Summary>>,
}

impl State {
    fn summary(&self) -> Option<Summary> {
        let (status, stop_reason) = match &self.lifecycle {
            Lifecycle::Running(running) => match running.vm.bus().stop_reason() {
                None if running.vm.bus().is_user_paused() => (Status::Paused, None),
                None => (Status::Running, None),
                reason => (Status::Stopped, reason),
            },
            Lifecycle::Suspended(_) => (Status::Suspended, None),
            Lifecycle::Stopped(reason) => (Status::Stopped, Some(reason.clone())),
            Lifecycle::Deleted => return None,
        };
        Some(Summary { status, stop_reason, machine: self.machine.clone() })
    }

    /// Its VM, unless that would keep the caller waiting for a disk.
    pub fn responsive_vm(&mut self) -> Option<&mut Vm> {
        self.vm().ok().filter(|vm| !vm.bus().is_stalled())
    }

    pub fn vm(&mut self) -> Result<&mut Vm> {
        match &mut self.lifecycle {
            Lifecycle::Running(running) => Ok(&mut running.vm),
            Lifecycle::Suspended(_) => {
                Err(ErrorKind::WrongState.because("the sandbox is suspended"))
            }
            Lifecycle::Stopped(reason) => Err(stopped(reason)),
            Lifecycle::Deleted => Err(deleted()),
        }
    }
}

impl StateLock {
    pub fn new(state: State) -> Self {
        Self { published: Mutex::new(state.summary()), state: Mutex::new(state) }
    }

    pub fn lock(&self) -> StateGuard<'_> {
        StateGuard { state: self.state.lock(), published: &self.published }
    }

    pub fn try_lock(&self) -> Option<StateGuard<'_>> {
        Some(StateGuard { state: self.state.try_lock()?, published: &self.published })
    }

    pub fn try_lock_for(&self, patience: Duration) -> Option<StateGuard<'_>> {
        Some(StateGuard { state: self.state.try_lock_for(patience)?, published: &self.published })
    }

    /// `None` once the sandbox is deleted.
    pub fn summary(&self) -> Option<Summary> {
        // A guest can stop by itself, between operations.
        drop(self.try_lock());
        self.published.lock().clone()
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
        *self.published.lock() = self.state.summary();
    }
}
