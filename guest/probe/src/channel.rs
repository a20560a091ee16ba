//! The call channel: frames over the vsock stream. Calls run one at a time, in order.

use coppice_probe::wire::{PORT, PREFIX, Reply, Request, Tag};

use crate::buffer::{Buffer, Line};
use crate::vsock::{INBOX, Stream};

/// Only this much of a frame is read, since the host may lack the credit for more.
const FRAME_HEAD: usize = INBOX / 2;

pub struct Channel {
    stream: Stream,
    /// Replies are gathered, so that a call's output and exit cost one exit of the vCPU.
    outbox: Buffer<384>,
    /// The bytes at the front of the inbox that hold calls not yet started.
    queued: usize,
    /// The bytes of a frame that are still to be dropped.
    skip: usize,
    running: Tag,
    killed: bool,
    /// The last call that was killed before it had started.
    killed_early: Option<Tag>,
    /// From the last `Begin`.
    pub seed: [u8; 32],
    /// From the last `Begin`.
    pub hostname: Buffer<64>,
}

impl Channel {
    pub fn open() -> Option<Self> {
        let mut channel = Self {
            stream: Stream::connect(PORT)?,
            outbox: Buffer::new(),
            queued: 0,
            skip: 0,
            running: Tag::default(),
            killed: false,
            killed_early: None,
            seed: [0; 32],
            hostname: Buffer::new(),
        };
        channel.reply(Reply::Hello);
        channel.flush();
        Some(channel)
    }

    /// Starts the next call, if one has come, and returns its text.
    pub fn next_call(&mut self) -> Option<Line> {
        if self.queued == 0 {
            self.attend();
        }
        let frame = &self.stream.inbox()[..self.queued];
        let len = frame_len(frame)?;
        let (tag, Request::Exec(arguments)) = Request::decode(&frame[PREFIX..len])? else {
            return None;
        };
        let mut line = Line::new();
        for argument in arguments {
            line.push(argument);
            line.push(b" ");
        }
        self.queued -= len;
        self.stream.consume(0, len);
        self.running = tag;
        self.killed = self.killed_early == Some(tag);
        Some(line)
    }

    /// Serves every request that has come, except for calls, which it queues.
    pub fn attend(&mut self) {
        while self.serve_one() || self.stream.receive() {}
    }

    pub fn was_killed(&self) -> bool {
        self.killed
    }

    pub fn has_queued_call(&self) -> bool {
        self.queued > 0
    }

    /// Adds a reply to the running call. It is sent by [`Self::flush`] at the latest.
    pub fn reply(&mut self, reply: Reply) {
        self.reply_to(self.running, reply);
    }

    pub fn announce_no_processes(&mut self) {
        self.reply(Reply::NoProcesses);
    }

    pub fn flush(&mut self) {
        self.stream.send(&self.outbox);
        self.outbox.clear();
    }

    fn reply_to(&mut self, tag: Tag, reply: Reply) {
        reply.encode(tag, &mut |piece| {
            let mut rest = self.outbox.push(piece);
            while !rest.is_empty() {
                self.flush();
                rest = self.outbox.push(rest);
            }
        });
    }

    /// Says whether it got anywhere.
    fn serve_one(&mut self) -> bool {
        let unread = &self.stream.inbox()[self.queued..];
        if self.skip > 0 {
            let len = self.skip.min(unread.len());
            self.skip -= len;
            self.stream.consume(self.queued, len);
            return len > 0;
        }
        let Some(len) = frame_len(unread) else {
            return false;
        };
        let Some(head) = unread.get(PREFIX..len.min(FRAME_HEAD)) else {
            return false;
        };
        let Some((tag, request)) = Request::decode(head) else {
            panic!("a malformed frame");
        };
        match request {
            Request::Exec(_) if len <= FRAME_HEAD => {
                self.queued += len;
                return true;
            }
            Request::Exec(_) => self.reply_to(tag, Reply::Failed("too long for the probe")),
            Request::Task => self.reply_to(tag, Reply::Failed("the probe has no processes")),
            Request::Begin { seed, hostname } => {
                self.seed = *seed;
                self.hostname.clear();
                self.hostname.push(hostname);
            }
            Request::Kill if tag == self.running => self.killed = true,
            Request::Kill => self.killed_early = Some(tag),
            Request::Ping => self.reply_to(tag, Reply::Pong),
            Request::Freeze => self.reply_to(tag, Reply::Frozen),
            Request::Other => {}
        }
        self.flush();
        self.skip = len;
        true
    }
}

/// The length of the frame that `bytes` starts with, prefix and all.
fn frame_len(bytes: &[u8]) -> Option<usize> {
    Some(PREFIX + u32::from_le_bytes(*bytes.first_chunk()?) as usize)
}
