//! Who may use a sandbox now: any number of plain calls, or one atomic call. First come, first served.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use coppice_api::{Error, ErrorKind, Result};
use coppice_vm::CancelToken;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::wait_queue::WaitQueue;

/// How long to wait for one stream. Its client may be the very one that waits.
const STREAM_PATIENCE: Duration = Duration::from_secs(20);
/// How often a claim that waits looks whether that has passed.
const RECHECK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Shared,
    /// As `Shared`, but ahead of those that wait, so that one can end what they wait for.
    Urgent,
    Exclusive,
}

/// What the end of a pass depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    Guest,
    /// Its client too, who has to read its output.
    Reader,
    /// Its client too, who may have input for it.
    Writer,
}

/// A request to pass the gate.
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
    /// They all go ahead of those.
    urgent: WaitQueue,
    passes: u64,
    /// By number, each with when it passed. An exclusive one is alone.
    holders: BTreeMap<u64, (Claim, Instant)>,
    last_used: Instant,
}

pub struct GatePass<'a> {
    gate: &'a CallGate,
    number: u64,
    /// Told when the pass ends. Our own housekeeping has none, and does not count as use.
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
            urgent: WaitQueue::default(),
            passes: 0,
            holders: BTreeMap::new(),
            last_used: Instant::now(),
        };
        Self { queue: Mutex::new(queue) }
    }

    pub fn take<'a>(
        &'a self,
        claim: Claim,
        cancel: &CancelToken,
        on_end: &'a Condvar,
    ) -> Result<GatePass<'a>> {
        let began = Instant::now();
        let mut queue = self.queue.lock();
        let ticket = queue.queue_for(&claim).join();
        let mut wakes = None;
        let admitted = loop {
            if queue.is_first(&claim, ticket) && queue.has_room_for(&claim) {
                break Ok(());
            }
            if let Some(error) = queue.lost_patience(&claim, began) {
                break Err(error);
            }
            let left = claim.limit.and_then(|limit| limit.checked_sub(began.elapsed()));
            MutexGuard::unlocked(&mut queue, || {
                wakes.get_or_insert_with(|| cancel.unpark_on_cancel());
                thread::park_timeout(left.unwrap_or(RECHECK).min(RECHECK));
            });
            if cancel.is_cancelled() {
                break Err(Error::cancelled());
            }
        };
        queue.queue_for(&claim).leave(ticket);
        if claim.access == Access::Urgent {
            queue.waiting.wake(1);
        }
        admitted?;
        Ok(GatePass { gate: self, number: queue.admit(claim), on_end: Some(on_end) })
    }

    /// An exclusive pass, if nobody has one or wants one.
    pub fn take_if_idle(&self) -> Option<GatePass<'_>> {
        let mut queue = self.queue.lock();
        queue.idle_for()?;
        let number = queue.admit(Claim::new(Access::Exclusive, "a suspend"));
        Some(GatePass { gate: self, number, on_end: None })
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
        let is_idle = self.holders.is_empty() && self.waiting.is_empty() && self.urgent.is_empty();
        is_idle.then(|| self.last_used.elapsed())
    }

    fn queue_for(&mut self, claim: &Claim) -> &mut WaitQueue {
        if claim.access == Access::Urgent { &mut self.urgent } else { &mut self.waiting }
    }

    fn is_first(&mut self, claim: &Claim, ticket: u64) -> bool {
        let is_overtaken = claim.access != Access::Urgent && !self.urgent.is_empty();
        !is_overtaken && self.queue_for(claim).ahead(ticket) == Some(0)
    }

    fn admit(&mut self, claim: Claim) -> u64 {
        self.passes += 1;
        self.holders.insert(self.passes, (claim, Instant::now()));
        self.passes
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
        queue.holders.remove(&self.number);
        queue.urgent.wake(1);
        queue.waiting.wake(1);
        if let Some(on_end) = self.on_end {
            queue.last_used = Instant::now();
            on_end.notify_all();
        }
    }
}
