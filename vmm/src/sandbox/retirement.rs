//! The end of a sandbox that writes volumes. To delete it only retires it, and it goes once its volumes
//! have been saved.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use coppice_api::Result;
use coppice_store::SnapshotHandle;
use coppice_vm::{CallEnd, Capture, Then};
use parking_lot::Mutex;

use super::SandboxInner;
use super::state::Lifecycle;

#[derive(Default)]
pub(crate) struct Retirement {
    doomed: AtomicBool,
    /// Held while its volumes are saved.
    pub saving: Mutex<Failures>,
    /// What its saved volumes may lack. Whoever deletes it hears this, whichever thread saved them.
    pub loss: OnceLock<String>,
}

/// Those of the attempts to save a sandbox's volumes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Failures {
    pub last: Option<Instant>,
    /// How often its guest could not flush them.
    pub of_flushes: u8,
}

/// What a retired sandbox's volumes are saved from.
pub(crate) struct LastState {
    pub handle: Arc<SnapshotHandle>,
    /// Why it may lack calls that were answered.
    pub loss: Option<String>,
}

impl Retirement {
    pub fn is_doomed(&self) -> bool {
        self.doomed.load(SeqCst)
    }
}

impl SandboxInner {
    pub fn written_volumes(&self) -> impl Iterator<Item = &str> {
        self.volumes.iter().filter(|volume| !volume.read_only).map(|volume| volume.name.as_str())
    }

    /// Dooms it, ends its calls, undoing an atomic one, and refuses all others. `None` if it has gone.
    pub fn retire(&self) -> Result<Option<LastState>> {
        self.retirement.doomed.store(true, SeqCst);
        let mut state = self.state.lock();
        let stop_reason = state.vm().ok().and_then(|vm| vm.status().stop_reason);
        let next = match (state.before_atomic_call.clone(), stop_reason, state.vm()) {
            (Some(handle), ..) => Some(Lifecycle::Suspended(handle)),
            (None, Some(reason), _) => Some(Lifecycle::Stopped(reason)),
            (None, None, Ok(vm)) => {
                // No budget is a reason to lose a volume's writes, and the VM's own copies go.
                let captured = vm.capture(Capture { room: u64::MAX, then: Then::End })?;
                Some(Lifecycle::Suspended(SnapshotHandle::new(captured.snapshot)))
            }
            (None, None, Err(_)) => None,
        };
        if let Some(next) = next {
            state.before_atomic_call = None;
            state.transition(next, CallEnd::Deleted);
        }
        state.retired = true;
        let loss = match state.lifecycle() {
            Lifecycle::Stopped(reason) => Some(format!("its guest had stopped: {reason}")),
            _ => self.state.loss.lock().as_ref().map(|loss| loss.cause.clone()),
        };
        Ok(state.latest.clone().map(|handle| LastState { handle, loss }))
    }
}
