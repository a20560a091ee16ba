//! Taking a sandbox or a snapshot from another node, or from what a lost one has left.
//!
//! Each arrival has one answer, which is kept. So a sender that asks again never gets a second copy made.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::routes::{Empty, WAKE};
use coppice_api::{Error, ErrorKind, Result, Subject};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;

use super::tenant::Tenant;
use super::{Node, explain};
use crate::depot::Published;
use crate::members::{Member, StoreId};
use crate::messages::{Arrival, Census, Receipt, WHICH};
use crate::peer::within;

const AT_ONCE: usize = 64;
const CENSUS_LIMIT: Duration = Duration::from_secs(60);

impl Node {
    /// After an error it may have it or not, and is to be asked again.
    pub(super) async fn receive(
        self: Arc<Self>,
        tenant: Arc<Tenant>,
        arrival: Arrival,
    ) -> Result<Receipt> {
        let subject = arrival.parcel.subject;
        let nonce = format!("{:016x}", arrival.nonce);
        // Before the gate, which is closed if the sandbox is on its way back to the asker.
        if let Some(receipt) = tenant.receipts.read(&nonce).map_err(explain)? {
            return Ok(receipt);
        }
        let _admission = self.admissions.read().await;
        let _closed = tenant.gates.get(subject).close().await;
        if let Some(receipt) = tenant.receipts.read(&nonce).map_err(explain)? {
            return Ok(receipt);
        }
        let is_sandbox = matches!(subject, Subject::Sandbox(_));
        let receipt = match is_sandbox && tenant.has(subject).await? {
            true => Receipt::Taken,
            false => self.take(&tenant, &arrival).await?,
        };
        if is_sandbox {
            tenant.receipts.write(&nonce, &receipt).map_err(explain)?;
        }
        if let Receipt::Taken = receipt {
            tenant.memory.lock().forwarding.pop(&subject.to_string());
            if let Err(error) = self.settle_in(&tenant, &arrival).await {
                tracing::warn!("{subject} has arrived, but: {error}");
            }
        }
        Ok(receipt)
    }

    async fn take(&self, tenant: &Tenant, arrival: &Arrival) -> Result<Receipt> {
        let refuse = |error: Error| Ok(Receipt::Refused((&error).into()));
        if self.peers.is_fenced(arrival.from) {
            return refuse(ErrorKind::Unavailable.because("its sender has been given up for lost"));
        } else if self.is_draining() && !arrival.is_needed {
            return refuse(ErrorKind::Unavailable.because("the other node is being drained"));
        }
        tenant.measure().await?;
        let store = tenant.store.clone();
        let Arrival { shelf, parcel, .. } = arrival.clone();
        let fetched =
            self.with_depot(move |depot| depot.fetch(&store, &parcel, &depot.shelf(&shelf)?));
        let mut fetched = match fetched.await {
            Ok(fetched) => fetched,
            Err(error) => return refuse(error),
        };
        fetched.request.except = Some(arrival.except.clone());
        fetched.request.stale = Some(arrival.stale);
        let added = self.with_depot(move |_| Ok(fetched.unbundle()));
        match added.await? {
            Ok(()) => Ok(Receipt::Taken),
            Err(error) if error.code().is_some() => refuse(explain(error.into())),
            Err(error) => Err(explain(error.into())),
        }
    }

    /// Has a copy under this node's name before the sender withdraws its own, and lets the sandbox run.
    async fn settle_in(&self, tenant: &Arc<Tenant>, arrival: &Arrival) -> Result<()> {
        let subject = arrival.parcel.subject;
        let copied = async {
            let parcel = self.pack(tenant, subject, false).await?;
            self.publish(tenant, Published { parcel, current: !arrival.wake }).await
        };
        let copied = copied.await;
        if arrival.wake {
            tenant.monitor.call(WAKE.at([&subject.to_string()]), &Empty {}).await?;
        }
        copied
    }

    pub(super) async fn which(
        &self,
        tenant: &str,
        Census { subjects, lost }: Census,
    ) -> Result<Vec<Subject>> {
        if let Some(lost) = lost {
            self.peers.fence(lost);
        }
        let Some(tenant) = self.tenant(tenant) else { return Ok(Vec::new()) };
        let mut here = Vec::new();
        for subject in subjects {
            // One that is here counts even while it leaves. Otherwise an arrival may be under way.
            let mut has = tenant.has(subject).await?;
            if !has {
                let _pass = tenant.gates.get(subject).enter(CancellationToken::new()).await;
                has = tenant.has(subject).await?;
            }
            here.extend(has.then_some(subject));
        }
        Ok(here)
    }

    /// Those of these that another node has. It fails unless all answer.
    pub(super) async fn held_elsewhere(
        &self,
        tenant: &str,
        subjects: Vec<Subject>,
    ) -> Result<HashSet<Subject>> {
        let members = self.members();
        if members.first_lost().is_some() {
            return Err(ErrorKind::Unavailable.because("what a lost node had is on its way back"));
        }
        let others = members.alive().filter(|member| member.store != self.store);
        self.census(tenant, others.cloned().collect(), subjects, None).await
    }

    pub(super) async fn census(
        &self,
        tenant: &str,
        members: Vec<Member>,
        subjects: Vec<Subject>,
        lost: Option<StoreId>,
    ) -> Result<HashSet<Subject>> {
        let census = &Census { subjects, lost };
        let mut held = HashSet::new();
        // Twice, since one that moves meanwhile can be at neither end when that is asked.
        for _ in 0..2 {
            let answers = stream::iter(members.clone()).map(|member| async move {
                let answer =
                    within(CENSUS_LIMIT, self.peers.node(&member, tenant).ask(&WHICH, census))
                        .await;
                answer.map_err(|failure| Error::from(failure).context(&member.node))
            });
            let answers: Vec<_> = answers.buffer_unordered(AT_ONCE).try_collect().await?;
            held.extend(answers.into_iter().flatten());
        }
        Ok(held)
    }
}
