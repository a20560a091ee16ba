//! Vsock packets, as they cross the two queues.

use serde::{Deserialize, Serialize};

use super::fifo::Fifo;
use crate::error::require;
use crate::virtio::direct::Span;
use crate::virtio::queue::{Queue, Request, field};
use crate::{Fault, Flow};

const HEADER: usize = 44;
/// Linux drops longer packets.
const MAX_PAYLOAD: usize = 64 << 10;
/// With less, a guest that refilled its queue from another vCPU could keep us at it for a minute.
const MIN_ROOM: usize = 64;
const HOST_CID: u64 = 2;
const TYPE_STREAM: u16 = 1;

/// What a packet does.
pub(super) mod op {
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RESET: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const DATA: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;
}

/// The flags of a shutdown: what its sender will no longer do.
pub(super) mod shut {
    pub const RECEIVE: u32 = 1;
    pub const SEND: u32 = 2;
    pub const BOTH: u32 = RECEIVE | SEND;
}

/// The name of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ports {
    pub host: u32,
    pub guest: u32,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Header {
    pub ports: Ports,
    pub op: u16,
    pub flags: u32,
    /// How many unread bytes the sender can hold (`buf_alloc`).
    pub window: u32,
    /// How many bytes it has read so far (`fwd_cnt`).
    pub consumed: u32,
}

/// A packet from the guest, whose payload is still in guest RAM.
pub(super) struct Packet<'a> {
    pub header: Header,
    pub is_stream: bool,
    /// The payload's length.
    pub len: usize,
    request: &'a Request,
}

impl<'a> Packet<'a> {
    /// Gives `None` for a packet that is not from the guest at `cid` to the host.
    pub fn parse(request: &'a Request, cid: u32) -> Result<Option<Self>, Fault> {
        let mut bytes = [0; HEADER];
        request.read(0, &mut bytes)?;
        let u16_at = |offset| u16::from_le_bytes(field(&bytes, offset));
        let u32_at = |offset| u32::from_le_bytes(field(&bytes, offset));
        let u64_at = |offset| u64::from_le_bytes(field(&bytes, offset));
        let len = u32_at(24) as usize;
        require(len <= request.readable() - HEADER, "a packet is shorter than its header says")?;
        let header = Header {
            ports: Ports { guest: u32_at(16), host: u32_at(20) },
            op: u16_at(30),
            flags: u32_at(32),
            window: u32_at(36),
            consumed: u32_at(40),
        };
        let packet = Self { header, is_stream: u16_at(28) == TYPE_STREAM, len, request };
        Ok((u64_at(0) == u64::from(cid) && u64_at(8) == HOST_CID).then_some(packet))
    }

    pub fn payload(&self) -> Result<Span<'_>, Fault> {
        self.request.source(HEADER, self.len)
    }

    /// Appends its payload, less the first `skip` bytes.
    pub fn append_to(&self, fifo: &mut Fifo, skip: usize) -> Result<(), Fault> {
        self.request.read(HEADER + skip, fifo.grow(self.len - skip))
    }
}

/// The way to the guest at `cid`.
pub(super) struct Sender<'a> {
    pub queue: &'a mut Queue,
    pub cid: u32,
    pub flow: &'a mut Flow,
}

impl Sender<'_> {
    /// How much payload the next packet can carry, never 0. If the guest has no buffer for one, it
    /// will notify us when it has.
    pub fn room(&mut self) -> Result<Option<usize>, Fault> {
        let Some(buffer) = self.queue.peek()? else {
            return Ok(None);
        };
        let fits = buffer.writable() >= HEADER + MIN_ROOM;
        require(fits, "a receive buffer has no room for 64 bytes of data")?;
        Ok(Some(MAX_PAYLOAD.min(buffer.writable() - HEADER)))
    }

    /// Where a payload goes in the buffer that [`Self::room`] has just found.
    pub fn payload(&self, len: usize) -> Result<Span<'_>, Fault> {
        self.queue.request().sink(HEADER, len)
    }

    /// Sends a packet in that buffer.
    pub fn send(&mut self, header: Header, payload: &[u8]) -> Result<(), Fault> {
        self.queue.request().write(HEADER, payload)?;
        self.seal(header, payload.len())
    }

    /// The same for one whose `len` bytes of payload are there already.
    pub fn seal(&mut self, header: Header, len: usize) -> Result<(), Fault> {
        let mut bytes = [0; HEADER];
        let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
        put(0, &HOST_CID.to_le_bytes());
        put(8, &u64::from(self.cid).to_le_bytes());
        put(16, &header.ports.host.to_le_bytes());
        put(20, &header.ports.guest.to_le_bytes());
        put(24, &(len as u32).to_le_bytes());
        put(28, &TYPE_STREAM.to_le_bytes());
        put(30, &header.op.to_le_bytes());
        put(32, &header.flags.to_le_bytes());
        put(36, &header.window.to_le_bytes());
        put(40, &header.consumed.to_le_bytes());
        self.queue.request().write(0, &bytes)?;
        self.flow.count(len);
        self.queue.complete(HEADER + len)
    }
}
