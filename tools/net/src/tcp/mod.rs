//! A guest's connection, joined to a socket of the host.
//!
//! The guest's SYN is answered only once the host's socket has connected, so that a refusal out
//! there is a refusal in here. Any end but an orderly one is a reset on both sides.

mod questions;
mod stack;
mod tunnel;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use coppice_uplink::link::Link;
use coppice_uplink::{Body, Packet};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, Shutdown, sockopt};
use smoltcp::socket::tcp::{RecvError, State};

use crate::gate::{Gate, Target};
use crate::guest::deliver;
use crate::secrets::{self, Relay, Site};
pub use questions::Questions;
use stack::Stack;
use tunnel::Handshake;

/// The buffer each way of a roomy connection, and of any other.
const LARGE: usize = 256 << 10;
const SMALL: usize = 32 << 10;
/// How long one of a name's addresses has to answer, if there is another to try.
const PATIENCE: Duration = Duration::from_secs(3);
const KEEP_ALIVE: Duration = Duration::from_secs(60);

pub struct Connection {
    host: OwnedFd,
    /// The first is the one that `host` connects to.
    targets: VecDeque<Target>,
    /// The guest's SYN, until the host's socket has connected.
    syn: Option<Vec<u8>>,
    /// Between that and the proxy's consent, if it has one.
    handshake: Option<Handshake>,
    /// A host of secrets, until the first bytes have shown whether this is HTTPS to it.
    site: Option<Site>,
    /// If it is, `host` leads to this, which has the real socket.
    relay: Option<Relay>,
    /// The guest gave up before it had an answer.
    abandoned: bool,
    guest: Stack,
    roomy: bool,
    /// The host's socket has something for us.
    ready: bool,
    /// All that the guest will send has been passed on.
    sent_all: bool,
    deadline: Option<Instant>,
}

impl Connection {
    /// `None` if none of the targets can be tried.
    pub fn dial(
        syn: &Packet<'_>,
        targets: Vec<Target>,
        site: Option<Site>,
        roomy: bool,
    ) -> Option<Self> {
        let mut targets = VecDeque::from(targets);
        let (host, deadline) = connect_to_first(&mut targets, roomy)?;
        let guest = Stack::listen(syn.flow.to, if roomy { LARGE } else { SMALL })?;
        let syn = Some(syn.bytes.into());
        Some(Self {
            host,
            targets,
            syn,
            handshake: None,
            site,
            relay: None,
            abandoned: false,
            guest,
            roomy,
            ready: false,
            sent_all: false,
            deadline,
        })
    }

    pub fn is_roomy(&self) -> bool {
        self.roomy
    }

    pub fn interest(&self) -> (BorrowedFd<'_>, PollFlags) {
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, self.handshake.is_some() || self.guest.socket().can_send());
        let has_output = self.site.is_none() && self.guest.socket().can_recv();
        events.set(PollFlags::OUT, self.is_connecting() || has_output);
        (self.host.as_fd(), events)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn notice(&mut self, ready: bool) {
        self.ready = ready;
    }

    pub fn receive(&mut self, packet: &Packet<'_>, link: &Link) {
        match (&self.syn, &packet.body) {
            (None, _) => self.guest.receive(packet.bytes, link),
            // The SYN stays, or a second one could reach the stack ahead of a proxy's consent.
            (Some(_), Body::Tcp(segment)) if segment.rst() => self.abandoned = true,
            (Some(_), _) => return,
        }
        self.deadline = Some(Instant::now());
    }

    /// Ends it unless the policy still allows it. Returns whether it goes on.
    pub fn review(&mut self, gate: &Gate<'_>, link: &Link) -> bool {
        self.targets.iter().all(|target| gate.keeps(target)) || self.reset(link, &mut Vec::new())
    }

    /// Moves whatever can be moved. Returns whether it goes on.
    pub fn turn(
        &mut self,
        gate: &Gate<'_>,
        link: &Link,
        now: Instant,
        scratch: &mut Vec<u8>,
    ) -> bool {
        if self.abandoned {
            return false;
        } else if !self.ready && self.deadline.is_none_or(|deadline| now < deadline) {
            return true;
        }
        if self.is_connecting() && !(self.ready && sockopt::socket_error(&self.host) == Ok(Ok(())))
        {
            if let Some(target) =
                self.targets.pop_front().filter(|it| it.tunnel_request().is_some())
            {
                gate.deny(false, target.label(), "the proxy cannot be reached");
            }
            let Some(next) = connect_to_first(&mut self.targets, self.roomy) else {
                return self.reset(link, scratch);
            };
            (self.host, self.deadline) = next;
            return true;
        }
        match self.pass_proxy(now) {
            Ok(true) => {}
            Ok(false) => return true,
            Err(reason) => {
                self.targets
                    .iter()
                    .take(1)
                    .for_each(|target| gate.deny(false, target.label(), &reason));
                return self.reset(link, scratch);
            }
        }
        if let Some(syn) = self.syn.take() {
            self.targets.truncate(1);
            self.guest.receive(&syn, link);
        }
        let carried = self.carry(gate);
        // What the peer said before it broke off still reaches the guest.
        self.deadline = self.guest.transmit(link, scratch);
        match carried {
            Ok(()) => self.guest.socket().is_open() || !self.sent_all,
            Err(_) => self.reset(link, scratch),
        }
    }

