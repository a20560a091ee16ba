//! The clients that have attached to a process, each at its own place in the process's logs.

use std::time::Instant;

use anyhow::{Result, ensure};
use coppice_protocol::{Exit, Reply};

use super::{Call, Role, TIMED_OUT};
use crate::channel::Channel;
use crate::client::{Client, Ending, Stream};

/// How much of each stream is kept of a process, and of a service.
const LOG_BYTES: usize = 4 << 20;
const SERVICE_LOG_BYTES: usize = 64 << 10;

pub struct Reader {
    pub client: Client,
    offsets: [u64; 2],
    /// The logs' ends when it came. It gets that much, however short its time limit.
    owed: [u64; 2],
    leaves_at: Option<Instant>,
}

impl Reader {
    fn has_reached(&self, ends: [u64; 2]) -> bool {
        self.offsets[0] >= ends[0] && self.offsets[1] >= ends[1]
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.leaves_at.filter(|_| self.has_reached(self.owed))
    }

    fn leave(self, ending: &Ending, channel: &mut Channel) {
        channel.send(self.client.key(), Reply::Offsets(self.offsets));
        self.client.answer(ending, channel);
    }
}

impl Call {
    /// Gives `client` the output from these offsets on.
    pub fn attach(
        &mut self,
        mut client: Client,
        offsets: [u64; 2],
        leaves_at: Option<Instant>,
    ) -> Result<()> {
        let free = self.client.is_none() && self.starter.is_none();
        ensure!(free, "process {} still has its own caller", self.id);
        // An offset beyond the end is from a timeline that has been rolled back.
        let offsets = [0, 1].map(|stream| {
            let log = &self.logs[stream];
            client.truncated |= offsets[stream] < log.start();
            offsets[stream].clamp(log.start(), log.end())
        });
        self.readers.push(Reader { client, offsets, owed: self.log_ends(), leaves_at });
        Ok(())
    }

    /// Sends each reader what it has room for, and lets those go that are done.
    pub(super) fn serve_readers(&mut self, channel: &mut Channel) {
        let ends = self.log_ends();
        for mut reader in std::mem::take(&mut self.readers) {
            for stream in Stream::BOTH {
                let offset = &mut reader.offsets[stream as usize];
                while reader.client.takes(stream, channel.takes_output())
                    && let bytes @ [_, ..] = self.logs[stream as usize].read(*offset)
                {
                    reader.client.send(stream, bytes, channel);
                    *offset += bytes.len() as u64;
                }
            }
            if self.has_ended() && reader.has_reached(ends) {
                reader.leave(&self.ending, channel);
            } else if reader.deadline().is_some_and(|time| time <= Instant::now()) {
                let exit = Exit { code: TIMED_OUT, timed_out: true, ..Exit::default() };
                reader.leave(&Ending { exit, ..Ending::default() }, channel);
            } else {
                reader.client.grant(self.stdin.backlog(), channel);
                self.readers.push(reader);
            }
        }
        self.trim_logs(self.log_limit());
    }

    /// Whether a reader could be sent more, given whether the channel has `room`.
    pub fn owes_output(&self, room: bool) -> bool {
        let ends = self.log_ends();
        self.readers.iter().any(|reader| {
            let lags = |stream: Stream| reader.offsets[stream as usize] < ends[stream as usize];
            Stream::BOTH.into_iter().any(|stream| lags(stream) && reader.client.takes(stream, room))
        })
    }

    /// A reader that is a whole log behind holds the process up, and so misses nothing.
    pub(super) fn log_has_room(&self, stream: Stream) -> bool {
        !self.logs[stream as usize].exceeds(self.log_limit())
    }

    pub fn logged_bytes(&self) -> usize {
        self.logs[0].len() + self.logs[1].len()
    }

    /// Cuts each log down to `kept` bytes, as far as its readers allow.
    pub fn trim_logs(&mut self, kept: usize) {
        for (stream, log) in self.logs.iter_mut().enumerate() {
            let unread = self.readers.iter().map(|reader| reader.offsets[stream]).min();
            log.trim(kept, unread.unwrap_or(u64::MAX));
        }
    }

    fn log_limit(&self) -> usize {
        if matches!(self.role, Role::Service(_)) { SERVICE_LOG_BYTES } else { LOG_BYTES }
    }

    pub(super) fn log_ends(&self) -> [u64; 2] {
        [self.logs[0].end(), self.logs[1].end()]
    }
}
