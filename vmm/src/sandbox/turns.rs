//! Who may use a sandbox now: any number of plain calls, or one atomic call. First come, first served.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{GiveUp, cancelled};
use crate::error::Result;
use crate::line::Line;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Shared,
    Exclusive,
}

pub struct Turns {
    queue: Mutex<Queue>,
}

struct Queue {
    waiting: Line,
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
        let (waiting, last_used) = (Line::default(), Instant::now());
        let queue = Queue { waiting, holders: 0, access: Access::Shared, last_used };
        Self { queue: Mutex::new(queue) }
    }

    pub fn take<'a>(
        &'a self,
        access: Access,
        give_up: GiveUp<'_>,
        on_end: &'a Condvar,
    ) -> Result<Turn<'a>> {
        let mut queue = self.queue.lock();
        let ticket = queue.waiting.join();
        let admitted = loop {
            let fits =
                queue.holders == 0 || (access, queue.access) == (Access::Shared, Access::Shared);
            let ahead = queue.waiting.ahead(ticket).unwrap_or(0);
            if fits && ahead == 0 {
                break true;
            }
            let gave_up = MutexGuard::unlocked(&mut queue, || {
                Line::wait(ahead);
                give_up()
            });
            if gave_up {
                break false;
            }
        };
        queue.waiting.leave(ticket);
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
        queue.waiting.wake_first();
        if let Some(on_end) = self.on_end {
            queue.last_used = Instant::now();
            on_end.notify_all();
        }
    }
}
