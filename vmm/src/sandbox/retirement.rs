//! The end of a sandbox that writes volumes. To delete it only dooms it: it is then retired, its
//! volumes are saved, and only after that does it go.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use coppice_api::Result;
use coppice_store::SnapshotHandle;
use coppice_vm::{CallEnd, Capture};
use parking_lot::Mutex;

use super::SandboxInner;
use super::state::Lifecycle;

#[derive(Default)]
pub(crate) struct Retirement {
    doomed: AtomicBool,
    /// Held while its volumes are saved. It has when that last failed.
    pub saving: Mutex<Option<Instant>>,
}

/// What a retired sandbox's volumes are saved from.
pub(crate) struct LastState {
    pub handle: Option<Arc<SnapshotHandle>>,
    /// Its guest had stopped for this reason, so that this is an earlier state.
    pub stop_reason: Option<String>,
}

impl Retirement {
    pub fn doom(&self) {
        self.doomed.store(true, SeqCst);
    }

    pub fn is_doomed(&self) -> bool {
        self.doomed.load(SeqCst)
    }
}

impl SandboxInner {
    pub fn written_volumes(&self) -> impl Iterator<Item = &str> {
        self.volumes.iter().filter(|volume| !volume.read_only).map(|volume| volume.name.as_str())
    }

    /// Ends its calls, undoing an atomic one, and refuses all others. `None` if it has been deleted.
    pub fn retire(&self) -> Result<Option<LastState>> {
        let mut state = self.state.lock();
        let stop_reason = state.vm().ok().and_then(|vm| vm.status().stop_reason);
        let next = match (state.before_atomic_call.clone(), stop_reason, state.vm()) {
            (Some(handle), ..) => Some(Lifecycle::Suspended(handle)),
            (None, Some(reason), _) => Some(Lifecycle::Stopped(reason)),
            (None, None, Ok(vm)) => {
                // No budget is a reason to lose a volume's writes, and the VM's own copies go.
                let captured = vm.capture(Capture { room: u64::MAX, last: true })?;
                Some(Lifecycle::Suspended(SnapshotHandle::new(captured.snapshot)))
            }
            (None, None, Err(_)) => None,
        };
        if let Some(next) = next {
            state.before_atomic_call = None;
            state.transition(next, CallEnd::Deleted);
        }
        state.retired = true;
        Ok(match state.lifecycle() {
            Lifecycle::Suspended(handle) => {
                Some(LastState { handle: Some(handle.clone()), stop_reason: None })
            }
            Lifecycle::Stopped(reason) => {
                let stored = state.written.and_then(|id| self.services.store.as_ref()?.handle(id));
                let handle = stored.or_else(|| state.rollback_target.clone());
                Some(LastState { handle, stop_reason: Some(reason.clone()) })
            }
            _ => None,
        })
    }
}
