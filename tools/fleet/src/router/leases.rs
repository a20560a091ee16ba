//! The leases that this gateway's clients hold. Nodes ask about those that they have anything under.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, LeaseId, LeaseInfo, LeaseRequest, Result};
use parking_lot::Mutex;

use crate::messages::LEASE_TERM;

#[derive(Default)]
pub struct Leases(Mutex<State>);

#[derive(Default)]
struct State {
    all: HashMap<(String, LeaseId), Terms>,
    /// How many there were when those that are long over were last forgotten.
    kept: usize,
}

struct Terms {
    holders: usize,
    /// When it ends, if it has no holder.
    end: Instant,
}

/// A connection's. Dropping it lets go.
pub struct HeldLease {
    leases: Arc<Leases>,
    key: (String, LeaseId),
    linger: Duration,
}

impl Leases {
    /// As a monitor does it, for the connection that has `held`.
    pub fn hold(
        self: &Arc<Self>,
        tenant: &str,
        request: LeaseRequest,
        held: &mut Option<HeldLease>,
    ) -> Result<LeaseInfo> {
        let lease = held
            .get_or_insert_with(|| self.take(tenant, request.id.unwrap_or_else(LeaseId::random)));
        let id = lease.key.1;
        if request.id.is_some_and(|other| other != id) {
            return Err(ErrorKind::Conflict
                .because(format_args!("this connection holds the lease {id} already")));
        }
        lease.linger = Duration::from_millis(request.linger_ms.unwrap_or_default()).min(LEASE_TERM);
        Ok(LeaseInfo { id })
    }

    /// How many more milliseconds each of these that it knows is to last.
    pub fn terms(&self, tenant: &str, ids: &[LeaseId]) -> BTreeMap<LeaseId, u64> {
        let state = self.0.lock();
        let term = |&id: &LeaseId| {
            let terms = state.all.get(&(tenant.into(), id))?;
            let left = if terms.holders > 0 { LEASE_TERM } else { terms.end - Instant::now() };
            Some((id, left.as_millis() as u64))
        };
        ids.iter().filter_map(term).collect()
    }

    fn take(self: &Arc<Self>, tenant: &str, id: LeaseId) -> HeldLease {
        let mut state = self.0.lock();
        if state.all.len() > 2 * state.kept {
            state.all.retain(|_, terms| terms.holders > 0 || terms.end.elapsed() < LEASE_TERM);
            state.kept = state.all.len();
        }
        let key = (tenant.to_owned(), id);
        state
            .all
            .entry(key.clone())
            .or_insert(Terms { holders: 0, end: Instant::now() })
            .holders += 1;
        HeldLease { leases: self.clone(), key, linger: Duration::ZERO }
    }
}

impl Drop for HeldLease {
    fn drop(&mut self) {
        if let Some(terms) = self.leases.0.lock().all.get_mut(&self.key) {
            terms.holders -= 1;
            terms.end = Instant::now() + self.linger;
        }
    }
}
