//! Who may use a sandbox now: any number of plain calls, or one atomic call. First come, first served.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{GiveUp, TICK, cancelled};
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Shared,
    Exclusive,
}

pub struct Turns {
    queue: Mutex<Queue>,
    changed: Condvar,
}

struct Queue {
    waiting: VecDeque<u64>,
    tickets: u64,
    holders: usize,
    access: Access,
    last_used: Instant,
}

pub struct Turn<'a> {
    turns: &'a Turns,
    /// Told when the turn ends. Our own housekeeping has none, and does not count as use.
    on_end: Option<&'a Condvar>,
}

impl Turns {
    pub fn new() -> Self {
        let (waiting, last_used) = (VecDeque::new(), Instant::now());
        let queue = Queue { waiting, tickets: 0, holders: 0, access: Access::Shared, last_used };
        Self { queue: Mutex::new(queue), changed: Condvar::new() }
    }

    pub fn take<'a>(
        &'a self,
        access: Access,
        give_up: GiveUp<'_>,
        on_end: &'a Condvar,
    ) -> Result<Turn<'a>> {
        let mut queue = self.queue.lock();
        queue.tickets += 1;
        let ticket = queue.tickets;
        queue.waiting.push_back(ticket);
        let admitted = loop {
            let fits =
                queue.holders == 0 || (access, queue.access) == (Access::Shared, Access::Shared);
            if fits && queue.waiting.front() == Some(&ticket) {
                break true;
            }
            self.changed.wait_for(&mut queue, TICK);
            if MutexGuard::unlocked(&mut queue, give_up) {
                break false;
            }
        };
        if let Ok(place) = queue.waiting.binary_search(&ticket) {
            queue.waiting.remove(place);
        }
        self.changed.notify_all();
        if !admitted {
            return Err(cancelled());
        }
        (queue.holders, queue.access) = (queue.holders + 1, access);
        Ok(Turn { turns: self, on_end: Some(on_end) })
    }

    /// An exclusive turn, if nobody has one or wants one.
    pub fn take_if_idle(&self) -> Option<Turn<'_>> {
        let mut queue = self.queue.lock();
        queue.idle_for()?;
        (queue.holders, queue.access) = (1, Access::Exclusive);
        Some(Turn { turns: self, on_end: None })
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
        (self.holders == 0 && self.waiting.is_empty()).then(|| self.last_used.elapsed())
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut queue = self.turns.queue.lock();
        queue.holders -= 1;
        self.turns.changed.notify_all();
        if let Some(on_end) = self.on_end {
            queue.last_used = Instant::now();
            on_end.notify_all();
        }
    }
}
