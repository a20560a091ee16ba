//! A worker's loop: one link, and the sockets that its guest has opened.
//!
//! Sending to the guest waits for room. A guest that does not read stalls only itself.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use coppice_uplink::link::{Link, Links, MAX_MESSAGE, Message, Note};
use coppice_uplink::{Body, Flow, GATEWAY, MAX_CONNECTIONS, Packet, dns};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::gate::{Gate, Traffic, Wait};
use crate::guest::deliver;
use crate::resolver;
use crate::secrets::{self, Secrets};
use crate::tcp::{Connection, Questions};
use crate::udp::Exchange;

/// One more takes the place of the quietest.
const MAX_EXCHANGES: usize = 128;
/// Connections to the resolver. One more takes the place of the oldest.
const MAX_QUESTIONS: usize = 32;
/// How many packets can wait for a lookup. The guest sends again any that are dropped.
const MAX_PARKED: usize = 256;
/// How many of the connections get large buffers.
const MAX_ROOMY: usize = 16;
/// How many messages are read before the connections get their turn.
const BATCH: usize = 64;

struct Session<'a> {
    link: &'a Link,
    rules: &'a Link,
    rules_buffer: Vec<u8>,
    gate: Gate<'a>,
    connections: HashMap<Flow, Connection>,
    exchanges: HashMap<Flow, Exchange>,
    questions: HashMap<Flow, Questions>,
    parked: Vec<(Vec<u8>, Instant)>,
}

/// Serves a link until the monitor closes it.
pub fn serve(Links { traffic: link, rules }: &'static Links) -> io::Result<()> {
    let mut session = Session {
        link,
        rules,
        rules_buffer: vec![0; MAX_MESSAGE],
        gate: Gate::new(link, Secrets::new(link))?,
        connections: Default::default(),
        exchanges: Default::default(),
        questions: Default::default(),
        parked: Default::default(),
    };
    let buffer = &mut vec![0; MAX_MESSAGE];
    loop {
        let mut ready = session.wait()?.into_iter();
        let [has_rules, from_guest, looked_up] = [(); 3].map(|()| ready.next() == Some(true));
        for (connection, ready) in session.connections.values_mut().zip(&mut ready) {
            connection.notice(ready);
        }
        for (exchange, ready) in session.exchanges.values_mut().zip(ready) {
            exchange.notice(ready);
        }
        if has_rules && session.read_rules().is_err() {
            return Ok(());
        }
        let open = !from_guest || session.read_link(buffer).is_ok();
        if looked_up {
            session.gate.resolver.collect();
            session.parked.retain(|(_, since)| since.elapsed() < resolver::PATIENCE);
            for (packet, since) in std::mem::take(&mut session.parked) {
                session.take(&packet, since);
            }
        }
        let now = Instant::now();
        session
            .connections
            .retain(|_, connection| connection.turn(&session.gate, link, now, buffer));
        session.questions.retain(|_, questions| questions.turn(&mut session.gate, link, buffer));
        session.exchanges.retain(|_, exchange| exchange.turn(link, now, buffer));
        if !open {
            return Ok(());
        }
    }
}

