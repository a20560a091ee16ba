//! A call in a fork that lasts no longer than the call.

use std::time::Duration;

use super::{Access, Call, Claim, GiveUp, Options, Outcome, Sandbox};
use crate::error::Result;

/// How long a throwaway outlives its call's time limit in a store, if we die under it.
const AFTERLIFE: Duration = Duration::from_secs(600);

impl Sandbox {
    pub(crate) fn in_throwaway(&self, call: &Call, give_up: GiveUp<'_>) -> Result<Outcome> {
        let mut options = Options::default();
        options.tags.labels.insert("coppice".into(), "tool".into());
        options.tags.ttl = call.timeout.map(|limit| limit + self.tenant.scaled(AFTERLIFE));

        let pass = self.enter_gate(
            Claim { limit: call.timeout, ..Claim::new(Access::Shared, "a fork") },
            give_up,
        )?;
        self.tenant.make_room();
        let mut state = self.inner.state.lock();
        state.machine.check_can_roll_back()?;
        let (snapshot, _) = self.capture(&mut state)?;
        let child = [self.inner.pass_settings_to(options)].into_iter();
        let (_, children) = self.tenant.add_fork(self.id(), &snapshot, child)?;
        drop((state, pass, snapshot));

        let (child, _) = &children[0];
        let outcome = child.exec_unless(call, give_up);
        child.discard();
        outcome
    }
}
