//! Holding users' processes still across a snapshot, so that in each copy of it they go on only
//! with fresh entropy and the right time.

use super::{Call, Role, Stage};
use crate::cgroup::Cgroup;
use crate::client::Stream;
use crate::interpreter::ACTIVE;

impl Call {
    /// Whether it has something of a user's running, which the monitor would not know of.
    pub fn runs_unseen(&self) -> bool {
        match (&self.role, self.stage) {
            (Role::Service(service), _) => service.works_between_calls,
            (_, Stage::Running(_) | Stage::Connected(_)) => self.client.is_none(),
            (_, Stage::Reaped(_) | Stage::Ended) => {
                self.cgroup.as_ref().is_some_and(Cgroup::populated)
            }
        }
    }

    /// The service that it is a connection to.
    pub fn connected_to(&self) -> Option<u64> {
        match self.stage {
            Stage::Connected(service) => Some(service),
            _ => None,
        }
    }

    /// An idle service is left alone, since freezing would wake its threads and dirty their pages.
    pub fn freeze(&mut self, has_caller: bool) {
        let is_idle = self.as_service().is_some_and(|it| !it.works_between_calls && !has_caller);
        if let Some(cgroup) = self.cgroup.as_mut().filter(|_| !is_idle) {
            cgroup.set_frozen(true);
        }
    }

    pub fn thaw(&mut self) {
        if let Some(cgroup) = &mut self.cgroup {
            cgroup.set_frozen(false);
        }
    }

    /// After each cell, an interpreter's keeper prints whether threads or timers go on.
    pub(super) fn hear_keeper(&mut self) {
        let is_active = self.logs[Stream::Stdout as usize].last() == Some(ACTIVE);
        if self.as_service().is_some_and(|service| service.name.is_interpreter()) {
            let works = is_active || self.is_busy();
            if let Some(service) = self.as_service_mut() {
                service.works_between_calls = works;
            }
        }
    }
}
