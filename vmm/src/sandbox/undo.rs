//! The way back from an atomic call, and keeping both of its ends off the caller's clock.
//!
//! A model thinks for a second between calls. So the snapshot for the next call is taken then, and
//! serves for as long as the guest does nothing. And a caller that needs no count of pages is answered
//! before the undo, which whoever next locks the state carries out first.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::Duration;

use coppice_api::{Result, host};
use coppice_confine::monitor::Role;
use coppice_store::SnapshotHandle;
use coppice_vm::{Capture, Then};
use parking_lot::Mutex;

use super::SandboxInner;
use super::lifecycle::Wake;
use super::state::State;

/// So that one slow undo keeps no other waiting.
const THREADS: usize = 2;
/// A kernel goes on clearing up after a call, which a snapshot is not to catch half way.
const QUIET: Duration = Duration::from_millis(50);
/// The most that is stored for a call which may never come, and its largest share of the budget's room.
const AHEAD_BYTES: u64 = 64 << 20;
const AHEAD_SHARE: u64 = 8;

/// What an atomic call goes back to. It never enters the tree.
pub(super) struct UndoPoint {
    pub handle: Arc<SnapshotHandle>,
    /// How many pages were stored for it.
    pub pages: usize,
    pub timeline: u64,
}

impl UndoPoint {
    /// Whether the guest had nothing running, without which no snapshot serves a later call.
    pub fn was_idle(&self) -> bool {
        self.handle.resident().is_some_and(|snapshot| snapshot.devices.is_idle())
    }
}

/// The threads that undo calls which have been answered. They end when this is dropped.
pub(crate) struct Undoer(Sender<Weak<SandboxInner>>);

impl Undoer {
    pub fn start() -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let receiver = Arc::new(Mutex::new(receiver));
        for _ in 0..THREADS {
            let receiver = receiver.clone();
            Role::Control
                .spawn("undo", move || serve(&receiver))
                .map_err(host("start a thread"))?;
        }
        Ok(Self(sender))
    }
}

fn serve(receiver: &Mutex<Receiver<Weak<SandboxInner>>>) {
    for sandbox in std::iter::from_fn(|| receiver.lock().recv().ok()) {
        if let Some(sandbox) = sandbox.upgrade() {
            sandbox.finish_undo();
        }
    }
}

impl SandboxInner {
    /// The sandbox as it is now.
    pub(super) fn undo_point(&self, state: &mut State) -> Result<UndoPoint> {
        state.expects_atomic_call = false;
        let timeline = state.timeline;
        if let Some(snapshot) = state.vm()?.unchanged_since() {
            return Ok(UndoPoint { handle: SnapshotHandle::new(snapshot), pages: 0, timeline });
        }
        let present = self.capture(state)?;
        Ok(UndoPoint { handle: present.handle, pages: present.pages, timeline })
    }

    /// Goes back, and returns how many pages that moved. Unless they are to be counted, it may only
    /// see to it that this comes before all else.
    pub(super) fn undo(
        self: &Arc<Self>,
        state: &mut State,
        point: UndoPoint,
        count_pages: bool,
    ) -> usize {
        if !count_pages && state.vm().is_ok_and(|vm| vm.is_unobserved()) {
            state.timeline += 1;
            state.pending_undo = Some(point.handle);
            // With no thread to hear of it, it is left to the next operation.
            let _ = self.services.undoer.0.send(Arc::downgrade(self));
            return 0;
        }
        // If its worker has ended, that has cost nothing but this call.
        self.state.loss.lock().take();
        let moved = self.move_to(state, &point.handle);
        // It is undone all the same, and its next call meets the cause if that is still there.
        let warn = |error: &_| tracing::warn!("{} is rolled back, but suspended: {error}", self.id);
        moved.inspect_err(warn).map_or(0, |moved| moved.pages)
    }

    fn finish_undo(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if std::mem::take(&mut state.wants_wake)
            && let Err(error) = self.wake_if_room(&mut state, Wake::default())
        {
            tracing::warn!("{} is rolled back, but suspended: {error}", self.id);
        }
    }

    /// Takes the snapshot for its next atomic call, if its last was kept and it has been quiet since.
    pub fn capture_ahead(&self, idle: Duration) {
        if idle < self.services.scaled(QUIET) {
            return;
        }
        let Some(mut state) = self.state.try_lock() else { return };
        if std::mem::take(&mut state.expects_atomic_call)
            && let Some(vm) = state.responsive_vm()
            && vm.unchanged_since().is_none()
        {
            let room = (self.services.budget.room() / AHEAD_SHARE).min(AHEAD_BYTES);
            // The VM keeps it as its baseline. If this fails, that call tries again.
            let _ = vm.capture(Capture { room, then: Then::GoOn });
        }
    }
}
