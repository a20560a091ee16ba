//! Giving a node up for lost, and bringing back what the registry has of it.
//!
//! ```text
//!   give it up ─► every gateway fences it ─► every node says what it has already
//!              ─► the rest is handed out ─► a note lists what has been ─► it counts as replaced
//! ```
//!
//! The lost node may be running still. But no client can reach it once the gateways have fenced it, and
//! nothing is handed out before that. Any step can be done again, by another rescuer too.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use coppice_api::{Error, ErrorKind, Result, Subject};
use coppice_gateway::{DEFAULT_TENANT, tenant_name};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::{Node, explain};
use crate::depot::{Published, in_parallel};
use crate::members::{Member, Members, Standing, StoreId, ranked};
use crate::messages::{Arrival, FENCE, PING, RECEIVE, Receipt};
use crate::peer::{BRIEF, Failure, within};
use crate::placement::FEW;

const AT_ONCE: usize = 8;

/// Since when each of the nodes that this one looks after has been silent.
#[derive(Default)]
pub struct Watch(Arc<Mutex<HashMap<StoreId, Instant>>>);

/// The tag of the note that lists, by their tags, what has been taken over from a store.
pub fn note_tag(store: StoreId) -> String {
    format!("{store}.rescued")
}

/// The tenant and the subject of one of a store's tags.
pub fn parse_tag(store: StoreId, tag: &str) -> Option<(String, Subject)> {
    let (tenant, id) = tag.strip_prefix(&format!("{store}."))?.split_once('.')?;
    Some((tenant_name(tenant).ok()?, id.parse().ok()?))
}

impl Watch {
    pub fn job(self) -> impl Fn(Arc<Node>) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> {
        move |node| {
            let silences = self.0.clone();
            Box::pin(
                async move { node.give_up_silent(&silences).await.and(node.rescue_next().await) },
            )
        }
    }
}

impl Node {
    async fn give_up_silent(&self, silences: &Mutex<HashMap<StoreId, Instant>>) -> Result<()> {
        let members = self.members();
        // Its pod may have come back with another store.
        let mut stores_by_node = HashMap::<_, usize>::new();
        members.alive().for_each(|member| *stores_by_node.entry(&member.node).or_default() += 1);
        let is_doubtful = |member: &&Member| !member.is_ready() || stores_by_node[&member.node] > 1;
        let ours: Vec<_> = members
            .alive()
            .filter(is_doubtful)
            .filter(|it| self.looks_after(it, &members))
            .collect();
        silences.lock().retain(|store, _| ours.iter().any(|member| member.store == *store));
        for member in ours {
            if within(BRIEF, self.peers.node(member, DEFAULT_TENANT).ask(&PING, &())).await.is_ok()
            {
                silences.lock().remove(&member.store);
                continue;
            }
            let since = *silences.lock().entry(member.store).or_insert_with(Instant::now);
            if since.elapsed() < self.flags.lost_after {
                continue;
            }
            // What is known here may be old. And with the API server away, no pod can come back.
            let now = self
                .cluster
                .list()
                .await
                .inspect_err(|_| silences.lock().clear())
                .map_err(explain)?;
            let is_unchanged =
                now.get(member.store).is_some_and(|it| it.is_ready() == member.is_ready());
            if is_unchanged
                && self.cluster.claim_rescue(member, self.store).await.map_err(explain)?
            {
                tracing::warn!(store = %member.store, "{} is given up for lost", member.node);
            }
        }
        Ok(())
    }

    /// A few ready nodes look after each other one.
    fn looks_after(&self, other: &Member, members: &Members) -> bool {
        let ready = members.alive().filter(|it| it.is_ready() && it.store != other.store);
        ranked(other.store.0, ready).iter().take(FEW).any(|member| member.store == self.store)
    }

    /// One at a time in the whole fleet, since two lost nodes can have copies of one sandbox.
    async fn rescue_next(&self) -> Result<()> {
        let members = self.members();
        let Some(lost @ Member { standing: Standing::Lost { rescuer }, .. }) = members.first_lost()
        else {
            return Ok(());
        };
        if *rescuer == self.store {
            return self.rescue(lost).await.map_err(|error| error.context(&lost.node));
        }
        if !members.get(*rescuer).is_some_and(Member::is_alive) && self.looks_after(lost, &members)
        {
            self.cluster.claim_rescue(lost, self.store).await.map_err(explain)?;
        }
        Ok(())
    }

