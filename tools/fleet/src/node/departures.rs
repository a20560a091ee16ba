//! Sending a sandbox or a snapshot to another node.
//!
//! ```text
//!   close its gate ─► suspend, upload ─► note the departure ─► the other takes it ─► delete it here
//! ```
//!
//! From the note on, the sandbox may be on either node. So its gate stays closed, across restarts too,
//! until the other has said which, or has been replaced.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::routes::{Empty, GET_SANDBOX, WAKE};
use coppice_api::{ErrorKind, Result, SandboxId, Status, Subject, host};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::gates::Closed;
use super::tenant::{Tenant, optional};
use super::{Node, explain};
use crate::depot::Published;
use crate::members::{Standing, StoreId, ranked};
use crate::messages::{Arrival, OFFER, RECEIVE, Receipt};
use crate::peer::{BRIEF, Failure, within};
use crate::placement::{self, FEW};

/// How long new requests are held back, for those under way to end.
const QUIET_LIMIT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);
/// A search for room ends after so many nodes.
const MOST_ASKED: usize = 48;
const SPILLS_AT_ONCE: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A request on the other node needs it. A snapshot stays here too.
    Needed,
    /// It is a fork that has no room to run here.
    Spill,
    /// This node is being emptied. It waits this long for the requests under way.
    Drain(Duration),
}

#[derive(Serialize, Deserialize)]
struct Departure {
    to: StoreId,
    /// Its sandbox's.
    name: Option<String>,
    arrival: Arrival,
}

impl Node {
    /// Returns false if it is not here. Once begun, it goes on even if the caller gives up.
    pub(super) async fn send(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        subject: Subject,
        to: StoreId,
        purpose: Purpose,
    ) -> Result<bool> {
        if to == self.store {
            return tenant.has(subject).await;
        }
        let limit = if let Purpose::Drain(limit) = purpose { limit } else { QUIET_LIMIT };
        let closed = tokio::time::timeout(limit, tenant.gates.get(subject).close()).await;
        let closed = closed.map_err(|_| {
            ErrorKind::WrongState.because(format_args!(
                "{subject} must move to another node, and waits for its calls and connections to end"
            ))
        })?;
        let node = self.clone();
        let tenant = tenant.clone();
        let sent = tokio::spawn(async move {
            let sent = node.send_closed(&tenant, subject, to, purpose).await;
            node.metrics.count_move(sent.is_ok());
            drop(closed);
            sent
        });
        sent.await.map_err(host("move a sandbox"))?
    }

    async fn send_closed(
        &self,
        tenant: &Arc<Tenant>,
        subject: Subject,
        to: StoreId,
        purpose: Purpose,
    ) -> Result<bool> {
        let mut name = None;
        let mut was_running = false;
        if let Subject::Sandbox(id) = subject {
            let found = tenant.monitor.call(GET_SANDBOX.at([&id.to_string()]), &()).await;
            let Some(info) = optional(found)? else { return Ok(false) };
            name = info.name;
            was_running = info.state == Status::Running;
        }
        let sent = async {
            let Some(parcel) = optional(self.pack(tenant, subject, true).await)? else {
                return Ok(false);
            };
            let current = matches!(subject, Subject::Snapshot(_));
            self.publish(tenant, Published { parcel: parcel.clone(), current }).await?;
            let arrival = Arrival {
                nonce: fastrand::u64(..),
                from: self.store,
                shelf: self.flags.name.clone(),
                parcel,
                except: Vec::new(),
                stale: false,
                wake: was_running || purpose == Purpose::Spill,
                is_needed: purpose == Purpose::Needed,
            };
            let departure = Departure { to, name, arrival };
            if current {
                return self.copy_snapshot(tenant, &departure, purpose).await.map(|()| true);
            }
            tenant.departures.write(&subject.to_string(), &departure).map_err(explain)?;
            self.conclude(tenant, &departure, true).await.map(|()| true)
        };
        let sent = sent.await;
        if sent.is_err() && was_running {
            // If this fails too, its next call wakes it.
            let _ = tenant.monitor.call(WAKE.at([&subject.to_string()]), &Empty {}).await;
        }
        sent
    }

    /// Two copies do no harm, so nothing need be noted.
    async fn copy_snapshot(
        &self,
        tenant: &Tenant,
        departure: &Departure,
        purpose: Purpose,
    ) -> Result<()> {
        if let Receipt::Refused(fault) = self.offer_arrival(tenant, departure).await? {
            return Err(fault.into());
        }
        if purpose != Purpose::Needed {
            tenant.memory.lock().last_departure = Some(Instant::now());
            tenant.delete(departure.arrival.parcel.subject).await?;
            tenant.memory.lock().last_departure = Some(Instant::now());
        }
        Ok(())
    }

