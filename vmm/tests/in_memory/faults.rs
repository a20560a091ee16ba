//! Making a step of the hypervisor fail or hang, or a worker end.

use std::thread::{self, ThreadId};

use coppice_api::{ErrorKind, Result};
use parking_lot::{Condvar, Mutex};

pub const INJECTED: &str = "an injected fault";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Capture,
    Revert,
    Resume,
    StartCall,
    /// The store asks this in the middle of loading a layer.
    CheckCpu,
}

/// Each fault strikes the next thread that comes to its step, and no other.
#[derive(Default)]
pub struct Faults {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    failing: Vec<Step>,
    hanging: Option<Step>,
    is_hung: bool,
    /// Whose messages count, and how many more of them find their worker alive.
    fuse: Option<(ThreadId, usize)>,
}

/// A thread that hangs until this is dropped.
pub struct Hung<'a>(&'a Faults);

impl Faults {
    /// Replaces the steps that are to fail.
    pub fn fail(&self, steps: &[Step]) {
        self.state.lock().failing = steps.to_vec();
    }

    /// Calls `start`, and waits until the thread that it has started hangs at `step`.
    pub fn hang<T>(&self, step: Step, start: impl FnOnce() -> T) -> (Hung<'_>, T) {
        let mut state = self.state.lock();
        state.hanging = Some(step);
        let started = start();
        self.changed.wait_while(&mut state, |state| !state.is_hung);
        (Hung(self), started)
    }

    /// Does `action`, during which a worker ends after this thread has sent so many `messages`.
    /// Returns `None` if it sent no more than that.
    pub fn end_worker<T>(&self, messages: usize, action: impl FnOnce() -> T) -> Option<T> {
        self.state.lock().fuse = Some((thread::current().id(), messages));
        let done = action();
        self.state.lock().fuse.take().is_none().then_some(done)
    }

    /// Counts a message, and returns whether its worker ends just before.
    pub fn ends_worker(&self) -> bool {
        let fuse = &mut self.state.lock().fuse;
        match *fuse {
            Some((sender, left)) if sender == thread::current().id() => {
                *fuse = left.checked_sub(1).map(|left| (sender, left));
                fuse.is_none()
            }
            _ => false,
        }
    }

    pub fn pass(&self, step: Step) -> Result<()> {
        let mut state = self.state.lock();
        if state.hanging.take_if(|hanging| *hanging == step).is_some() {
            state.is_hung = true;
            self.changed.notify_all();
            self.changed.wait_while(&mut state, |state| state.is_hung);
        }
        let Some(index) = state.failing.iter().position(|failing| *failing == step) else {
            return Ok(());
        };
        state.failing.remove(index);
        Err(ErrorKind::Host.because(INJECTED))
    }
}

impl Drop for Hung<'_> {
    fn drop(&mut self) {
        self.0.state.lock().is_hung = false;
        self.0.changed.notify_all();
    }
}
