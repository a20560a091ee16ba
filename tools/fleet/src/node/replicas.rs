//! Copies in the registry of suspended sandboxes and lasting snapshots, for when this node is lost.
//!
//! A sandbox's copy says whether it is current. That is taken back before the sandbox next changes, so a
//! rescued sandbox reports `state_lost` whenever it has lost anything.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, Inventory, Result, Subject};
use futures_util::{StreamExt, stream};

use super::gates::Pass;
use super::ledger::Entry;
use super::tenant::{self, Tenant};
use super::{Node, explain};
use crate::depot::{Parcel, Published, origin_blob};

const AT_ONCE: usize = 4;
/// How long a request waits for a registry that has to hear of it.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(500);
/// How long a delete waits for the registry. After that its copy goes in the background.
const DELETE_PATIENCE: Duration = Duration::from_secs(3);

impl Node {
    /// Brings the registry up to date.
    pub(super) async fn replicate(self: Arc<Self>) -> Result<()> {
        let mut outcome = Ok(());
        for tenant in self.tenants() {
            outcome = outcome.and(self.replicate_tenant(&tenant).await);
        }
        outcome
    }

    async fn replicate_tenant(&self, tenant: &Arc<Tenant>) -> Result<()> {
        let inventory = tenant.inventory().await?;
        let now_resting = inventory.resting.iter().copied().collect();
        let were_resting = std::mem::replace(&mut tenant.memory.lock().resting, now_resting);
        // Most that are suspended for less than a tick are about to run or to go.
        let is_ripe = |subject: &Subject| match subject {
            Subject::Sandbox(id) => were_resting.contains(id),
            Subject::Snapshot(_) => true,
        };
        let ripe: Vec<_> = self.uncopied(tenant, &inventory).filter(is_ripe).collect();
        let copied = self.copy_all(tenant, ripe, false).await;
        self.pin_stubs(tenant, &inventory).await?;
        copied.and(self.withdraw_unwanted(tenant, &inventory).await)
    }

    /// Snapshots come first, so that no sandbox is rescued without its checkpoints.
    pub(super) fn uncopied(
        &self,
        tenant: &Tenant,
        inventory: &Inventory,
    ) -> impl Iterator<Item = Subject> {
        let snapshots = inventory.lasting.iter().map(|&id| Subject::Snapshot(id));
        let all = snapshots.chain(inventory.resting.iter().map(|&id| Subject::Sandbox(id)));
        all.filter(|subject| tenant.ledger.get(&self.tag(tenant, subject)) != Some(Entry::Current))
    }

    pub(super) async fn copy_all(
        &self,
        tenant: &Arc<Tenant>,
        subjects: Vec<Subject>,
        suspend: bool,
    ) -> Result<()> {
        let copies = stream::iter(subjects).map(|subject| self.copy(tenant, subject, suspend));
        copies.buffered(AT_ONCE).fold(Ok(()), async |outcome, copied| outcome.and(copied)).await
    }

