//! The metadata service's TCP, on IP packets in memory.
//!
//! Nothing is lost between it and the guest's buffers, so it needs no timer: it moves when the
//! guest does.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::sync::Arc;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr, IpProtocol, Ipv4Packet, TcpPacket};

use super::Metadata;
use super::http::{MAX_REQUEST, Service};
use crate::random;

const PORT: u16 = 80;
const MTU: usize = 1500;
/// One more takes the place of the oldest.
const MAX_CONNECTIONS: usize = 32;
const SEND_BUFFER: usize = 16 << 10;
/// More than this, while the guest takes none, are dropped. Each connection has room for a window.
const MAX_QUEUED: usize = MAX_CONNECTIONS * 16;

pub(super) struct Server {
    interface: Interface,
    sockets: SocketSet<'static>,
    /// Oldest first.
    connections: VecDeque<Connection>,
    queued: VecDeque<Vec<u8>>,
    metadata: Arc<Metadata>,
    started: std::time::Instant,
}

struct Connection {
    socket: SocketHandle,
    request: Vec<u8>,
    reply: VecDeque<u8>,
    /// The reply is the last.
    closing: bool,
}

impl Server {
    pub fn new(address: Ipv4Addr, metadata: Arc<Metadata>) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        let mut seed = [0; 8];
        // It only keeps sequence numbers apart from those before a restore.
        let _ = random::fill(&mut seed);
        config.random_seed = u64::from_le_bytes(seed);
        let mut queued = VecDeque::new();
        let mut wire = Wire { incoming: None, queued: &mut queued };
        let mut interface = Interface::new(config, &mut wire, Instant::ZERO);
        // With no prefix, any address of the guest's is a neighbour.
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 0)]));
        let sockets = SocketSet::new(Vec::new());
        let started = std::time::Instant::now();
        Self { interface, sockets, connections: VecDeque::new(), queued, metadata, started }
    }

    pub fn receive(&mut self, packet: &[u8], service: &mut Service) {
        let Some(segment) = segment(packet) else { return };
        if segment.syn() && segment.dst_port() == PORT {
            self.listen();
        }
        self.poll(Some(packet));
        for connection in &mut self.connections {
            connection.serve(self.sockets.get_mut(connection.socket), service);
        }
        self.poll(None);
        let is_over = |socket: &Socket<'_>| !socket.is_active();
        while let Some(index) =
            self.connections.iter().position(|open| is_over(self.sockets.get(open.socket)))
        {
            self.remove(index);
        }
    }

    pub fn next_packet(&mut self) -> Option<Vec<u8>> {
        self.queued.pop_front()
    }

    fn listen(&mut self) {
        if self.connections.len() == MAX_CONNECTIONS {
            self.sockets.get_mut::<Socket<'_>>(self.connections[0].socket).abort();
            self.poll(None);
            self.remove(0);
        }
        let buffer = |len| SocketBuffer::new(vec![0; len]);
        let mut socket = Socket::new(buffer(MAX_REQUEST), buffer(SEND_BUFFER));
        socket.set_ack_delay(None);
        socket.set_nagle_enabled(false);
        // A guest that routes packets cannot pass ours on.
        socket.set_hop_limit(Some(1));
        if socket.listen(PORT).is_ok() {
            let socket = self.sockets.add(socket);
            self.connections.push_back(Connection {
                socket,
                request: Default::default(),
                reply: Default::default(),
                closing: false,
            });
            self.metadata.counters.lock().connections_opened += 1;
        }
    }

    fn remove(&mut self, index: usize) {
        if let Some(connection) = self.connections.remove(index) {
            self.sockets.remove(connection.socket);
            self.metadata.counters.lock().connections_closed += 1;
        }
    }

    fn poll(&mut self, incoming: Option<&[u8]>) {
        let now = Instant::ZERO + self.started.elapsed().into();
        let mut wire = Wire { incoming, queued: &mut self.queued };
        self.interface.poll(now, &mut wire, &mut self.sockets);
    }
}

fn segment(packet: &[u8]) -> Option<TcpPacket<&[u8]>> {
    let packet = Ipv4Packet::new_checked(packet).ok()?;
    TcpPacket::new_checked(packet.payload())
        .ok()
        .filter(|_| packet.next_header() == IpProtocol::Tcp)
}

impl Connection {
    /// The next request is not looked at until the last reply is on its way.
    fn serve(&mut self, socket: &mut Socket<'_>, service: &mut Service) {
        loop {
            while let Ok(len @ 1..) = socket.send_slice(self.reply.as_slices().0) {
                self.reply.drain(..len);
            }
            if !self.reply.is_empty() {
                return;
            }
            if self.closing {
                return socket.close();
            }
            let mut take = |bytes: &mut [u8]| {
                let len = bytes.len().min(MAX_REQUEST - self.request.len());
                self.request.extend_from_slice(&bytes[..len]);
                (len, len)
            };
            while let Ok(1..) = socket.recv(&mut take) {}
            match service.answer(&mut self.request) {
                Some(reply) => (self.reply, self.closing) = (reply.bytes.into(), reply.last),
                None if socket.state() == State::CloseWait => self.closing = true,
                None => return,
            }
        }
    }
}

/// What smoltcp takes for a network card.
struct Wire<'a> {
    incoming: Option<&'a [u8]>,
    queued: &'a mut VecDeque<Vec<u8>>,
}

struct Incoming<'a>(&'a [u8]);
struct Outgoing<'a>(&'a mut VecDeque<Vec<u8>>);

impl phy::Device for Wire<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, now: Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((Incoming(self.incoming.take()?), self.transmit(now)?))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        (self.queued.len() < MAX_QUEUED).then_some(Outgoing(self.queued))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        // The guest leaves its checksums to the network card.
        capabilities.checksum.tcp = Checksum::Tx;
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
        let mut packet = vec![0; len];
        let result = write(&mut packet);
        self.0.push_back(packet);
        result
    }
}
