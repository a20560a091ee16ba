//! A sandbox on its way to another node.

use coppice_api::{Error, ErrorKind, Result};
use coppice_store::{SandboxWrite, ToldLoss};
use coppice_vm::{CallEnd, CancelToken};

use super::SandboxInner;
use super::call_gate::{Access, Claim};
use super::state::Lifecycle;

impl SandboxInner {
    /// All of it, and the loss that it has yet to report. One that runs is refused, unless it may be
    /// suspended.
    pub fn to_bundle(
        &self,
        may_suspend: bool,
        cancel: &CancelToken,
    ) -> Result<(SandboxWrite, Option<ToldLoss>)> {
        let refuse = |why| ErrorKind::WrongState.because(why);
        let endpoints = &self.resources.endpoints;
        let has_endpoint = endpoints.vsock_path.is_some() || !endpoints.taps.is_empty();
        if has_endpoint || !self.volumes.is_empty() || !self.secrets().is_empty() {
            return Err(refuse("a sandbox with a volume, a secret, a socket or a TAP cannot move"));
        }
        let claim = Claim::new(Access::Exclusive, "a move");
        let _pass = may_suspend.then(|| self.enter_gate(claim, cancel)).transpose()?;
        let mut state = self.state.lock();
        state.check_exists()?;
        state.machine.check_can_roll_back()?;
        match state.vm().map(|vm| vm.status().stop_reason) {
            Ok(_) if !may_suspend => return Err(refuse("the sandbox is running")),
            Ok(Some(reason)) => state.transition(Lifecycle::Stopped(reason), CallEnd::Cancelled),
            Ok(None) => self.suspend_locked(&mut state)?,
            Err(_) => {}
        }
        let (handle, stop_reason) = match (state.lifecycle(), &state.rollback_target) {
            (Lifecycle::Suspended(handle), _) => (handle.clone(), None),
            (Lifecycle::Stopped(reason), Some(target)) => (target.clone(), Some(reason.clone())),
            _ => return Err(refuse("the sandbox has no snapshot")),
        };
        let write = self.describe(&mut state, handle, stop_reason).ok_or_else(Error::deleted)?;
        Ok((write, self.state.loss.lock().as_ref().map(Into::into)))
    }
}
