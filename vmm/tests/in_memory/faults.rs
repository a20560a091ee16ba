//! Making a step of the hypervisor fail, or hang.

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
