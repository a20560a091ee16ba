//! Emptying the node, because an operator has asked or its pod is ending.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, Result, Subject};
use futures_util::{StreamExt, stream};

use super::Node;
use super::departures::Purpose;
use super::tenant::{self, Tenant};

const AT_ONCE: usize = 8;
/// New requests are held back for a tenth of the drain so far, within these bounds.
const SHORTEST_HOLD: Duration = Duration::from_millis(250);
const LONGEST_HOLD: Duration = Duration::from_secs(5);
/// How long an ending pod goes on moving, once it has stopped waiting for calls.
const OVERTIME: Duration = Duration::from_secs(120);
/// How long it then has to copy what is left to the registry.
const LAST_COPIES: Duration = Duration::from_secs(120);
/// Long enough for gateways to hear of a change, and stop asking here.
const LINGER: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Progress {
    since: Option<Instant>,
    pub is_done: bool,
    pub trouble: Option<String>,
}

impl Node {
    /// One pass over all that the node has.
    pub(super) async fn drain_if_asked(self: Arc<Self>) -> Result<()> {
        if !self.is_draining() {
            *self.drain.lock() = Progress::default();
            return Ok(());
        }
        let since = *self.drain.lock().since.get_or_insert_with(Instant::now);
        let mut outcome = Ok(());
        for tenant in self.tenants() {
            outcome = outcome.and(self.drain_tenant(&tenant, since).await);
        }
        let is_done = outcome.is_ok() && self.is_empty().await?;
        let trouble = outcome.as_ref().err().map(ToString::to_string);
        *self.drain.lock() = Progress { since: Some(since), is_done, trouble };
        outcome
    }

    /// The snapshots go last, since a sandbox takes its own along.
    async fn drain_tenant(self: &Arc<Self>, tenant: &Arc<Tenant>, since: Instant) -> Result<()> {
        let inventory = tenant.inventory().await?;
        let active = inventory.active.iter().map(|&id| (Subject::Sandbox(id), true));
        let resting = inventory.resting.iter().map(|&id| (Subject::Sandbox(id), false));
        self.send_all(tenant, active.chain(resting).collect(), since).await?;
        let inventory = tenant.inventory().await?;
        if tenant::sandboxes(&inventory).next().is_none() {
            self.send_all(
                tenant,
                tenant::snapshots(&inventory).map(|it| (it, false)).collect(),
                since,
            )
            .await?;
        }
        Ok(())
    }

    async fn send_all(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        all: Vec<(Subject, bool)>,
        since: Instant,
    ) -> Result<()> {
        let moves =
            stream::iter(all).map(|(subject, runs)| self.evict(tenant, subject, runs, since));
        moves
            .buffer_unordered(AT_ONCE)
            .fold(Ok(()), async |outcome, moved| outcome.and(moved))
            .await
    }

    async fn evict(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        subject: Subject,
        runs: bool,
        since: Instant,
    ) -> Result<()> {
        if !self.is_draining() {
            return Ok(());
        }
        let mut to = self.find_room(&tenant.name, subject, runs, false).await;
        if to.is_none() && runs {
            to = self.find_room(&tenant.name, subject, false, false).await;
        }
        let to = to.ok_or_else(|| ErrorKind::Unavailable.because("no other node is ready"))?;
        if since.elapsed() > self.flags.drain_patience {
            tenant.gates.get(subject).clear();
        }
        let hold = (since.elapsed() / 10).clamp(SHORTEST_HOLD, LONGEST_HOLD);
        self.send(tenant, subject, to, Purpose::Drain(hold)).await.map(drop)
    }

    async fn is_empty(&self) -> Result<bool> {
        let Ok(_nothing_comes) = self.admissions.try_write() else { return Ok(false) };
        for tenant in self.tenants() {
            tenant.measure().await?;
            let inventory = tenant.inventory().await?;
            if tenant::sandboxes(&inventory).chain(tenant::snapshots(&inventory)).next().is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns when the process may end. What could not be moved stays in the store and in the registry.
    pub(super) async fn leave(self: &Arc<Self>) {
        tracing::info!("draining");
        self.is_terminating.store(true, Ordering::Relaxed);
        let deadline = Instant::now() + self.flags.drain_patience + OVERTIME;
        let has_others = || self.members().open().any(|member| member.store != self.store);
        while !self.drain.lock().is_done && Instant::now() < deadline && has_others() {
            tokio::time::sleep(POLL).await;
        }
        match tokio::time::timeout(LAST_COPIES, self.sign_off()).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!("this node leaves its store in the fleet: {error}"),
            Err(_) => {
                tracing::warn!("this node leaves its store in the fleet: the registry is too slow")
            }
        }
    }

    async fn sign_off(self: &Arc<Self>) -> Result<()> {
        tokio::time::sleep(LINGER).await;
        if self.is_empty().await? {
            for tenant in self.tenants() {
                self.withdraw_unwanted(&tenant, &*tenant.inventory().await?).await?;
            }
            self.cluster.leave(self.store).await.map_err(super::explain)?;
            tokio::time::sleep(LINGER).await;
            return Ok(());
        }
        for tenant in self.tenants() {
            let inventory = tenant.inventory().await?;
            let active = inventory.active.iter().map(|&id| Subject::Sandbox(id));
            let left: Vec<_> = self.uncopied(&tenant, &inventory).chain(active).collect();
            left.iter().for_each(|&subject| tenant.gates.get(subject).clear());
            tokio::time::sleep(POLL).await;
            self.copy_all(&tenant, left, true).await?;
        }
        Err(ErrorKind::Unavailable.because("not all of it could be moved"))
    }
}
