//! A worker's loop: one link, and the sockets that its guest has opened.
//!
//! Sending to the guest waits for room. A guest that does not read stalls only itself.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use coppice_uplink::link::{Link, MAX_MESSAGE, Message, Note};
use coppice_uplink::{Body, Flow, MAX_CONNECTIONS, Packet};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::gate::{Gate, Wait};
use crate::guest::deliver;
use crate::tcp::Connection;
use crate::udp::Exchange;

/// One more takes the place of the quietest.
const MAX_EXCHANGES: usize = 128;
/// How many packets can wait for a lookup. The guest sends again any that are dropped.
const MAX_PARKED: usize = 256;
/// How many of the connections get large buffers.
const MAX_ROOMY: usize = 16;
/// How many messages are read before the connections get their turn.
const BATCH: usize = 64;

struct Session<'a> {
    link: &'a Link,
    gate: Gate<'a>,
    connections: HashMap<Flow, Connection>,
    exchanges: HashMap<Flow, Exchange>,
    parked: Vec<Vec<u8>>,
}

/// Serves a link until the monitor closes it.
pub fn serve(link: &Link) -> io::Result<()> {
    let mut session = Session {
        link,
        gate: Gate::new(link)?,
        connections: Default::default(),
        exchanges: Default::default(),
        parked: Default::default(),
    };
    let buffer = &mut vec![0; MAX_MESSAGE];
    loop {
        let mut ready = session.wait()?.into_iter();
        let [from_guest, looked_up] = [(); 2].map(|()| ready.next() == Some(true));
        for (connection, ready) in session.connections.values_mut().zip(&mut ready) {
            connection.notice(ready);
        }
        for (exchange, ready) in session.exchanges.values_mut().zip(ready) {
            exchange.notice(ready);
        }
        // The guest's side goes first, since a new policy may be among its messages.
        let open = !from_guest || session.read_link(buffer).is_ok();
        if looked_up {
            session.gate.resolver.collect();
            std::mem::take(&mut session.parked).iter().for_each(|packet| session.take(packet));
        }
        let now = Instant::now();
        session.connections.retain(|_, connection| connection.turn(link, now, buffer));
        session.exchanges.retain(|_, exchange| exchange.turn(link, now, buffer));
        if !open {
            return Ok(());
        }
    }
}

impl Session<'_> {
    /// Which are ready: the link, the resolver, each connection and each exchange, in that order.
    fn wait(&self) -> io::Result<Vec<bool>> {
        let own = [self.link.as_fd(), self.gate.resolver.bell()].map(|fd| (fd, PollFlags::IN));
        let interests = (own.into_iter())
            .chain(self.connections.values().map(Connection::interest))
            .chain(self.exchanges.values().map(|exchange| (exchange.as_fd(), PollFlags::IN)));
        // A socket's hang-up is reported even unasked, so one that can wait is left out.
        let stand_in = self.gate.resolver.bell();
        let entry = |(fd, events): (_, PollFlags)| {
            PollFd::from_borrowed_fd(if events.is_empty() { stand_in } else { fd }, events)
        };
        let mut fds: Vec<_> = interests.map(entry).collect();
        let deadlines = self.connections.values().filter_map(Connection::deadline);
        let deadline = deadlines.chain(self.exchanges.values().map(Exchange::deadline)).min();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match poll(&mut fds, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(fds.iter().map(|fd| !fd.revents().is_empty()).collect()),
            Err(error) => Err(error.into()),
        }
    }

    fn read_link(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        for _ in 0..BATCH {
            match self.link.receive(buffer)? {
                None => break,
                Some(Message::Packet(packet)) => self.take(packet),
                Some(Message::Note(Note::Policy(policy))) => {
                    self.gate.policy = policy;
                    let gate = &self.gate;
                    let link = self.link;
                    self.connections.retain(|_, connection| connection.review(gate, link));
                    self.exchanges.retain(|_, exchange| gate.keeps(exchange.target()));
                }
                Some(Message::Note(Note::Name(address, name))) => {
                    self.gate.names.insert(address, name);
                }
                Some(Message::Note(Note::Denied(_))) => {}
            }
        }
        Ok(())
    }

    fn take(&mut self, bytes: &[u8]) {
        let Some(packet) = Packet::parse(bytes) else { return };
        let taken = match (packet.query(), &packet.body) {
            (Some(query), _) => self.gate.answer(&query).map(|answer| {
                deliver(self.link, packet.flow.reversed().datagram(&answer));
                true
            }),
            (None, Body::Tcp(_)) => self.take_segment(&packet),
            (None, Body::Udp(payload)) => self.take_datagram(packet.flow, payload),
            (None, Body::Ping) => Ok(false),
        };
        match taken {
            Ok(true) => {}
            Ok(false) => deliver(self.link, packet.refusal()),
            Err(Wait) => self.parked.extend((self.parked.len() < MAX_PARKED).then(|| bytes.into())),
        }
    }

    fn take_segment(&mut self, packet: &Packet<'_>) -> Result<bool, Wait> {
        if let Some(connection) = self.connections.get_mut(&packet.flow) {
            connection.receive(packet, self.link);
            return Ok(true);
        }
        if !packet.is_attempt() {
            return Ok(false);
        }
        let targets = self.gate.route(packet.flow.to)?;
        if let (Some(target), MAX_CONNECTIONS..) = (targets.first(), self.connections.len()) {
            let reason = format!("the sandbox has {MAX_CONNECTIONS} connections open");
            self.gate.deny(false, target.label(), &reason);
            return Ok(false);
        }
        let roomy = self.connections.values().filter(|other| other.is_roomy()).count() < MAX_ROOMY;
        let Some(connection) = Connection::dial(packet, targets, roomy) else { return Ok(false) };
        self.connections.insert(packet.flow, connection);
        Ok(true)
    }

    fn take_datagram(&mut self, flow: Flow, payload: &[u8]) -> Result<bool, Wait> {
        if !self.exchanges.contains_key(&flow) {
            let mut targets = self.gate.route(flow.to)?.into_iter();
            let Some(exchange) = targets.find_map(|target| Exchange::open(flow, target).ok())
            else {
                return Ok(false);
            };
            let quietest = self.exchanges.iter().min_by_key(|(_, exchange)| exchange.deadline());
            if let (Some((&quietest, _)), MAX_EXCHANGES..) = (quietest, self.exchanges.len()) {
                self.exchanges.remove(&quietest);
            }
            self.exchanges.insert(flow, exchange);
        }
        Ok(self.exchanges.get_mut(&flow).is_some_and(|exchange| exchange.send(payload)))
    }
}
