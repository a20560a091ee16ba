//! Finding a sandbox or a snapshot.
//!
//! The first guess is where it was last, or else the node that its id names. Next come the few nodes that
//! a move would have tried first, and then all. That something is nowhere is said only when every store
//! has answered.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use coppice_api::routes::{GET_SANDBOX, GET_SNAPSHOT};
use coppice_api::{Error, ErrorKind, NodeNumber, Result, SnapshotInfo, Subject, host};
use coppice_gateway::monitor;
use futures_util::{StreamExt, stream};
use http::{Method, Response};
use hyper::body::Incoming;
use serde::de::DeserializeOwned;

use super::Errand;
use super::replay::Replay;
use crate::members::{Member, Members, StoreId, ranked};
use crate::peer::{self, BRIEF, Failure, News, within};
use crate::placement::FEW;

const AT_ONCE: usize = 256;
/// A list of all that a node has may take this long.
const LISTING_LIMIT: Duration = Duration::from_secs(30);
/// How many forwarding records are followed before a search.
const MOST_HOPS: usize = 4;

/// When a survey ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Until {
    FirstFind,
    AllHaveAnswered,
}

pub type Finds = Vec<(Member, Bytes)>;

#[derive(Default)]
struct Round {
    finds: Finds,
    /// Why it does not cover every store.
    gap: Option<Error>,
    /// Something left a node meanwhile, and may have been at neither end when that was asked.
    saw_move: bool,
}

