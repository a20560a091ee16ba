//! One user's connection: a stream in the guest, joined to a Unix socket on the host.

use std::os::fd::OwnedFd;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, SendFlags, Shutdown};

use super::credit::Credit;
use super::fifo::Fifo;
use super::packet::{Header, Packet, Ports, Sender, op, shut};
use crate::Fault;
use crate::virtio::direct::Span;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The host's user has asked to connect, and the guest has not heard yet.
    Calling,
    /// The guest has heard, and has not answered.
    Ringing,
    /// The guest has asked to connect, and has not heard that it did.
    Answering,
    Open,
    /// The guest is done with it. It lasts until the host has all that the guest sent.
    Draining,
}

pub(super) struct Connection {
    ports: Ports,
    socket: OwnedFd,
    phase: Phase,
    credit: Credit,
    to_host: Fifo,
    /// Whether a read from the socket may give something. Its events are edges, so this remembers.
    readable: bool,
    /// What each side will no longer do, and how much of the host's part the guest knows.
    guest_shut: u32,
    host_shut: u32,
    announced_shut: u32,
}

impl Connection {
    pub fn from_host(ports: Ports, socket: OwnedFd) -> Self {
        Self {
            ports,
            socket,
            phase: Phase::Calling,
            credit: Credit::default(),
            to_host: Fifo::default(),
            readable: true,
            guest_shut: 0,
            host_shut: 0,
            announced_shut: 0,
        }
    }

    pub fn from_guest(request: &Header, socket: OwnedFd) -> Self {
        let mut connection = Self::from_host(request.ports, socket);
        connection.phase = Phase::Answering;
        connection.credit.observe(request);
        connection
    }

    /// Whether neither side has anything more coming.
    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Draining && self.to_host.is_empty()
    }

    /// Takes the socket's events. It touches nothing of the guest's.
    pub fn notice(&mut self, events: EventFlags) {
        let closed = EventFlags::HUP | EventFlags::ERR;
        self.readable |= events.intersects(EventFlags::IN | closed);
        if events.intersects(closed) {
            self.host_shut |= shut::RECEIVE;
        }
        self.flush();
    }

    /// Takes a packet from the guest. Returns whether the connection is still open for it.
    pub fn receive(&mut self, packet: &Packet) -> Result<bool, Fault> {
        let header = &packet.header;
        self.credit.observe(header);
        let sending = self.guest_shut & shut::SEND == 0;
        match (self.phase, header.op) {
            (Phase::Ringing, op::RESPONSE) => {
                self.phase = Phase::Open;
                // The first bytes on a socket always fit, so a failure means that nobody reads.
                let line = format!("OK {}\n", self.ports.host);
                if net::send(&self.socket, line.as_bytes(), SendFlags::NOSIGNAL) != Ok(line.len()) {
                    self.host_shut |= shut::RECEIVE;
                }
            }
            (Phase::Open, op::DATA) if sending && self.to_host.admits(packet.len) => {
                // If this fails then so does the flush, which knows what to do about it.
                let next = self.to_host.is_empty().then(|| packet.payload()).transpose()?;
                let sent = next.and_then(|payload| payload.send_to(&self.socket).ok()).unwrap_or(0);
                self.credit.consume(sent);
                packet.append_to(&mut self.to_host, sent)?;
            }
            (Phase::Open, op::SHUTDOWN) => self.shut_guest(header.flags & shut::BOTH),
            (Phase::Open | Phase::Answering, op::CREDIT_UPDATE | op::CREDIT_REQUEST) => {}
            _ => self.shut_guest(shut::BOTH),
        }
        self.flush();
        // A reset is also the proper answer to a full shutdown.
        if self.guest_shut == shut::BOTH {
            self.phase = Phase::Draining;
        }
        Ok(self.phase != Phase::Draining)
    }

    fn shut_guest(&mut self, flags: u32) {
        // Otherwise a host that is blocked in a write would never come to read the rest.
        if flags & !self.guest_shut & shut::RECEIVE != 0 {
            let _ = net::shutdown(&self.socket, Shutdown::Read);
        }
        self.guest_shut |= flags;
    }

    /// Passes on to the host as much as it takes, and then the guest's end of stream.
    fn flush(&mut self) {
        while !self.to_host.is_empty() {
            let taken = match net::send(&self.socket, self.to_host.bytes(), SendFlags::NOSIGNAL) {
                Ok(taken) => taken,
                Err(Errno::AGAIN) => return,
                Err(_) => {
                    self.host_shut |= shut::RECEIVE;
                    self.to_host.len()
                }
            };
            self.to_host.consume(taken);
            self.credit.consume(taken);
        }
        // Once only: every shutdown is another event on the socket.
        if self.guest_shut & shut::SEND != 0 && self.host_shut & shut::RECEIVE == 0 {
            let _ = net::shutdown(&self.socket, Shutdown::Write);
            self.host_shut |= shut::RECEIVE;
            self.announced_shut |= shut::RECEIVE;
        }
    }

    /// The operation of the next packet for the guest, if any is due.
    fn due(&self) -> Option<u16> {
        let flowing = self.host_shut & shut::SEND == 0 && self.guest_shut & shut::RECEIVE == 0;
        match self.phase {
            Phase::Calling => Some(op::REQUEST),
            Phase::Answering => Some(op::RESPONSE),
            Phase::Ringing | Phase::Draining => None,
            Phase::Open if flowing && self.readable && self.credit.available() > 0 => {
                Some(op::DATA)
            }
            Phase::Open if !flowing && self.host_shut & shut::RECEIVE != 0 => Some(op::RESET),
            Phase::Open if self.host_shut != self.announced_shut => Some(op::SHUTDOWN),
            Phase::Open => self.credit.update_due(self.to_host.len()).then_some(op::CREDIT_UPDATE),
        }
    }

    pub fn has_packet(&self) -> bool {
        self.due().is_some()
    }

    /// Sends the guest at most one packet. Returns false if it has no buffer for that.
    pub fn deliver(&mut self, sender: &mut Sender) -> Result<bool, Fault> {
        let Some(op) = self.due() else {
            return Ok(true);
        };
        let Some(room) = sender.room()? else {
            return Ok(false);
        };
        let mut len = 0;
        let mut flags = 0;
        match op {
            op::DATA => {
                len = self.read(&sender.payload(room.min(self.credit.available()))?);
                if len == 0 {
                    return Ok(true);
                }
            }
            op::SHUTDOWN => (flags, self.announced_shut) = (self.host_shut, self.host_shut),
            op::REQUEST => self.phase = Phase::Ringing,
            op::RESPONSE => self.phase = Phase::Open,
            op::RESET => self.phase = Phase::Draining,
            _ => {}
        }
        sender.seal(Header { flags, ..self.credit.stamp(self.ports, op, len) }, len)?;
        Ok(true)
    }

    /// Reads from the host, and returns how many bytes. If there are none, it notes why.
    fn read(&mut self, into: &Span<'_>) -> usize {
        match into.read_from(&self.socket) {
            Err(Errno::AGAIN) => self.readable = false,
            Ok(0) | Err(_) => self.host_shut |= shut::SEND,
            Ok(len) => return len,
        }
        0
    }
}