    /// Closes the gates of the moves that an earlier process left open, and sees those through.
    pub(super) async fn resume_departures(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
    ) -> anyhow::Result<()> {
        for (_, departure) in tenant.departures.read_all::<Departure>()? {
            let subject = departure.arrival.parcel.subject;
            let closed: Closed = tenant.gates.get(subject).close().await;
            let node = self.clone();
            let tenant = tenant.clone();
            tokio::spawn(async move {
                if let Err(error) = node.conclude(&tenant, &departure, false).await {
                    tracing::warn!("{subject} stays here: {error}");
                }
                drop(closed);
            });
        }
        Ok(())
    }

    /// Returns only when the sandbox is on one node for certain. An error says why that is this one.
    async fn conclude(
        &self,
        tenant: &Tenant,
        departure: &Departure,
        mut is_untold: bool,
    ) -> Result<()> {
        let subject = departure.arrival.parcel.subject;
        let receipt = loop {
            let standing = self.members().get(departure.to).map(|member| member.standing);
            let receipt = match standing {
                Some(Standing::Replaced) | None if !is_untold => self.trace(tenant, subject).await,
                _ => self.offer_arrival(tenant, departure).await,
            };
            match receipt {
                Ok(receipt) => break receipt,
                Err(failure @ Failure::Unreached { .. }) if is_untold => {
                    break Receipt::Refused((&coppice_api::Error::from(failure)).into());
                }
                Err(_) => is_untold = false,
            }
            tokio::time::sleep(RETRY).await;
        };
        let forget = async || {
            if let Receipt::Taken = receipt {
                tenant.note_departure(departure);
                tenant.delete(subject).await?;
                tenant.note_departure(departure);
            }
            tenant.departures.remove(&subject.to_string()).map_err(explain)
        };
        while let Err(error) = forget().await {
            tracing::warn!("cannot finish the move of {subject}: {error}");
            tokio::time::sleep(RETRY).await;
        }
        match receipt {
            Receipt::Taken => Ok(()),
            Receipt::Refused(fault) => Err(fault.into()),
        }
    }

    async fn offer_arrival(
        &self,
        tenant: &Tenant,
        departure: &Departure,
    ) -> Result<Receipt, Failure> {
        let members = self.members();
        let gone = || Failure::Unreached { cause: "it has left the fleet".into(), is_absent: true };
        let member = members.get(departure.to).ok_or_else(gone)?;
        self.peers.node(member, &tenant.name).ask(&RECEIVE, &departure.arrival).await
    }

    /// With the other node gone, the sandbox has moved if any third has it.
    async fn trace(&self, tenant: &Tenant, subject: Subject) -> Result<Receipt, Failure> {
        let elsewhere =
            self.held_elsewhere(&tenant.name, vec![subject]).await.map_err(Failure::Refused)?;
        let lost = ErrorKind::Unavailable.because("the node that was to take it has been lost");
        Ok(if elsewhere.is_empty() { Receipt::Refused((&lost).into()) } else { Receipt::Taken })
    }

    /// Sends these forks on, as far as other nodes have room. The rest take turns here.
    pub(super) async fn spill(self: &Arc<Self>, tenant: &Arc<Tenant>, forks: &[SandboxId]) {
        let spill = async |subject| {
            let to = self.find_room(&tenant.name, subject, true, false).await?;
            let sent = self.send(tenant, subject, to, Purpose::Spill).await;
            sent.inspect_err(|error| tracing::warn!("{subject} stays on a full node: {error}")).ok()
        };
        let subjects: Vec<_> = forks.iter().map(|&id| Subject::Sandbox(id)).collect();
        let mut spills = stream::iter(subjects).map(spill).buffer_unordered(SPILLS_AT_ONCE);
        while let Some(Some(_)) = spills.next().await {}
    }

    /// The first node in the subject's own order that will have it, and has room if it `runs`.
    pub(super) async fn find_room(
        &self,
        tenant: &str,
        subject: Subject,
        runs: bool,
        may_be_this: bool,
    ) -> Option<StoreId> {
        let members = self.members();
        let open = members.open().filter(|member| may_be_this || member.store != self.store);
        let mut candidates = ranked(subject.bits(), open);
        candidates.truncate(MOST_ASKED);
        for few in candidates.chunks(FEW) {
            let offers = join_all(few.iter().map(async |member| {
                let offer = within(BRIEF, self.peers.node(member, tenant).ask(&OFFER, &None)).await;
                Some((member.store, offer.ok()?))
            }));
            let offers: Vec<_> = offers.await.into_iter().flatten().collect();
            if let Some((store, _)) = placement::first_fit(&offers, runs) {
                return Some(*store);
            }
        }
        None
    }
}

impl Tenant {
    /// It comes before the delete and after it, so that no search misses both the sandbox and the news.
    fn note_departure(&self, departure: &Departure) {
        let mut memory = self.memory.lock();
        memory.last_departure = Some(Instant::now());
        for key in
            departure.name.iter().cloned().chain([departure.arrival.parcel.subject.to_string()])
        {
            memory.forwarding.put(key, departure.to);
        }
    }
}