impl Errand<'_> {
    /// Has the sandbox's node carry out a request.
    pub async fn deliver(
        &self,
        sandbox: &str,
        request: &Replay,
    ) -> Result<(Member, Response<Incoming>)> {
        let mut guess = self.guess(sandbox);
        let mut hops = 0;
        loop {
            let member = match guess.take() {
                Some(member) => member,
                None => self.find_sandbox(sandbox).await?,
            };
            match self.send(&member, request).await {
                Ok(response) => {
                    self.remember(sandbox, member.store);
                    return Ok((member, response));
                }
                Err(Failure::NotHere { moved_to, .. }) if hops < MOST_HOPS => {
                    hops += 1;
                    guess = moved_to.and_then(|store| ready(&self.members(), store));
                }
                Err(failure) => self.pause_unless_begun(failure, request).await?,
            }
        }
    }

    pub async fn send(
        &self,
        member: &Member,
        request: &Replay,
    ) -> Result<Response<Incoming>, Failure> {
        let attempt = request.attempt().map_err(Failure::Refused)?;
        self.router.peers.node(member, self.tenant).send(attempt).await
    }

    /// Fails if another try could do the request twice.
    pub async fn pause_unless_begun(&self, failure: Failure, request: &Replay) -> Result<()> {
        match failure {
            Failure::Refused(error) => Err(error),
            Failure::Broken(_) if !request.is_harmless() => Err(failure.into()),
            _ => self.pause(failure).await,
        }
    }

    pub async fn find_sandbox(&self, id_or_name: &str) -> Result<Member> {
        let request = Replay::bare(Method::GET, GET_SANDBOX.at([id_or_name]).path);
        let found = self.search(id_or_name, &request).await?.pop();
        found.map(|(member, _)| member).ok_or_else(|| Error::missing("sandbox", id_or_name))
    }

    /// A snapshot may be on several nodes. This gives one.
    pub async fn find_snapshot(&self, id_or_name: &str) -> Result<(Member, SnapshotInfo)> {
        let request = Replay::bare(Method::GET, GET_SNAPSHOT.at([id_or_name]).path);
        let finds = match id_or_name.parse::<Subject>() {
            Ok(_) => self.search(id_or_name, &request).await?,
            Err(_) => self.survey(&request, Until::AllHaveAnswered).await?,
        };
        let mut by_id = BTreeMap::new();
        for (member, json) in finds {
            let info: SnapshotInfo = decode(&json)?;
            by_id.insert(info.id, (member, info));
        }
        if by_id.len() > 1 {
            let ids: Vec<_> = by_id.keys().take(10).map(ToString::to_string).collect();
            return Err(ErrorKind::Conflict.because(format_args!(
                "{} snapshots are named {id_or_name:?}, so give an id: {}",
                by_id.len(),
                ids.join(", ")
            )));
        }
        by_id.into_values().next().ok_or_else(|| Error::missing("snapshot", id_or_name))
    }

    async fn search(&self, key: &str, request: &Replay) -> Result<Finds> {
        let members = self.members();
        let mut likely: Vec<_> = self.guess(key).into_iter().collect();
        let mut finds = self.round(&likely, request, Until::FirstFind).await?.finds;
        if finds.is_empty()
            && let Ok(subject) = key.parse::<Subject>()
        {
            let ready = members.alive().filter(|member| member.is_ready());
            likely = ranked(subject.bits(), ready).into_iter().take(FEW).cloned().collect();
            finds = self.round(&likely, request, Until::FirstFind).await?.finds;
        }
        if finds.is_empty() {
            finds = self.survey(request, Until::FirstFind).await?;
        }
        finds.iter().for_each(|(member, _)| self.remember(key, member.store));
        Ok(finds)
    }

    /// Asks every store, and returns the bodies of the successes. One may be there twice.
    pub async fn survey(&self, request: &Replay, until: Until) -> Result<Finds> {
        let mut earlier = None;
        loop {
            let members = self.members();
            let alive: Vec<_> = members.alive().cloned().collect();
            let mut round = self.round(&alive, request, until).await?;
            if until == Until::FirstFind && !round.finds.is_empty() {
                return Ok(round.finds);
            }
            if let Some(gap) = round.gap.or_else(|| gap_between(&members, &self.members())) {
                self.pause(gap).await?;
            } else if round.saw_move && earlier.is_none() {
                earlier = Some(round.finds);
            } else {
                round.finds.extend(earlier.into_iter().flatten());
                return Ok(round.finds);
            }
        }
    }

    async fn round(&self, members: &[Member], request: &Replay, until: Until) -> Result<Round> {
        let began = Instant::now();
        let latest_entry = self.router.latest_entry.load(Ordering::Relaxed);
        let limit = if until == Until::FirstFind { BRIEF } else { LISTING_LIMIT };
        let questions = members.iter().map(|member| self.question(member, request, limit));
        let mut answers = stream::iter(questions.collect::<Vec<_>>()).buffer_unordered(AT_ONCE);
        let mut round = Round::default();
        while let Some((member, answer)) = answers.next().await {
            let news = match answer {
                Ok((Ok(json), news)) => {
                    round.finds.push((member.clone(), json));
                    news
                }
                Ok((Err(error), news)) if error.kind() == ErrorKind::NotFound => news,
                Ok((Err(error), _)) if error.kind() != ErrorKind::Unavailable => return Err(error),
                Ok((Err(error), _)) => {
                    round.gap = Some(error);
                    News::default()
                }
                Err(Failure::NotHere { news, .. }) => news,
                Err(Failure::Refused(error)) => return Err(error),
                Err(Failure::Broken(cause) | Failure::Unreached { cause, .. }) => {
                    let why = format_args!(
                        "this needs the node {}, which does not answer: {cause}",
                        member.node
                    );
                    round.gap = Some(ErrorKind::Unavailable.because(why));
                    News::default()
                }
            };
            round.saw_move |= news.last_departure.is_some_and(|ago| ago <= began.elapsed());
            if news.latest_entry > Some(latest_entry) {
                let why =
                    "this gateway has not heard from the API server of the fleet's newest node";
                round.gap = Some(ErrorKind::Unavailable.because(why));
            }
            if until == Until::FirstFind && !round.finds.is_empty() {
                break;
            }
        }
        Ok(round)
    }

    async fn question<'m>(
        &self,
        member: &'m Member,
        request: &Replay,
        limit: Duration,
    ) -> (&'m Member, Answer) {
        let answer = within(limit, async {
            let response = self.send(member, request).await?;
            let news = News::of(response.headers());
            let is_success = response.status().is_success();
            let json = peer::read(response).await?;
            Ok((if is_success { Ok(json) } else { Err(monitor::refusal(&json)) }, news))
        });
        (member, answer.await)
    }

    fn guess(&self, key: &str) -> Option<Member> {
        let members = self.members();
        let last = self.router.routes.lock().get(&self.route(key)).copied();
        last.and_then(|store| ready(&members, store)).or_else(|| {
            let number = NodeNumber::of_id(key.parse::<Subject>().ok()?.bits());
            members.all.iter().find(|member| member.number == number && member.is_ready()).cloned()
        })
    }

    fn remember(&self, key: &str, store: StoreId) {
        self.router.routes.lock().put(self.route(key), store);
    }

    fn route(&self, key: &str) -> String {
        format!("{}/{key}", self.tenant)
    }
}

/// What a node's monitor said, and what the node added.
type Answer = Result<(Result<Bytes>, News), Failure>;

fn ready(members: &Members, store: StoreId) -> Option<Member> {
    members.get(store).filter(|member| member.is_ready()).cloned()
}

/// Why a round that began with `before` and ended with `after` may have missed something.
fn gap_between(before: &Members, after: &Members) -> Option<Error> {
    let unavailable = |why: &str| Some(ErrorKind::Unavailable.because(why));
    if let Some(lost) = before.first_lost().or(after.first_lost()) {
        return unavailable(&format!("what the lost node {} had is on its way back", lost.node));
    }
    let stores = |members: &Members| members.alive().map(|member| member.store).collect::<Vec<_>>();
    match stores(before) {
        all if all.is_empty() => unavailable("the fleet has no node"),
        all if all != stores(after) => unavailable("the fleet's nodes keep changing"),
        _ => None,
    }
}

pub fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(host("read a node's reply"))
}
