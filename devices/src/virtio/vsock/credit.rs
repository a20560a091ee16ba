//! A connection's credit, in both directions.

use serde::{Deserialize, Serialize};

use super::fifo::WINDOW;
use super::packet::{Header, Ports, op};

/// One connection's flow control. The counts of bytes wrap around.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Credit {
    sent: u32,
    guest_window: u32,
    guest_consumed: u32,
    consumed: u32,
    /// What the guest was last told of `consumed`.
    announced: u32,
    /// Whether the guest has asked for an update.
    asked: bool,
}

impl Credit {
    /// Takes the figures that every packet from the guest carries.
    pub fn observe(&mut self, header: &Header) {
        self.guest_window = header.window;
        self.guest_consumed = header.consumed;
        self.asked |= header.op == op::CREDIT_REQUEST;
    }

    /// How many more bytes the guest can take. It may shrink its window below what it holds.
    pub fn available(&self) -> usize {
        self.guest_window.saturating_sub(self.sent.wrapping_sub(self.guest_consumed)) as usize
    }

    pub fn consume(&mut self, len: usize) {
        self.consumed = self.consumed.wrapping_add(len as u32);
    }

    /// Whether our credit is worth a packet of its own, while we hold `unread` bytes: only when the
    /// guest believes half of it spent. Newer Linux spends no more than its own window.
    pub fn update_due(&self, unread: usize) -> bool {
        let news = self.consumed.wrapping_sub(self.announced) as usize;
        self.asked || (news > 0 && news + unread >= WINDOW.min(self.guest_window) as usize / 2)
    }

    /// The header for a packet with `len` bytes of payload, which now counts as sent.
    pub fn stamp(&mut self, ports: Ports, op: u16, len: usize) -> Header {
        self.sent = self.sent.wrapping_add(len as u32);
        self.announced = self.consumed;
        self.asked = false;
        Header { ports, op, flags: 0, window: WINDOW, consumed: self.consumed }
    }
}
