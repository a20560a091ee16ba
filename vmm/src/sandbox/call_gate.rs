//! Who may use a sandbox now: any number of plain calls, or one atomic call. First come, first served.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{GiveUp, cancelled};
use crate::error::{Error, ErrorKind, Result};
use crate::wait_queue::WaitQueue;

/// How long to wait for one stream. Its client may be the very one that waits.
const STREAM_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Shared,
    /// As `Shared`, but ahead of those that wait, so that one can end what they wait for.
    Urgent,
    Exclusive,
}

/// What the end of a turn depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    Guest,
    /// Its client too, who has to read its output.
    Reader,
    /// Its client too, who may have input for it.
    Writer,
}

/// A request for a turn.
pub struct Claim {
    pub access: Access,
    /// What to call it, to somebody who waits for it.
    pub what: String,
    pub pace: Pace,
    /// How long it may wait.
    pub limit: Option<Duration>,
}

pub struct CallGate {
    queue: Mutex<Queue>,
}

struct Queue {
    waiting: WaitQueue,
    /// By ticket, each with the start of its turn. An exclusive one is alone.
    holders: BTreeMap<u64, (Claim, Instant)>,
    last_used: Instant,
}

pub struct GatePass<'a> {
    gate: &'a CallGate,
    ticket: u64,
    /// Told when the turn ends. Our own housekeeping has none, and does not count as use.
    on_end: Option<&'a Condvar>,
}

impl Claim {
    /// For something that the monitor does itself.
    pub fn new(access: Access, what: &str) -> Self {
        Self { access, what: what.into(), pace: Pace::Guest, limit: None }
    }
}

impl CallGate {
    pub fn new() -> Self {
        let queue = Queue {
            waiting: WaitQueue::default(),
            holders: BTreeMap::new(),
            last_used: Instant::now(),
        };
        Self { queue: Mutex::new(queue) }
    }

    pub fn take<'a>(
        &'a self,
        claim: Claim,
        give_up: GiveUp<'_>,
        on_end: &'a Condvar,
    ) -> Result<GatePass<'a>> {
        let began = Instant::now();
        let mut queue = self.queue.lock();
        let ticket = queue.waiting.join();
        let admitted = loop {
            let ahead = match claim.access {
                Access::Urgent => 0,
                _ => queue.waiting.ahead(ticket).unwrap_or(0),
            };
            if ahead == 0 && queue.has_room_for(&claim) {
                break Ok(());
            }
            if let Some(error) = queue.lost_patience(&claim, began) {
                break Err(error);
            }
            let gave_up = MutexGuard::unlocked(&mut queue, || {
                WaitQueue::wait(ahead);
                give_up()
            });
            if gave_up {
                break Err(cancelled());
            }
        };
        queue.waiting.leave(ticket);
        admitted?;
        queue.holders.insert(ticket, (claim, Instant::now()));
        Ok(GatePass { gate: self, ticket, on_end: Some(on_end) })
    }

    /// An exclusive turn, if nobody has one or wants one.
    pub fn take_if_idle(&self) -> Option<GatePass<'_>> {
        let mut queue = self.queue.lock();
        queue.idle_for()?;
        // No ticket of the line is 0.
        queue.holders.insert(0, (Claim::new(Access::Exclusive, "a suspend"), Instant::now()));
        Some(GatePass { gate: self, ticket: 0, on_end: None })
    }

    pub fn idle_for(&self) -> Option<Duration> {
        self.queue.lock().idle_for()
    }

    /// Counts as a use.
    pub fn touch(&self) {
        self.queue.lock().last_used = Instant::now();
    }
}

impl Queue {
    fn idle_for(&self) -> Option<Duration> {
        (self.holders.is_empty() && self.waiting.is_empty()).then(|| self.last_used.elapsed())
    }

    fn has_room_for(&self, claim: &Claim) -> bool {
        let clashes = |holder: &Claim| [claim.access, holder.access].contains(&Access::Exclusive);
        !self.holders.values().next().is_some_and(|(holder, _)| clashes(holder))
    }

    /// Why a claim that has waited since `began` is to wait no longer.
    fn lost_patience(&self, claim: &Claim, began: Instant) -> Option<Error> {
        let is_blocked = !self.has_room_for(claim);
        if claim.limit.is_some_and(|limit| began.elapsed() > limit) {
            let (holder, _) = self.holders.values().next()?;
            let behind = if is_blocked { "" } else { "behind an atomic call or a suspend " };
            return Some(ErrorKind::WrongState.because(format_args!(
                "the call's time limit passed before it could start: it waited {behind}for {}",
                holder.what
            )));
        }
        if !is_blocked || began.elapsed() < STREAM_PATIENCE {
            return None;
        }
        let may_wait_for_us = |holder: &Claim| match holder.pace {
            Pace::Guest => false,
            Pace::Reader => claim.limit.is_none(),
            Pace::Writer => true,
        };
        let mut streams = self.holders.values().filter(|(holder, _)| may_wait_for_us(holder));
        let (holder, _) = streams.find(|(_, since)| since.elapsed() >= STREAM_PATIENCE)?;
        Some(ErrorKind::WrongState.because(format_args!(
            "{} cannot start while {} is still streaming, after {} s of waiting: \
             end that first, or run it as a background process",
            claim.what,
            holder.what,
            STREAM_PATIENCE.as_secs()
        )))
    }
}

impl Drop for GatePass<'_> {
    fn drop(&mut self) {
        let mut queue = self.gate.queue.lock();
        queue.holders.remove(&self.ticket);
        queue.waiting.wake_first();
        if let Some(on_end) = self.on_end {
            queue.last_used = Instant::now();
            on_end.notify_all();
        }
    }
}