impl Session<'_> {
    /// Which are ready: the rules, the link, the resolver, each connection and each exchange, in that order.
    fn wait(&self) -> io::Result<Vec<bool>> {
        let own = [self.rules.as_fd(), self.link.as_fd(), self.gate.resolver.bell()];
        let own = own.map(|fd| (fd, PollFlags::IN));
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
        let deadlines = deadlines.chain(self.questions.values().filter_map(|it| it.deadline));
        let deadline = deadlines.chain(self.exchanges.values().map(Exchange::deadline)).min();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match poll(&mut fds, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(fds.iter().map(|fd| !fd.revents().is_empty()).collect()),
            Err(error) => Err(error.into()),
        }
    }

    fn read_rules(&mut self) -> io::Result<()> {
        while let Some(Message::Note(note)) = self.rules.receive(&mut self.rules_buffer)? {
            match note {
                Note::Policy(policy) => self.gate.policy = policy,
                Note::Proxy(proxy) => self.gate.proxy = Some(proxy),
                Note::Secret(name, secret) => self.gate.secrets.set(name, secret),
                Note::Authority(authority) => self.gate.secrets.set_authority(authority),
                Note::NewAuthority => {
                    let authority = secrets::new_authority().map_err(io::Error::other)?;
                    self.rules.send(&Message::Note(Note::Authority(authority)))?;
                }
                Note::Name(..) | Note::Report(_) => {}
            }
            let gate = &self.gate;
            let link = self.link;
            self.connections.retain(|_, connection| connection.review(gate, link));
            self.exchanges.retain(|_, exchange| gate.keeps(exchange.target()));
        }
        Ok(())
    }

    fn read_link(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        for _ in 0..BATCH {
            match self.link.receive(buffer)? {
                None => break,
                Some(Message::Packet(packet)) => {
                    // A policy holds for every packet that is sent after it.
                    self.read_rules()?;
                    self.take(packet, Instant::now());
                }
                Some(Message::Note(Note::Name(address, name))) => {
                    self.gate.names.insert(address, name);
                }
                Some(Message::Note(_)) => {}
            }
        }
        Ok(())
    }

    fn take(&mut self, bytes: &[u8], sent: Instant) {
        self.gate.resolver.asked_at = sent;
        let Some(packet) = Packet::parse(bytes) else { return };
        let taken = match (packet.query(), &packet.body) {
            (Some(query), _) => self.gate.answer(&query).map(|answer| {
                deliver(self.link, packet.flow.reversed().datagram(&query.fit_in_datagram(answer)));
                true
            }),
            (None, Body::Tcp(_)) if packet.flow.to == (GATEWAY, dns::PORT).into() => {
                Ok(self.take_question(&packet))
            }
            (None, Body::Tcp(_)) => self.take_segment(&packet),
            (None, Body::Udp(payload)) => self.take_datagram(packet.flow, payload, Traffic::Udp),
            (None, Body::Ping(request)) => self.take_datagram(packet.flow, request, Traffic::Ping),
        };
        match taken {
            Ok(true) => {}
            Ok(false) => deliver(self.link, packet.refusal()),
            Err(Wait) if self.parked.len() < MAX_PARKED => self.parked.push((bytes.into(), sent)),
            Err(Wait) => {}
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
        let targets = self.gate.route(packet.flow.to, Traffic::Tcp)?;
        if let (Some(target), MAX_CONNECTIONS..) = (targets.first(), self.connections.len()) {
            let reason = format!("the sandbox has {MAX_CONNECTIONS} connections open");
            self.gate.deny(false, target.label(), &reason);
            return Ok(false);
        }
        let roomy = self.connections.values().filter(|other| other.is_roomy()).count() < MAX_ROOMY;
        let site = targets.first().and_then(|target| self.gate.site_of_secrets(target));
        let Some(connection) = Connection::dial(packet, targets, site, roomy) else {
            return Ok(false);
        };
        self.connections.insert(packet.flow, connection);
        Ok(true)
    }

    fn take_question(&mut self, packet: &Packet<'_>) -> bool {
        if packet.is_attempt() && !self.questions.contains_key(&packet.flow) {
            let oldest = self.questions.iter().min_by_key(|(_, questions)| questions.opened);
            if let (Some((&oldest, _)), MAX_QUESTIONS..) = (oldest, self.questions.len()) {
                self.questions.remove(&oldest);
            }
            self.questions.extend(Questions::open(packet).map(|opened| (packet.flow, opened)));
        }
        self.questions.get_mut(&packet.flow).map(|it| it.receive(packet, self.link)).is_some()
    }

    fn take_datagram(
        &mut self,
        flow: Flow,
        payload: &[u8],
        traffic: Traffic,
    ) -> Result<bool, Wait> {
        if !self.exchanges.contains_key(&flow) {
            let mut targets = self.gate.route(flow.to, traffic)?;
            // ICMP differs between the families.
            targets.retain(|target| {
                !target.is_ping() || target.next_hop().is_ipv4() == flow.to.is_ipv4()
            });
            let Some(exchange) =
                targets.into_iter().find_map(|target| Exchange::open(flow, target).ok())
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
