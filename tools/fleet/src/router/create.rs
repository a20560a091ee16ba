//! New sandboxes: where they go, and keeping their names unique.

use coppice_api::{CreateRequest, Error, ErrorKind, ForkRequest, Result, SnapshotId, Subject};
use coppice_gateway::body::Response;
use futures_util::future::join_all;
use http::StatusCode;
use hyper::body::Incoming;

use super::Errand;
use super::replay::Replay;
use crate::members::{Member, ranked};
use crate::messages::{CLAIM, Dispatch, OFFER, SEND};
use crate::peer::{BRIEF, Failure, within};
use crate::placement::{self, FEW, Offer};

/// How many nodes are asked if the first few have no room.
const MANY: usize = 32;

/// The name is ours until this is dropped.
type Claim = http::Response<Incoming>;

pub fn only_on_one_host() -> Error {
    ErrorKind::Forbidden
        .because("a fleet has no volumes and no secrets, since those stay on one host")
}

impl Errand<'_> {
    pub async fn create(&self, mut request: Replay) -> Result<Response> {
        let mut wanted: CreateRequest = request.json()?;
        if wanted.volumes.iter().flatten().count() + wanted.secrets.iter().flatten().count() > 0 {
            return Err(only_on_one_host());
        }
        let _claim = self.claim(wanted.name.as_deref()).await?;
        let mut has_missed = false;
        loop {
            let mut source = None;
            if let Some(snapshot) = &wanted.snapshot {
                let (holder, info) = self.find_snapshot(snapshot).await?;
                wanted.snapshot = Some(info.id.to_string());
                request.set_json(&wanted)?;
                source = Some((holder, info.id));
            }
            let member = match self.place(source.as_ref()).await {
                Ok(member) => member,
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    self.pause(error).await?;
                    continue;
                }
                Err(error) => return Err(error),
            };
            match self.send(&member, &request).await {
                // Its snapshot may have left that node just now.
                Ok(response)
                    if response.status() == StatusCode::NOT_FOUND
                        && source.is_some()
                        && !has_missed =>
                {
                    has_missed = true;
                }
                Ok(response) => return Ok(request.relay(response)),
                Err(failure) => self.pause_unless_begun(failure, &request).await?,
            }
        }
    }

    /// The parent's node makes the children, and sends on those that it has no room for.
    pub async fn fork(&self, parent: &str, request: Replay) -> Result<Response> {
        let wanted: ForkRequest = request.json()?;
        let _claim = self.claim(wanted.name.as_deref()).await?;
        let (_, response) = self.deliver(parent, &request).await?;
        Ok(request.relay(response))
    }

    /// Chooses a node, and sees to it that this has the snapshot, which the given node has.
    async fn place(&self, source: Option<&(Member, SnapshotId)>) -> Result<Member> {
        let mut offers = self.offers(FEW, source).await;
        if !offers.iter().any(|(_, offer)| offer.room > 0) {
            offers = self.offers(MANY, source).await;
        }
        let none = || ErrorKind::Unavailable.because("no node is ready to take a sandbox");
        let (member, offer) = placement::best(&offers).ok_or_else(none)?;
        let Some((holder, id)) = source.filter(|_| !offer.has_snapshot) else {
            return Ok(member.clone());
        };
        match self.bring(Subject::Snapshot(*id), holder, member).await {
            Ok(()) => Ok(member.clone()),
            // With the registry away, a crowded node is better than none.
            Err(_) if !holder.is_cordoned() => Ok(holder.clone()),
            Err(failure) => Err(failure.into()),
        }
    }

    async fn offers(
        &self,
        count: usize,
        source: Option<&(Member, SnapshotId)>,
    ) -> Vec<(Member, Offer)> {
        let members = self.members();
        let open: Vec<_> = members.open().collect();
        let mut asked = placement::sample(&open, count, &mut fastrand::Rng::new());
        if let Some((holder, _)) = source
            && asked.iter().all(|member| member.store != holder.store)
        {
            asked.push(holder);
        }
        let snapshot = source.map(|(_, id)| *id);
        let offers = join_all(asked.into_iter().map(async |member| {
            let line = self.router.peers.node(member, self.tenant);
            Some((member.clone(), within(BRIEF, line.ask(&OFFER, &snapshot)).await.ok()?))
        }));
        offers.await.into_iter().flatten().collect()
    }

    /// Moves a sandbox, or copies a snapshot.
    pub async fn bring(&self, subject: Subject, from: &Member, to: &Member) -> Result<(), Failure> {
        self.router
            .peers
            .node(from, self.tenant)
            .ask(&SEND, &Dispatch { subject, to: to.store })
            .await
    }

    /// Fails if a sandbox has the name. Those who want one name take turns at one node.
    async fn claim(&self, name: Option<&str>) -> Result<Option<Claim>> {
        // The monitor has the words for what cannot be a name.
        let Some(name) = name.filter(|name| !name.is_empty() && name.parse::<Subject>().is_err())
        else {
            return Ok(None);
        };
        let claim = loop {
            let members = self.members();
            let Some(&arbiter) = ranked(placement::key_of(name), members.alive()).first() else {
                self.pause(ErrorKind::Unavailable.because("the fleet has no node")).await?;
                continue;
            };
            match self.router.peers.node(arbiter, self.tenant).open(&CLAIM, &name.into()).await {
                Ok(claim) => break claim,
                Err(failure) => self.pause(failure).await?,
            }
        };
        match self.find_sandbox(name).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Some(claim)),
            Err(error) => Err(error),
            Ok(_) => Err(ErrorKind::Conflict
                .because(format_args!("there is already a sandbox named {name:?}"))),
        }
    }
}
