//! Threads that wait their turn. Only the first is ever woken, so a long line costs its length.

use std::collections::VecDeque;
use std::thread::{self, Thread};

use crate::cancel::TICK;

#[derive(Default)]
pub struct WaitQueue {
    /// By ascending ticket.
    waiting: VecDeque<(u64, Thread)>,
    tickets: u64,
}

impl WaitQueue {
    /// Puts this thread at the end, and returns its ticket.
    pub fn join(&mut self) -> u64 {
        self.tickets += 1;
        self.waiting.push_back((self.tickets, thread::current()));
        self.tickets
    }

    /// How many are ahead of a ticket, unless it has left.
    pub fn ahead(&self, ticket: u64) -> Option<usize> {
        self.waiting.binary_search_by_key(&ticket, |(ticket, _)| *ticket).ok()
    }

    pub fn leave(&mut self, ticket: u64) {
        let place = self.ahead(ticket);
        place.and_then(|place| self.waiting.remove(place));
        if place == Some(0) {
            self.wake_first();
        }
    }

    pub fn wake_first(&self) {
        self.waiting.front().into_iter().for_each(|(_, thread)| thread.unpark());
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Sleeps until woken, or until it is time to look whether the caller has given up. Those far
    /// back look seldom.
    pub fn wait(ahead: usize) {
        thread::park_timeout(TICK * (1 + ahead as u32 / 32));
    }
}