    fn is_connecting(&self) -> bool {
        self.syn.is_some() && self.handshake.is_none()
    }

    /// Whether the host's socket, which has connected, leads to the target yet.
    fn pass_proxy(&mut self, now: Instant) -> Result<bool, String> {
        let request = self.targets.front().and_then(Target::tunnel_request);
        let Some(request) = request.filter(|_| self.syn.is_some()) else { return Ok(true) };
        let handshake = self.handshake.get_or_insert_with(|| Handshake::begin(&self.host, request));
        self.deadline = Some(handshake.deadline);
        let is_open = handshake.advance(&self.host, now)?;
        self.handshake.take_if(|_| is_open);
        Ok(is_open)
    }

    fn carry(&mut self, gate: &Gate<'_>) -> io::Result<()> {
        if self.guest.socket().state() == State::SynReceived {
            return Ok(());
        }
        self.look_for_https(gate)?;
        let sent = if self.site.is_none() { self.send() } else { Ok(()) };
        let ended = self.fetch();
        if sent.and(ended)? {
            self.guest.socket_mut().close();
        }
        Ok(())
    }

    /// Decides whether it is relayed, once the guest has said enough.
    fn look_for_https(&mut self, gate: &Gate<'_>) -> io::Result<()> {
        let Some(site) = &self.site else { return Ok(()) };
        let socket = self.guest.socket_mut();
        let mut start = vec![0; socket.recv_queue().min(SMALL)];
        let _ = socket.peek_slice(&mut start);
        let can_say_more = socket.state() == State::Established && start.len() < SMALL;
        match secrets::is_https_to(&site.name, &start) {
            None if can_say_more => return Ok(()),
            Some(true) => self.relay = Some(gate.secrets.relay(site.clone(), &mut self.host)?),
            _ => {}
        }
        self.site = None;
        Ok(())
    }

    /// From the guest to the host's socket.
    fn send(&mut self) -> io::Result<()> {
        let socket = self.guest.socket_mut();
        while !self.sent_all {
            let write = |bytes: &mut [u8]| match bytes {
                [] => (0, Err(Errno::AGAIN)),
                _ => counted(rustix::io::write(&self.host, bytes)),
            };
            match socket.recv(write) {
                Ok(Err(Errno::AGAIN)) => break,
                Ok(written) => drop(written?),
                Err(RecvError::InvalidState) => return Err(Errno::CONNRESET.into()),
                Err(RecvError::Finished) => {
                    self.sent_all = true;
                    sockopt::set_socket_linger(&self.host, None)?;
                    net::shutdown(&self.host, Shutdown::Write)?;
                    // A guest forgets a closed connection in silence, if the peer never closes it.
                    socket.set_keep_alive(Some(KEEP_ALIVE.into()));
                }
            }
        }
        Ok(())
    }

    /// From the host's socket to the guest. Returns whether the peer has no more to send.
    fn fetch(&mut self) -> io::Result<bool> {
        let socket = self.guest.socket_mut();
        while self.ready && socket.can_send() {
            match socket.send(|room| counted(rustix::io::read(&self.host, room))) {
                Ok(Ok(0)) => return Ok(true),
                Ok(Err(Errno::AGAIN)) | Err(_) => break,
                Ok(read) => {
                    read?;
                    // In HTTPS the client speaks first.
                    self.site = None;
                }
            }
        }
        Ok(false)
    }

    /// Returns false, since it does not go on.
    fn reset(&mut self, link: &Link, scratch: &mut Vec<u8>) -> bool {
        let _ = sockopt::set_socket_linger(&self.host, Some(Duration::ZERO));
        deliver(link, self.syn.as_deref().and_then(Packet::parse).and_then(|syn| syn.refusal()));
        self.guest.socket_mut().abort();
        self.guest.transmit(link, scratch);
        false
    }
}

fn counted(moved: Result<usize, Errno>) -> (usize, Result<usize, Errno>) {
    (moved.unwrap_or(0), moved)
}

/// Drops the targets that fail at once. Returns the socket, and when to try the next instead.
fn connect_to_first(
    targets: &mut VecDeque<Target>,
    roomy: bool,
) -> Option<(OwnedFd, Option<Instant>)> {
    loop {
        if let Ok(socket) = connect(targets.front()?, roomy) {
            return Some((socket, (targets.len() > 1).then(|| Instant::now() + PATIENCE)));
        }
        targets.pop_front();
    }
}

fn connect(target: &Target, roomy: bool) -> io::Result<OwnedFd> {
    let socket = target.socket()?;
    // However this process ends, the peer does not take half a stream for a whole one.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEP_ALIVE)?;
    if !roomy {
        // Or the kernel would let each grow to megabytes.
        sockopt::set_socket_recv_buffer_size(&socket, 2 * SMALL)?;
        sockopt::set_socket_send_buffer_size(&socket, 2 * SMALL)?;
    }
    match net::connect(&socket, &target.next_hop()) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}
