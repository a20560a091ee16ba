//! The guest's peer in one connection: a whole smoltcp, with one socket.
//!
//! So no packet is matched against other connections, and only those with work are polled.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use coppice_uplink::MTU;
use coppice_uplink::link::Link;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant as Clock;
use smoltcp::wire::HardwareAddress;

use crate::guest::deliver;

pub struct Stack {
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
    started: Instant,
    clock: Clock,
}

impl Stack {
    /// `None` for port 0.
    pub fn listen(at: SocketAddr, buffer_bytes: usize) -> Option<Self> {
        let buffer = || SocketBuffer::new(vec![0; buffer_bytes]);
        let mut socket = Socket::new(buffer(), buffer());
        // Packets come in batches, and are answered once for each.
        socket.set_ack_delay(None);
        socket.set_nagle_enabled(false);
        socket.listen(at).ok()?;
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = RandomState::new().hash_one(at);
        let wire = &mut Wire { incoming: None, link: None, scratch: &mut Vec::new() };
        let mut interface = Interface::new(config, wire, Clock::ZERO);
        interface.set_any_ip(true);
        let mut sockets = SocketSet::new(Vec::new());
        let socket = sockets.add(socket);
        Some(Self { interface, sockets, socket, started: Instant::now(), clock: Clock::ZERO })
    }

    pub fn socket(&self) -> &Socket<'static> {
        self.sockets.get(self.socket)
    }

    pub fn socket_mut(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.socket)
    }

    pub fn receive(&mut self, packet: &[u8], link: &Link) {
        let wire = &mut Wire { incoming: Some(packet), link: Some(link), scratch: &mut Vec::new() };
        let now = self.now();
        self.interface.poll_ingress_single(now, wire, &mut self.sockets);
    }

    /// Sends all that is due. Returns when more will be, if nothing else happens.
    pub fn transmit(&mut self, link: &Link, scratch: &mut Vec<u8>) -> Option<Instant> {
        let now = self.now();
        let wire = &mut Wire { incoming: None, link: Some(link), scratch };
        self.interface.poll(now, wire, &mut self.sockets);
        let delay = self.interface.poll_delay(now, &self.sockets);
        delay
            .filter(|_| self.socket().is_open())
            .map(|delay| Instant::now() + Duration::from(delay))
    }

    /// It stands still once both sides have closed, or the end of TIME-WAIT would discard what a
    /// slow peer has yet to take.
    fn now(&mut self) -> Clock {
        if self.socket().is_open() {
            self.clock = Clock::ZERO + self.started.elapsed().into();
        }
        self.clock
    }
}

/// What smoltcp takes for a network card.
struct Wire<'a> {
    incoming: Option<&'a [u8]>,
    link: Option<&'a Link>,
    scratch: &'a mut Vec<u8>,
}

struct Incoming<'a>(&'a [u8]);
struct Outgoing<'a>(&'a Link, &'a mut Vec<u8>);

impl phy::Device for Wire<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, now: Clock) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((Incoming(self.incoming.take()?), self.transmit(now)?))
    }

    fn transmit(&mut self, _: Clock) -> Option<Outgoing<'_>> {
        Some(Outgoing(self.link?, self.scratch))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        // The guest leaves its own undone, and is told that ours have been checked.
        capabilities.checksum.tcp = Checksum::None;
        capabilities
    }
}

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let Self(link, scratch) = self;
        scratch.resize(len.max(scratch.len()), 0);
        let result = write(&mut scratch[..len]);
        deliver(link, Some(&scratch[..len]));
        result
    }
}
