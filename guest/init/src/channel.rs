//! Init's end of the call channel. It never blocks.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail};
use coppice_protocol::{Frame, MAX_CHUNK, MAX_REPLY, MAX_REQUEST, PORT, Reply, Request, VERSION};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{self, Errno};

use crate::{complain, sys};

/// With this much unsent we stop reading calls' output, so their writes block instead.
const OUTPUT_BACKLOG: usize = 2 * MAX_CHUNK;
/// With this much unsent we stop reading requests, since most of them add a reply.
const REPLY_BACKLOG: usize = 4 << 20;
const READ_SIZE: usize = 2 * MAX_CHUNK;

/// Whose a frame is. Call ids repeat from one monitor process to the next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Key {
    pub epoch: u64,
    pub call: u64,
}

pub struct Channel {
    socket: OwnedFd,
    incoming: Vec<u8>,
    outgoing: VecDeque<u8>,
}

impl Channel {
    pub fn connect() -> Result<Self> {
        let socket = sys::connect_to_host(PORT)?;
        io::ioctl_fionbio(&socket, true)?;
        let mut channel = Self { socket, incoming: Vec::new(), outgoing: VecDeque::new() };
        channel.send(Key::default(), Reply::Hello { version: VERSION });
        Ok(channel)
    }

    pub fn interest(&self) -> PollFd<'_> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.outgoing.len() < REPLY_BACKLOG);
        flags.set(PollFlags::OUT, !self.outgoing.is_empty());
        PollFd::from_borrowed_fd(self.socket.as_fd(), flags)
    }

    pub fn takes_output(&self) -> bool {
        self.outgoing.len() < OUTPUT_BACKLOG
    }

    /// Whether even more is waiting than calls' output accounts for.
    pub fn is_congested(&self) -> bool {
        self.outgoing.len() > REPLY_BACKLOG / 4
    }

    /// Reads once, and returns the requests that this completes.
    pub fn receive(&mut self) -> Result<Vec<(Key, Request)>> {
        self.incoming.reserve(READ_SIZE);
        match io::read(&self.socket, spare_capacity(&mut self.incoming)) {
            Ok(0) => bail!("the host closed the call channel"),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM) => {}
            Err(error) => return Err(error).context("cannot read the call channel"),
        }
        let mut requests = Vec::new();
        let mut used = 0;
        while let Some((frame, len)) = Frame::decode(&self.incoming[used..], MAX_REQUEST)
            .context("cannot understand the host")?
        {
            requests.push((Key { epoch: frame.epoch, call: frame.call }, frame.body));
            used += len;
        }
        self.incoming.drain(..used);
        if self.incoming.is_empty() {
            self.incoming.shrink_to(2 * READ_SIZE);
        }
        Ok(requests)
    }

    /// Queues a reply for the next [`Self::flush`].
    pub fn send(&mut self, Key { epoch, call }: Key, body: Reply) {
        match (Frame { epoch, call, body }).encode(MAX_REPLY) {
            Ok(bytes) => self.outgoing.extend(&bytes),
            Err(error) => complain(format_args!("cannot answer call {call}: {error}")),
        }
    }

    /// Sends as much as the host has room for.
    pub fn flush(&mut self) -> Result<()> {
        while !self.outgoing.is_empty() {
            match io::write(&self.socket, self.outgoing.as_slices().0) {
                Ok(sent) => drop(self.outgoing.drain(..sent)),
                Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM) => return Ok(()),
                Err(error) => return Err(error).context("cannot write to the call channel"),
            }
        }
        // Rewinds the ring, so that small replies keep dirtying the same page.
        self.outgoing.clear();
        Ok(())
    }
}
