//! Acting on a sandbox whose worker may end at any moment.

use coppice_api::Result;

use super::SandboxInner;
use super::state::{State, StateGuard};

impl SandboxInner {
    /// Does something that needs the sandbox's present state. If its worker has ended, before or
    /// meanwhile, that is done again with what is left, unless the caller has to be told of a loss.
    pub(super) fn with_state<T>(&self, action: impl Fn(&mut State) -> Result<T>) -> Result<T> {
        self.with_locked_state(&mut self.state.lock(), action)
    }

    pub(super) fn with_locked_state<T>(
        &self,
        state: &mut StateGuard<'_>,
        action: impl Fn(&mut State) -> Result<T>,
    ) -> Result<T> {
        self.report_loss()?;
        match action(state) {
            Err(_) if state.recover_from_worker() => {
                self.report_loss().and_then(|()| action(state))
            }
            done => done,
        }
    }

    /// Does something that needs its VM. If that fails because its worker has ended, the error is
    /// what that has cost the sandbox, if anything.
    pub(super) fn try_in_vm<T>(
        &self,
        state: &mut StateGuard<'_>,
        action: impl FnOnce(&mut State) -> Result<T>,
    ) -> Result<T> {
        let done = action(state);
        if done.is_err() && state.recover_from_worker() {
            self.report_loss()?;
        }
        done
    }
}
