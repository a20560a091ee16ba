//! The host's side of one call: how much output it takes, and how much input it may send.

use coppice_protocol::{Exit, MAX_CHUNK, Reply, Resource};

use crate::channel::{Channel, Key};

/// How much input a call with flow control can have waiting in init.
const INPUT_WINDOW: i64 = 128 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

/// How a call ended.
#[derive(Clone, Default)]
pub struct Ending {
    pub exit: Exit,
    pub exceeded: Option<Resource>,
    /// The host sent the signal that ended it.
    pub stopped: bool,
    /// Why it never got as far as its program.
    pub refusal: Option<String>,
}

pub struct Client {
    key: Key,
    /// How many more bytes it wants of each stream.
    allowance: [u64; 2],
    /// How many it has room for now, if it keeps count.
    credit: Option<i64>,
    /// The input that it may send without hearing from us. Its first comes unasked.
    granted: i64,
    pub truncated: bool,
}

impl Client {
    pub fn new(key: Key, output_limit: u64, window: Option<u32>) -> Self {
        Self {
            key,
            allowance: [output_limit; 2],
            credit: window.map(Into::into),
            granted: 0,
            truncated: false,
        }
    }

    pub fn key(&self) -> Key {
        self.key
    }

    pub fn has_flow_control(&self) -> bool {
        self.credit.is_some()
    }

    /// Whether to read the stream now, given whether the channel has `room`.
    pub fn takes(&self, stream: Stream, room: bool) -> bool {
        self.allowance[stream as usize] == 0 || room && self.credit.is_none_or(|credit| credit > 0)
    }

    pub fn add_credit(&mut self, bytes: u32) {
        self.credit = self.credit.map(|credit| credit.saturating_add(bytes.into()));
    }

    /// Sends the part of `bytes` that it wants.
    pub fn send(&mut self, stream: Stream, bytes: &[u8], channel: &mut Channel) {
        let allowance = &mut self.allowance[stream as usize];
        let wanted = (bytes.len() as u64).min(*allowance);
        *allowance -= wanted;
        self.truncated |= wanted < bytes.len() as u64;
        self.credit = self.credit.map(|credit| credit.saturating_sub_unsigned(wanted));
        for chunk in bytes[..wanted as usize].chunks(MAX_CHUNK) {
            let reply = match stream {
                Stream::Stdout => Reply::Stdout(chunk.into()),
                Stream::Stderr => Reply::Stderr(chunk.into()),
            };
            channel.send(self.key, reply);
        }
    }

    pub fn note_input(&mut self, len: usize) {
        self.granted = self.granted.saturating_sub_unsigned(len as u64);
    }

    /// Lets it send more, once that is worth a frame. `backlog` is what the call has yet to take.
    pub fn grant(&mut self, backlog: usize, channel: &mut Channel) {
        let room = (INPUT_WINDOW - self.granted).saturating_sub_unsigned(backlog as u64);
        if self.has_flow_control() && room >= INPUT_WINDOW / 2 {
            self.granted += room;
            channel.send(self.key, Reply::Credit(room.unsigned_abs() as u32));
        }
    }

    pub fn answer(self, ending: &Ending, channel: &mut Channel) {
        if let Some(why) = &ending.refusal {
            return channel.send(self.key, Reply::Failed(why.clone()));
        }
        if let Some(resource) = ending.exceeded {
            channel.send(self.key, Reply::Exceeded(resource));
        }
        if ending.stopped {
            channel.send(self.key, Reply::Stopped);
        }
        channel.send(self.key, Reply::Exit(Exit { truncated: self.truncated, ..ending.exit }));
    }

    /// Answers with a result of init's own.
    pub fn conclude(mut self, stdout: &[u8], channel: &mut Channel) {
        self.send(Stream::Stdout, stdout, channel);
        self.answer(&Ending::default(), channel);
    }
}