    /// Requests go on during the upload. If there has been one, the copy is not published.
    async fn copy(&self, tenant: &Arc<Tenant>, subject: Subject, suspend: bool) -> Result<()> {
        let gate = tenant.gates.get(subject);
        let Some(passes) = gate.try_close().map(|_closed| gate.passes()) else { return Ok(()) };
        let parcel = match self.pack(tenant, subject, suspend).await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::WrongState) => {
                return Ok(());
            }
            parcel => parcel.map_err(|error| error.context(subject))?,
        };
        let closed = gate.try_close().filter(|_| gate.passes() == passes);
        if closed.is_some() && tenant.has(subject).await? {
            self.publish(tenant, Published { parcel, current: true }).await?;
        }
        Ok(())
    }

    pub(super) async fn pack(
        &self,
        tenant: &Tenant,
        subject: Subject,
        suspend: bool,
    ) -> Result<Parcel> {
        let store = tenant.store.clone();
        self.with_depot(move |depot| depot.pack(&store, subject, suspend, &depot.own)).await
    }

    /// Its gate must be closed.
    pub(super) async fn publish(&self, tenant: &Arc<Tenant>, published: Published) -> Result<()> {
        let tag = self.tag(tenant, published.parcel.subject);
        let entry = if published.current { Entry::Current } else { Entry::Stale };
        let tenant = tenant.clone();
        self.with_depot(move |depot| {
            tenant
                .ledger
                .record(&tag, Some(entry), || depot.own.publish(&tag, &published))
                .map(drop)
        })
        .await
    }

    /// Comes before any change to a sandbox.
    pub(super) async fn mark_stale(
        &self,
        tenant: &Arc<Tenant>,
        subject: Subject,
        pass: &Pass,
    ) -> Result<()> {
        let tag = self.tag(tenant, subject);
        let may_be_current = || tenant.ledger.get(&tag).is_some_and(|entry| entry != Entry::Stale);
        let began = Instant::now();
        while may_be_current() {
            let _turn = pass.gate.marking.lock().await;
            let tenant = tenant.clone();
            let tag = tag.clone();
            let marked = self.with_depot(move |depot| {
                if tenant.ledger.get(&tag) == Some(Entry::Stale) {
                    return Ok(());
                }
                tenant.ledger.record(&tag, Some(Entry::Stale), || {
                    match depot.own.published(&tag)? {
                        Some(copy) => {
                            depot.own.publish(&tag, &Published { current: false, ..copy }).map(drop)
                        }
                        None => Ok(()),
                    }
                })
            });
            match marked.await {
                Err(error) if began.elapsed() > PATIENCE => {
                    return Err(error.context(
                        "the registry must hear that the sandbox wakes, and does not answer",
                    ));
                }
                Err(_) => tokio::time::sleep(RETRY).await,
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// For what has just been deleted.
    pub(super) async fn withdraw_soon(&self, tenant: &Arc<Tenant>, subject: Subject) {
        let _ =
            tokio::time::timeout(DELETE_PATIENCE, self.withdraw(tenant, self.tag(tenant, subject)))
                .await;
    }

    async fn withdraw(&self, tenant: &Arc<Tenant>, tag: String) -> Result<()> {
        if tenant.ledger.get(&tag).is_none() {
            return Ok(());
        }
        let tenant = tenant.clone();
        self.with_depot(move |depot| tenant.ledger.record(&tag, None, || depot.own.withdraw(&tag)))
            .await
    }

    /// A stub may outlast every parcel that names its pages.
    async fn pin_stubs(&self, tenant: &Arc<Tenant>, inventory: &Inventory) -> Result<()> {
        for (tag, pages) in self.pins(tenant, inventory)? {
            if tenant.ledger.get(&tag) != Some(Entry::Current) {
                let tenant = tenant.clone();
                let pin = move |depot: &crate::depot::Depot| {
                    tenant.ledger.record(&tag, Some(Entry::Current), || depot.own.pin(&tag, &pages))
                };
                self.with_depot(pin).await?;
            }
        }
        Ok(())
    }

    fn pins(
        &self,
        tenant: &Tenant,
        inventory: &Inventory,
    ) -> Result<HashMap<String, coppice_rootfs::Blob>> {
        let pin = |origin: &String| {
            origin_blob(origin).map(|pages| (self.tag(tenant, pages.digest.hex()), pages))
        };
        inventory.origins.iter().map(pin).collect::<anyhow::Result<_>>().map_err(explain)
    }

    pub(super) async fn withdraw_unwanted(
        &self,
        tenant: &Arc<Tenant>,
        inventory: &Inventory,
    ) -> Result<()> {
        let wanted = self.wanted_tags(tenant, inventory)?;
        for tag in tenant.ledger.tags().into_iter().filter(|tag| !wanted.contains(tag)) {
            let subject = tag.rsplit('.').next().and_then(|id| id.parse::<Subject>().ok());
            let Some(subject) = subject else {
                self.withdraw(tenant, tag).await?;
                continue;
            };
            // This keeps out an arrival, and no request.
            let Some(_pass) = tenant.gates.get(subject).try_enter() else { continue };
            let is_wanted = match tenant.has(subject).await {
                Ok(true) => self.wanted_tags(tenant, &*tenant.inventory().await?)?.contains(&tag),
                Ok(false) => false,
                // The copy of one that is damaged here is the only good one.
                Err(_) => true,
            };
            if !is_wanted {
                self.withdraw(tenant, tag).await?;
            }
        }
        Ok(())
    }

    fn wanted_tags(&self, tenant: &Tenant, inventory: &Inventory) -> Result<HashSet<String>> {
        let subjects = tenant::sandboxes(inventory).chain(tenant::snapshots(inventory));
        let tags = subjects.map(|subject| self.tag(tenant, subject));
        Ok(tags.chain(self.pins(tenant, inventory)?.into_keys()).collect())
    }
}
