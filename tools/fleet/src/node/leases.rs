//! Keeping leases alive in the monitors, for as long as a gateway holds them for a client.
//!
//! A lease ends early only on the word of every gateway. So no failure of the network deletes a sandbox.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::routes::LEASE;
use coppice_api::{LeaseId, LeaseInfo, LeaseRequest, Result, host};
use coppice_gateway::monitor;
use futures_util::future::join_all;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;

use super::Node;
use super::tenant::Tenant;
use crate::messages::{LEASE_TERM, LEASES};
use crate::peer::{BRIEF, Failure, within};

/// A lease is renewed once this much of its term has passed.
const RENEW_AFTER: Duration = Duration::from_secs(60);
/// Ends that are this close are taken to be the same.
const SLACK: Duration = Duration::from_secs(2);

impl Node {
    pub(super) async fn renew_leases(self: Arc<Self>) -> Result<()> {
        let mut outcome = Ok(());
        for tenant in self.tenants() {
            outcome = outcome.and(self.renew_leases_of(&tenant).await);
        }
        outcome
    }

    async fn renew_leases_of(&self, tenant: &Tenant) -> Result<()> {
        let ids = tenant.memory.lock().inventory.leases.clone();
        tenant.memory.lock().leases.retain(|_, end| *end > Instant::now());
        if ids.is_empty() {
            return Ok(());
        }
        let members = self.members();
        let answers = join_all(members.gateways.iter().map(async |&ip| {
            within(BRIEF, self.peers.gateway(ip, &tenant.name).ask(&LEASES, &ids)).await
        }));
        let answers = answers.await;
        let is_known = |answer: &Result<_, _>| {
            matches!(answer, Ok(_) | Err(Failure::Unreached { is_absent: true, .. }))
        };
        let is_unsure = !answers.iter().all(is_known);
        for id in ids {
            let longest = answers.iter().flatten().filter_map(|terms| terms.get(&id)).max();
            match longest {
                _ if is_unsure => tenant.set_term(id, LEASE_TERM).await?,
                Some(&ms) => tenant.set_term(id, Duration::from_millis(ms)).await?,
                // Its gateway has ended. It lasts for the rest of its term, for its client to come back.
                None => {}
            }
        }
        Ok(())
    }
}

impl Tenant {
    /// Lets something be made under a lease.
    pub async fn open_lease(&self, id: Option<LeaseId>) -> Result<()> {
        match id {
            Some(id) => self.set_term(id, LEASE_TERM).await,
            None => Ok(()),
        }
    }

    /// The lease is taken on a connection of its own, and lingers once that has closed.
    async fn set_term(&self, id: LeaseId, term: Duration) -> Result<()> {
        let end = Instant::now() + term;
        let known = self.memory.lock().leases.get(&id).copied();
        let may_be_earlier = if term == LEASE_TERM { RENEW_AFTER } else { SLACK };
        if known.is_some_and(|known| known <= end + SLACK && end <= known + may_be_earlier) {
            return Ok(());
        }
        let stream = TokioIo::new(self.monitor.process.connect().await?);
        let (mut sender, connection) =
            http1::handshake(stream).await.map_err(host("renew a lease"))?;
        tokio::spawn(connection);
        let request = LeaseRequest { id: Some(id), linger_ms: Some(term.as_millis() as u64) };
        let response = sender.send_request(monitor::encode(&LEASE.at([]), &request)?).await;
        monitor::decode::<LeaseInfo>(response.map_err(host("renew a lease"))?).await?;
        self.memory.lock().leases.insert(id, end);
        Ok(())
    }
}