    async fn rescue(&self, lost: &Member) -> Result<()> {
        let now = self.cluster.list().await.map_err(explain)?;
        if now
            .first_lost()
            .is_none_or(|first| first.store != lost.store || first.version != lost.version)
        {
            return Ok(());
        }
        for &ip in &now.gateways {
            match within(BRIEF, self.peers.gateway(ip, DEFAULT_TENANT).ask(&FENCE, &lost.store))
                .await
            {
                // One that starts later begins by reading the Lease.
                Ok(()) | Err(Failure::Unreached { is_absent: true, .. }) => {}
                Err(failure) => {
                    return Err(Error::from(failure).context(format_args!("the gateway at {ip}")));
                }
            }
        }

        let store = lost.store;
        let shelf = Arc::new(self.depot.shelf(&lost.node).map_err(explain)?);
        let theirs = shelf.clone();
        let (tags, copies) = self
            .with_depot(move |_| {
                let mut tags = theirs.tags()?;
                tags.retain(|tag| tag.starts_with(&format!("{store}.")) && *tag != note_tag(store));
                let named: Vec<_> =
                    tags.iter().filter_map(|tag| Some((tag, parse_tag(store, tag)?.0))).collect();
                let copies = in_parallel(&named, |(tag, tenant)| {
                    Ok((tenant.clone(), theirs.published(tag)?))
                })?;
                Ok((tags, copies))
            })
            .await?;
        let mut by_tenant = BTreeMap::<_, Vec<_>>::new();
        for (tenant, copy) in copies {
            by_tenant.entry(tenant).or_default().extend(copy);
        }

        let mut taken = Vec::new();
        let mut is_whole = true;
        for (tenant, copies) in by_tenant {
            let count = copies.len();
            let subjects = self.hand_out(lost, &now, &tenant, copies).await?;
            is_whole &= subjects.len() == count;
            taken.extend(subjects.iter().map(|subject| format!("{store}.{tenant}.{subject}")));
        }
        let theirs = shelf.clone();
        let note = taken.join("\n") + "\n";
        self.with_depot(move |_| theirs.write_note(&note_tag(store), &note)).await?;
        if !self.cluster.finish_rescue(lost).await.map_err(explain)? {
            return Ok(());
        }
        tracing::info!(%store, "{} has been replaced, with {} sandboxes and snapshots", lost.node, taken.len());
        let spent = if is_whole { tags } else { taken };
        self.with_depot(move |_| in_parallel(&spent, |tag| shelf.withdraw(tag)).map(drop)).await
    }

    /// Returns those that the fleet now has.
    async fn hand_out(
        &self,
        lost: &Member,
        now: &Members,
        tenant: &str,
        copies: Vec<Published>,
    ) -> Result<Vec<Subject>> {
        let subjects: Vec<_> = copies.iter().map(|copy| copy.parcel.subject).collect();
        let held = self
            .census(tenant, now.alive().cloned().collect(), subjects.clone(), Some(lost.store))
            .await?;
        // A sandbox's copy may have a checkpoint in it that was deleted later.
        let mentioned =
            copies.iter().flat_map(|copy| &copy.parcel.lasting).map(|&id| Subject::Snapshot(id));
        let existing: HashSet<_> = subjects.iter().copied().collect();
        let deleted: HashSet<_> = mentioned.filter(|it| !existing.contains(it)).collect();
        let arrival = |Published { parcel, current }| Arrival {
            nonce: 0,
            from: self.store,
            shelf: lost.node.clone(),
            except: parcel
                .lasting
                .iter()
                .copied()
                .filter(|&id| deleted.contains(&Subject::Snapshot(id)))
                .collect(),
            parcel,
            stale: !current,
            wake: false,
            is_needed: true,
        };
        let missing = copies.into_iter().filter(|copy| !held.contains(&copy.parcel.subject));
        let arrivals: Vec<_> = missing.map(arrival).collect();
        let placed = stream::iter(arrivals).map(|arrival| self.place(tenant, arrival));
        let placed: Vec<_> = placed.buffered(AT_ONCE).try_collect().await?;
        Ok(placed.into_iter().flatten().chain(held).collect())
    }

    /// Gives `None` if each node that was asked refuses it for good. It then stays in the registry.
    async fn place(&self, tenant: &str, mut arrival: Arrival) -> Result<Option<Subject>> {
        let subject = arrival.parcel.subject;
        let members = self.members();
        let mut refusal = ErrorKind::Unavailable.because("no node is ready");
        for member in ranked(subject.bits(), members.open()).into_iter().take(FEW) {
            arrival.nonce = fastrand::u64(..);
            match self.peers.node(member, tenant).ask(&RECEIVE, &arrival).await? {
                Receipt::Taken => return Ok(Some(subject)),
                Receipt::Refused(fault) => refusal = fault.into(),
            }
        }
        if refusal.kind() == ErrorKind::Unavailable {
            return Err(refusal.context(subject));
        }
        tracing::error!(
            tenant,
            "{subject} cannot be rescued, and stays in the registry: {refusal}"
        );
        Ok(None)
    }
}
