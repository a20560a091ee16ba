//! The cap on running sandboxes, and the queue for a slot.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, Result};
use coppice_vm::CancelToken;
use parking_lot::{Condvar, Mutex};

use crate::config::ALWAYS_RUNNING;
use crate::wait_queue::WaitQueue;

/// How soon the first in the queue looks again for a sandbox that it can suspend.
const RETRY: Duration = Duration::from_millis(5);

/// What holds a slot.
pub trait Occupant {
    /// Whether it will keep the slot until its user says otherwise.
    fn is_pinned(&self) -> bool;
    /// How long it has been idle, if it is and may be evicted.
    fn idle_for(&self) -> Option<Duration>;
    /// Gives up its slot if it is still idle. Returns whether it did.
    fn try_evict(&self) -> Result<bool>;
}

pub struct RunSlots<T> {
    pub cap: usize,
    /// Whether memory is so plentiful that more than the first few may run.
    has_room: Box<dyn Fn() -> bool + Send + Sync>,
    state: Mutex<State<T>>,
    /// Tells the first in the queue that a slot is freed, or its occupant may have become idle.
    pub vacancy: Condvar,
}

struct State<T> {
    /// By ticket.
    taken: HashMap<u64, Slot<T>>,
    waiting: WaitQueue,
}

struct Slot<T> {
    occupant: Weak<T>,
    memory_bytes: u64,
}

/// The right to have a VM, or until it is admitted only a place in the queue.
pub struct RunPermit<T> {
    slots: Arc<RunSlots<T>>,
    ticket: u64,
}

enum Admission {
    Admitted,
    /// It is first, and no slot is free.
    Full,
    Queued,
}

impl<T> RunPermit<T> {
    pub fn set_memory(&self, bytes: u64) {
        if let Some(slot) = self.slots.state.lock().taken.get_mut(&self.ticket) {
            slot.memory_bytes = bytes;
        }
    }

    fn try_admit(&self, occupant: &Arc<T>) -> Admission {
        let cap = self.slots.present_cap();
        let mut state = self.slots.state.lock();
        let ahead = state.waiting.ahead(self.ticket).unwrap_or(0);
        if state.taken.len() + ahead >= cap {
            return if ahead == 0 { Admission::Full } else { Admission::Queued };
        }
        state.waiting.leave(self.ticket);
        state
            .taken
            .insert(self.ticket, Slot { occupant: Arc::downgrade(occupant), memory_bytes: 0 });
        Admission::Admitted
    }
}

impl<T> Drop for RunPermit<T> {
    fn drop(&mut self) {
        let mut state = self.slots.state.lock();
        state.taken.remove(&self.ticket);
        state.waiting.leave(self.ticket);
        state.waiting.wake(self.slots.cap - state.taken.len());
        self.slots.vacancy.notify_all();
    }
}

impl<T> RunSlots<T> {
    fn present_cap(&self) -> usize {
        if self.cap <= ALWAYS_RUNNING || (self.has_room)() { self.cap } else { ALWAYS_RUNNING }
    }
}

impl<T: Occupant> RunSlots<T> {
    pub fn new(cap: usize, has_room: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        let state = State { taken: HashMap::new(), waiting: WaitQueue::default() };
        Self {
            cap,
            has_room: Box::new(has_room),
            state: Mutex::new(state),
            vacancy: Condvar::new(),
        }
    }

    /// The sandboxes that have a VM, or are about to.
    pub fn occupants(&self) -> Vec<Arc<T>> {
        self.state.lock().taken.values().filter_map(|slot| slot.occupant.upgrade()).collect()
    }

    /// The RAM of all running sandboxes, shared or not.
    pub fn memory_bytes(&self) -> u64 {
        self.state.lock().taken.values().map(|slot| slot.memory_bytes).sum()
    }

    /// Whether a slot is free at this moment.
    pub fn has_vacancy(&self) -> bool {
        let cap = self.present_cap();
        self.state.lock().taken.len() < cap
    }

    /// A permit, if a slot is free and nobody is waiting for it.
    pub fn try_acquire(self: &Arc<Self>, occupant: &Arc<T>) -> Option<RunPermit<T>> {
        let permit = self.join_queue();
        matches!(permit.try_admit(occupant), Admission::Admitted).then_some(permit)
    }

    /// Waits for a slot, first come first served, until `cancel` or `deadline`. At the head of the
    /// queue it evicts the occupant that has been idle longest.
    pub fn acquire(
        self: &Arc<Self>,
        occupant: &Arc<T>,
        cancel: &CancelToken,
        deadline: Option<Instant>,
    ) -> Result<Option<RunPermit<T>>> {
        let permit = self.join_queue();
        let _wakes = cancel.unpark_on_cancel();
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match permit.try_admit(occupant) {
                Admission::Admitted => return Ok(Some(permit)),
                _ if cancel.is_cancelled() || left == Some(Duration::ZERO) => return Ok(None),
                Admission::Full if self.evict()? => {}
                Admission::Full => drop(self.vacancy.wait_for(&mut self.state.lock(), RETRY)),
                Admission::Queued => left.map_or_else(thread::park, thread::park_timeout),
            }
        }
    }

    /// Evicts an idle occupant if more are running than may now. Returns whether it did.
    pub fn shed(&self) -> bool {
        let cap = self.present_cap();
        let running = self.state.lock().taken.len();
        running > cap && self.evict().unwrap_or(false)
    }

    fn join_queue(self: &Arc<Self>) -> RunPermit<T> {
        RunPermit { slots: self.clone(), ticket: self.state.lock().waiting.join() }
    }

    /// Returns whether a slot was freed. Fails if some could be, but for an error.
    fn evict(&self) -> Result<bool> {
        let occupants = self.occupants();
        if occupants.len() >= self.present_cap()
            && occupants.iter().all(|occupant| occupant.is_pinned())
        {
            return Err(ErrorKind::OverBudget.because(format_args!(
                "all {} places to run are held by sandboxes that never give way; suspend one, or raise the cap",
                occupants.len()
            )));
        }
        let idle = occupants.iter().filter_map(|occupant| Some((occupant.idle_for()?, occupant)));
        let mut idle: Vec<_> = idle.collect();
        idle.sort_by_key(|(time, _)| Reverse(*time));
        let mut outcome = Ok(false);
        for (_, occupant) in idle {
            match occupant.try_evict() {
                Ok(true) => return Ok(true),
                Ok(false) => {}
                Err(error) => {
                    outcome =
                        Err(error.context("no running sandbox could be suspended to make room"));
                }
            }
        }
        outcome
    }
}
