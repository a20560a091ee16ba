//! Threads that wait their turn. Only the first are ever woken, so a long queue costs its length.

use std::collections::VecDeque;
use std::thread::{self, Thread};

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
        if let Some(place) = place {
            self.waiting.remove(place);
        }
        if place == Some(0) {
            self.wake(1);
        }
    }

    /// Unparks the first `count`.
    pub fn wake(&self, count: usize) {
        self.waiting.iter().take(count).for_each(|(_, thread)| thread.unpark());
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}
