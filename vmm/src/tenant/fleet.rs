//! The cap on running sandboxes, and the queue for a place under it.
//!
//! Every VM in a process makes each copy-on-write fault dearer, since the kernel notifies them all.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex};

use super::Shared;
use crate::error::{ErrorKind, Result};
use crate::line::Line;
use crate::sandbox::{Core, GiveUp, Sandbox, TICK};

pub struct Fleet(Arc<Seats>);

struct Seats {
    cap: usize,
    state: Mutex<State>,
    /// Tells the first in the queue that a seat is freed, or its sandbox may have become idle.
    vacancy: Condvar,
}

#[derive(Default)]
struct State {
    /// By ticket: the sandbox, and the size of its RAM.
    taken: HashMap<u64, (Weak<Core>, u64)>,
    waiting: Line,
}

/// The right to have a VM.
pub struct Seat {
    seats: Arc<Seats>,
    ticket: u64,
}

impl Seat {
    pub fn set_memory(&self, bytes: u64) {
        self.seats.state.lock().taken.entry(self.ticket).and_modify(|(_, memory)| *memory = bytes);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut state = self.seats.state.lock();
        state.taken.remove(&self.ticket);
        state.waiting.leave(self.ticket);
        self.seats.vacancy.notify_all();
    }
}

impl Fleet {
    pub fn new(cap: usize) -> Self {
        Self(Arc::new(Seats { cap, state: Mutex::default(), vacancy: Condvar::new() }))
    }

    pub fn vacancy(&self) -> &Condvar {
        &self.0.vacancy
    }

    /// A seat, if one is free and nobody is waiting.
    pub fn free_seat(&self, core: &Arc<Core>) -> Option<Seat> {
        let seat = self.join_queue();
        (self.try_sit(&seat, core) == Some(true)).then_some(seat)
    }

    /// The RAM of all running sandboxes, shared or not.
    pub fn memory_bytes(&self) -> u64 {
        self.0.state.lock().taken.values().map(|(_, memory)| memory).sum()
    }

    /// A seat that is only a place in the queue so far.
    fn join_queue(&self) -> Seat {
        Seat { seats: self.0.clone(), ticket: self.0.state.lock().waiting.join() }
    }

    /// Whether there was room, or `None` if others are ahead.
    fn try_sit(&self, seat: &Seat, core: &Arc<Core>) -> Option<bool> {
        let mut state = self.0.state.lock();
        let ahead = state.waiting.ahead(seat.ticket)?;
        if state.taken.len() + ahead >= self.0.cap {
            return (ahead == 0).then_some(false);
        }
        state.waiting.leave(seat.ticket);
        state.taken.insert(seat.ticket, (Arc::downgrade(core), 0));
        Some(true)
    }

    fn wait(&self, seat: &Seat) {
        let mut state = self.0.state.lock();
        if let Some(ahead @ 1..) = state.waiting.ahead(seat.ticket) {
            drop(state);
            Line::wait(ahead);
        } else {
            // A signal since it looked is missed, so it soon looks again.
            self.0.vacancy.wait_for(&mut state, TICK / 10);
        }
    }
}

impl Shared {
    /// The sandboxes that have a VM, or are about to.
    pub fn running(self: &Arc<Self>) -> Vec<Sandbox> {
        let seated: Vec<_> =
            self.fleet.0.state.lock().taken.values().map(|(core, _)| core.clone()).collect();
        seated.iter().filter_map(Weak::upgrade).map(|core| self.handle(core)).collect()
    }

    /// Waits for a seat, first come first served, unless `give_up`. At the head of the queue it
    /// suspends the sandbox that has been idle longest.
    pub fn take_seat(
        self: &Arc<Self>,
        core: &Arc<Core>,
        give_up: GiveUp<'_>,
    ) -> Result<Option<Seat>> {
        let seat = self.fleet.join_queue();
        loop {
            match self.fleet.try_sit(&seat, core) {
                Some(true) => return Ok(Some(seat)),
                _ if give_up() => return Ok(None),
                Some(false) if self.evict()? => {}
                _ => self.fleet.wait(&seat),
            }
        }
    }

    /// Returns whether a seat was freed. Fails if some could be, but for an error.
    fn evict(self: &Arc<Self>) -> Result<bool> {
        let running = self.running();
        if running.len() == self.fleet.0.cap
            && running.iter().all(|sandbox| {
                sandbox.never_gives_way()
                    && self.registry.lock().sandbox_order(sandbox.id()).is_some()
            })
        {
            return Err(ErrorKind::OverBudget.because(format_args!(
                "all {} places to run are held by sandboxes that never give way; suspend one, or raise the cap",
                running.len()
            )));
        }
        let idle = running.into_iter().filter_map(|sandbox| Some((sandbox.idle_for()?, sandbox)));
        let mut idle: Vec<_> = idle.collect();
        idle.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
        let mut outcome = Ok(false);
        for (_, sandbox) in idle {
            match sandbox.give_way() {
                Ok(true) => return Ok(true),
                Ok(false) => {}
                Err(error) => {
                    outcome =
                        Err(error.context("no running sandbox could be suspended to make room"))
                }
            }
        }
        outcome
    }
}
