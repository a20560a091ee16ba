//! The host gets a copy of what a background process writes, to show after a rollback has undone it.

use std::time::{Duration, Instant};

use coppice_protocol::{Logged, MAX_CHUNK, Reply};

use super::Call;
use crate::channel::{Channel, Key};
use crate::client::Stream;

/// A process that writes without end costs the channel one chunk of each stream in this time.
const INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Copies {
    /// How far the host has each log.
    ends: [u64; 2],
    last: Option<Instant>,
}

impl Call {
    /// When [`Self::copy_logs`] is due.
    pub(super) fn next_copy(&self) -> Option<Instant> {
        let is_behind = self.is_background() && self.copies.ends != self.log_ends();
        is_behind.then(|| self.copies.last.map_or_else(Instant::now, |last| last + INTERVAL))
    }

    /// The host may take a snapshot next, or go back to one, so it gets all until now.
    pub fn settle_logs(&mut self, channel: &mut Channel) {
        if self.is_background() {
            self.drain(channel);
            self.copy_logs(channel);
        }
    }

    /// Sends what is new in each log, or the end of that.
    pub(super) fn copy_logs(&mut self, channel: &mut Channel) {
        if self.next_copy().is_none() {
            return;
        }
        self.copies.last = Some(Instant::now());
        if channel.is_congested() {
            return;
        }
        for stream in Stream::BOTH {
            let log = &self.logs[stream as usize];
            let copied = std::mem::replace(&mut self.copies.ends[stream as usize], log.end());
            let offset = copied.max(log.start()).max(log.end().saturating_sub(MAX_CHUNK as u64));
            let bytes = log.copy_from(offset);
            if !bytes.is_empty() {
                let is_stderr = stream == Stream::Stderr;
                let name = self.name.clone();
                let logged = Logged { process: self.id, name, is_stderr, offset, bytes };
                channel.send(Key::default(), Reply::Logged(logged));
            }
        }
    }

    /// Tells the host that what it has of this process is gone by request, and not by a rollback.
    pub fn withdraw_copies(&self, channel: &mut Channel) {
        if self.copies.last.is_some() {
            channel.send(Key::default(), Reply::Forgotten(self.id));
        }
    }
}
