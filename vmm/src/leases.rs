//! Which leases there are, who holds each, and what is under it.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, LeaseId, Result, SandboxId};

#[derive(Default)]
pub struct Leases(HashMap<LeaseId, Terms>);

struct Terms {
    sandboxes: BTreeSet<SandboxId>,
    holders: usize,
    /// When it was found in the store, or its last holder let go.
    since: Instant,
    /// How long it waits from then, unless it is from the store.
    linger: Option<Duration>,
}

impl Leases {
    /// Enters a lease, unless it is known. With no holder it is waiting for one to come back.
    pub fn enter(&mut self, id: LeaseId) {
        let since = Instant::now();
        let new = || Terms { sandboxes: BTreeSet::new(), holders: 0, since, linger: None };
        self.0.entry(id).or_insert_with(new);
    }

    pub fn hold(&mut self, id: LeaseId) {
        self.enter(id);
        self.0.entry(id).and_modify(|terms| terms.holders += 1);
    }

    /// If that was its last holder and it is not to `linger`, ends it and returns its sandboxes.
    pub fn let_go(&mut self, id: LeaseId, linger: Duration) -> Option<BTreeSet<SandboxId>> {
        let terms = self.0.get_mut(&id)?;
        terms.holders -= 1;
        terms.since = Instant::now();
        terms.linger = Some(linger);
        let is_over = terms.holders == 0 && linger.is_zero();
        is_over.then(|| self.0.remove(&id))?.map(|terms| terms.sandboxes)
    }

    /// Ends those whose holders have not come back in time, and returns their sandboxes.
    pub fn end_unclaimed(&mut self, grace: Duration) -> Vec<(LeaseId, BTreeSet<SandboxId>)> {
        let is_over = |_: &_, terms: &mut Terms| {
            terms.holders == 0 && terms.since.elapsed() >= terms.linger.unwrap_or(grace)
        };
        self.0.extract_if(is_over).map(|(id, terms)| (id, terms.sandboxes)).collect()
    }

    /// The sandboxes under a lease that has not ended.
    pub fn sandboxes(&mut self, id: LeaseId) -> Result<&mut BTreeSet<SandboxId>> {
        self.0.get_mut(&id).map(|terms| &mut terms.sandboxes).ok_or_else(|| ended(id))
    }

    /// Fails if one is given that has ended.
    pub fn check(&self, id: Option<LeaseId>) -> Result<()> {
        id.filter(|id| !self.0.contains_key(id)).map_or(Ok(()), |id| Err(ended(id)))
    }
}

fn ended(id: LeaseId) -> coppice_api::Error {
    ErrorKind::NotFound.because(format_args!("there is no lease {id}: it may have ended"))
}
