//! The cap on running sandboxes, and the queue for a slot.
//!
//! Every VM in a process makes each copy-on-write fault dearer, since the kernel notifies them all.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex};

use super::Shared;
use crate::cancel::{GiveUp, TICK};
use crate::error::{ErrorKind, Result};
use crate::sandbox::{Sandbox, SandboxInner};
use crate::wait_queue::WaitQueue;

pub struct RunSlots(Arc<SlotTable>);

struct SlotTable {
    cap: usize,
    state: Mutex<State>,
    /// Tells the first in the queue that a slot is freed, or its sandbox may have become idle.
    vacancy: Condvar,
}

#[derive(Default)]
struct State {
    /// By ticket: the sandbox, and the size of its RAM.
    taken: HashMap<u64, (Weak<SandboxInner>, u64)>,
    waiting: WaitQueue,
}

/// The right to have a VM.
pub struct RunPermit {
    table: Arc<SlotTable>,
    ticket: u64,
}

impl RunPermit {
    pub fn set_memory(&self, bytes: u64) {
        self.table.state.lock().taken.entry(self.ticket).and_modify(|(_, memory)| *memory = bytes);
    }
}

impl Drop for RunPermit {
    fn drop(&mut self) {
        let mut state = self.table.state.lock();
        state.taken.remove(&self.ticket);
        state.waiting.leave(self.ticket);
        self.table.vacancy.notify_all();
    }
}

impl RunSlots {
    pub fn new(cap: usize) -> Self {
        Self(Arc::new(SlotTable { cap, state: Mutex::default(), vacancy: Condvar::new() }))
    }

    pub fn vacancy(&self) -> &Condvar {
        &self.0.vacancy
    }

    /// A permit, if a slot is free and nobody is waiting.
    pub fn try_acquire(&self, inner: &Arc<SandboxInner>) -> Option<RunPermit> {
        let permit = self.join_queue();
        (self.try_admit(&permit, inner) == Some(true)).then_some(permit)
    }

    /// The RAM of all running sandboxes, shared or not.
    pub fn memory_bytes(&self) -> u64 {
        self.0.state.lock().taken.values().map(|(_, memory)| memory).sum()
    }

    /// A permit that is only a place in the queue so far.
    fn join_queue(&self) -> RunPermit {
        RunPermit { table: self.0.clone(), ticket: self.0.state.lock().waiting.join() }
    }

    /// Whether there was room, or `None` if others are ahead.
    fn try_admit(&self, permit: &RunPermit, inner: &Arc<SandboxInner>) -> Option<bool> {
        let mut state = self.0.state.lock();
        let ahead = state.waiting.ahead(permit.ticket)?;
        if state.taken.len() + ahead >= self.0.cap {
            return (ahead == 0).then_some(false);
        }
        state.waiting.leave(permit.ticket);
        state.taken.insert(permit.ticket, (Arc::downgrade(inner), 0));
        Some(true)
    }

    fn wait(&self, permit: &RunPermit) {
        let mut state = self.0.state.lock();
        if let Some(ahead @ 1..) = state.waiting.ahead(permit.ticket) {
            drop(state);
            WaitQueue::wait(ahead);
        } else {
            // A signal since it looked is missed, so it soon looks again.
            self.0.vacancy.wait_for(&mut state, TICK / 10);
        }
    }
}

impl Shared {
    /// The sandboxes that have a VM, or are about to.
    pub fn running(self: &Arc<Self>) -> Vec<Sandbox> {
        let holders: Vec<_> =
            self.run_slots.0.state.lock().taken.values().map(|(inner, _)| inner.clone()).collect();
        holders.iter().filter_map(Weak::upgrade).map(|inner| self.handle(inner)).collect()
    }

    /// Waits for a slot, first come first served, unless `give_up`. At the head of the queue it
    /// suspends the sandbox that has been idle longest.
    pub fn acquire_permit(
        self: &Arc<Self>,
        inner: &Arc<SandboxInner>,
        give_up: GiveUp<'_>,
    ) -> Result<Option<RunPermit>> {
        let permit = self.run_slots.join_queue();
        loop {
            match self.run_slots.try_admit(&permit, inner) {
                Some(true) => return Ok(Some(permit)),
                _ if give_up() => return Ok(None),
                Some(false) if self.evict()? => {}
                _ => self.run_slots.wait(&permit),
            }
        }
    }

    /// Returns whether a slot was freed. Fails if some could be, but for an error.
    fn evict(self: &Arc<Self>) -> Result<bool> {
        let running = self.running();
        if running.len() == self.run_slots.0.cap
            && running.iter().all(|sandbox| {
                sandbox.is_never_evicted()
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
            match sandbox.try_evict() {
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
