//! The host's end of an interface that leads to `coppice-net`.
//!
//! The link is opened by the guest's first packet and closed by a restore, so a guest that says
//! nothing costs nothing. With no link to be had, each packet is refused here. Two things about the
//! guest's traffic are saved with it: its connections, which a restore resets, and its [`Names`].

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use coppice_uplink::dns::Answer;
use coppice_uplink::link::{Denial, Link, Message, Note, Report};
use coppice_uplink::{Body, Flow, MAC, MAX_CONNECTIONS, Names, Packet};
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};
use smoltcp::wire::TcpPacket;

use crate::Fault;
use crate::error::require;
use crate::watch::EDGES;

const ETHERNET: usize = 14;
/// The guest uses no ARP, so this is only ever a frame's sender.
const GATEWAY_MAC: [u8; 6] = [0x06, 0xc0, 0x99, 0x1c, 0xe0, 0x01];
/// More refusals than this, while the guest takes none, are dropped.
const MAX_REPLIES: usize = 256;
/// The most messages that are read in one go without finding a packet.
const MAX_NOTES: usize = 4096;

/// What an interface needs to reach `coppice-net`. Neither function may block.
pub struct UplinkConfig {
    /// Whether the guest may connect anywhere. Where is decided beyond the link.
    pub has_network: bool,
    /// Opens a link.
    pub open: Box<dyn Fn() -> io::Result<Link> + Send>,
    /// Hears of what the guest is refused, and of its uses of secrets, before the guest does.
    pub report: Box<dyn Fn(Report) + Send>,
}

pub(crate) struct Uplink {
    config: UplinkConfig,
    open: Option<Open>,
    names: Arc<Names>,
    /// Each connection, towards the guest, with the sequence number that the guest expects next.
    connections: BTreeMap<Flow, i32>,
    /// Those whose other end has gone, which the guest has yet to be told.
    lost: Vec<(Flow, i32)>,
    replies: VecDeque<Vec<u8>>,
}

struct Open {
    link: Link,
    /// What the other end has yet to hear ahead of any packet: the names from here on.
    next_name: Option<usize>,
    readable: bool,
    full: bool,
    watched: Option<EventFlags>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct State {
    names: Arc<Names>,
    connections: Vec<(Flow, i32)>,
}

impl Uplink {
    pub fn new(config: UplinkConfig) -> Self {
        Self {
            config,
            open: Default::default(),
            names: Default::default(),
            connections: Default::default(),
            lost: Default::default(),
            replies: Default::default(),
        }
    }

    pub fn is_closed(&self) -> bool {
        !self.config.has_network
    }

    pub fn set_network(&mut self, has_network: bool) {
        self.config.has_network = has_network;
        if self.is_closed() {
            self.hang_up();
        }
    }

    /// What to watch the link for, if that has changed.
    pub fn take_interest(&mut self) -> Option<(BorrowedFd<'_>, EventFlags)> {
        let open = self.open.as_mut()?;
        let events = if open.full { EDGES | EventFlags::OUT } else { EDGES };
        (open.watched.replace(events) != Some(events)).then(|| (open.link.as_fd(), events))
    }

    pub fn notice_input(&mut self) {
        self.open.iter_mut().for_each(|open| (open.readable, open.full) = (true, false));
    }

    pub fn has_input(&self) -> bool {
        let readable = self.open.as_ref().is_some_and(|open| open.readable);
        readable || !self.lost.is_empty() || !self.replies.is_empty()
    }

    /// Sends the notes that are owed. Returns false if a packet would have to wait.
    pub fn catch_up(&mut self) -> bool {
        while let Some(open) = self.open.as_mut().filter(|open| !open.full) {
            let note = match open.next_name.and_then(|index| self.names.get(index)) {
                Some((address, name)) => Note::Name(*address, name.clone()),
                None => {
                    open.next_name = None;
                    break;
                }
            };
            if self.tell(&Message::Note(note))
                && let Some(open) = &mut self.open
            {
                open.next_name = open.next_name.map(|index| index + 1);
            }
        }
        self.open.as_ref().is_none_or(|open| !open.full)
    }

    /// Takes one of the guest's frames. Returns false if it is to be offered again later.
    pub fn send(&mut self, frame: &[u8]) -> bool {
        let Some(packet) = frame.get(ETHERNET..).and_then(Packet::parse) else { return true };
        if matches!(&packet.body, Body::Tcp(segment) if segment.rst()) {
            self.connections.remove(&packet.flow.reversed());
        }
        if self.open.is_none()
            && let Err(reason) = self.plug_in()
        {
            self.refuse(&packet, reason);
            return true;
        }
        (self.catch_up() && self.tell(&Message::Packet(packet.bytes))) || self.open.is_none()
    }

    /// Puts the next frame for the guest in `frame`, and returns its length.
    pub fn next_frame(&mut self, frame: &mut [u8]) -> Option<usize> {
        let (header, room) = frame.split_at_mut(ETHERNET);
        let len = self.next_reply(room).or_else(|| self.next_packet(room));
        // Looking at the link may have shown that it has closed.
        let len = len.or_else(|| self.next_reply(room))?;
        let protocol: u16 = if room[0] >> 4 == 6 { 0x86dd } else { 0x0800 };
        header[..12].copy_from_slice([MAC, GATEWAY_MAC].as_flattened());
        header[12..].copy_from_slice(&protocol.to_be_bytes());
        Some(ETHERNET + len)
    }

    fn next_reply(&mut self, room: &mut [u8]) -> Option<usize> {
        let reset = self.lost.pop().and_then(|(flow, sequence)| flow.reset(sequence));
        let reply = reset.or_else(|| self.replies.pop_front())?;
        room.get_mut(..reply.len())?.copy_from_slice(&reply);
        Some(reply.len())
    }

    fn next_packet(&mut self, room: &mut [u8]) -> Option<usize> {
        for _ in 0..MAX_NOTES {
            let open = self.open.as_mut().filter(|open| open.readable)?;
            match open.link.receive(room) {
                Ok(None) => open.readable = false,
                Ok(Some(Message::Packet(packet))) => {
                    self.follow(packet);
                    return Some(packet.len());
                }
                Ok(Some(Message::Note(Note::Name(address, name)))) => {
                    Arc::make_mut(&mut self.names).insert(address, name);
                }
                Ok(Some(Message::Note(Note::Report(report)))) => (self.config.report)(report),
                Ok(Some(Message::Note(_))) | Err(_) => self.break_down(),
            }
        }
        None
    }

    /// Notes what a reset of this packet's connection would have to say. Once the guest has had the
    /// peer's FIN it waits for nothing, and is refused if it speaks.
    fn follow(&mut self, packet: &[u8]) {
        let Some(Packet { flow, body: Body::Tcp(segment), .. }) = Packet::parse(packet) else {
            return;
        };
        let end = (segment.seq_number() + segment.segment_len()).0;
        if segment.fin() || segment.rst() {
            self.connections.remove(&flow);
        } else if segment.syn() && self.connections.len() + self.lost.len() < 2 * MAX_CONNECTIONS {
            self.connections.insert(flow, end);
        } else if let Some(next) = self.connections.get_mut(&flow)
            && end.wrapping_sub(*next) > 0
        {
            *next = end;
        }
    }

    fn plug_in(&mut self) -> Result<(), String> {
        if self.is_closed() {
            return Err("the sandbox has no network".into());
        }
        let link = (self.config.open)().map_err(|error| error.to_string())?;
        let next_name = Some(0);
        self.open = Some(Open {
            link,
            next_name,
            readable: Default::default(),
            full: Default::default(),
            watched: Default::default(),
        });
        Ok(())
    }

    /// Returns whether the message was sent.
    fn tell(&mut self, message: &Message<'_>) -> bool {
        let Some(open) = &mut self.open else { return false };
        match open.link.send(message) {
            Ok(()) => return true,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => open.full = true,
            Err(_) => self.break_down(),
        }
        false
    }

    fn refuse(&mut self, packet: &Packet<'_>, reason: String) {
        let to = packet.flow.to;
        let query = packet.query();
        let name = match to.ip() {
            IpAddr::V4(address) => self.names.name(address),
            IpAddr::V6(_) => None,
        };
        let target = match (&query, &packet.body) {
            (Some(query), _) => (!query.is_reverse()).then(|| query.name.clone()),
            (None, Body::Ping(_)) => None,
            (None, _) => (packet.is_attempt()).then(|| {
                name.map_or_else(|| to.to_string(), |name| format!("{name}:{}", to.port()))
            }),
        };
        if let Some(target) = target {
            (self.config.report)(Report::Denied(Denial {
                lookup: query.is_some(),
                target,
                reason,
            }));
        }
        let reply = match query {
            Some(query) => packet.flow.reversed().datagram(&query.answer(Answer::NoSuchName)),
            None => packet.refusal(),
        };
        self.replies.extend(reply.filter(|_| self.replies.len() < MAX_REPLIES));
    }

    fn break_down(&mut self) {
        self.hang_up();
        let reason = "its worker in coppice-net has ended, and its connections with it".into();
        (self.config.report)(Report::Denied(Denial { lookup: false, target: "*".into(), reason }));
    }

    /// Ends every connection: outside now, and in the guest when it next takes frames.
    fn hang_up(&mut self) {
        self.lost.extend(std::mem::take(&mut self.connections));
        let Some(Open { link, .. }) = self.open.take() else { return };
        // A guest cannot hide a denial by not reading. Packets are cut short, and not wanted.
        let room = &mut [0; 4096];
        for _ in 0..MAX_NOTES {
            match link.receive(room) {
                Ok(Some(Message::Note(Note::Report(report)))) => (self.config.report)(report),
                Ok(Some(_)) => {}
                Ok(None) | Err(_) => break,
            }
        }
    }

    pub(super) fn save(&self) -> State {
        let open = self.connections.iter().map(|(flow, next)| (*flow, *next));
        State { names: self.names.clone(), connections: open.chain(self.lost.clone()).collect() }
    }

    pub(super) fn check(&self, state: &State) -> Result<(), Fault> {
        let known = Arc::ptr_eq(&self.names, &state.names) || state.names.is_valid();
        let fits = state.connections.len() <= 2 * MAX_CONNECTIONS;
        require(known && fits, "its uplink has names or connections that none could have")
    }

    pub(super) fn restore(&mut self, state: &State) {
        self.hang_up();
        self.names = state.names.clone();
        self.lost.clone_from(&state.connections);
        self.replies.clear();
    }
}

/// Does the TCP checksum of a frame for the guest, which `coppice-net` leaves undone.
pub(crate) fn fill_checksum(frame: &mut [u8]) {
    if let Some(Packet { flow, body: Body::Tcp(segment), .. }) = Packet::parse(&frame[ETHERNET..]) {
        let start = frame.len() - segment.into_inner().len();
        let [from, to] = [flow.from, flow.to].map(|end| end.ip().into());
        TcpPacket::new_unchecked(&mut frame[start..]).fill_checksum(&from, &to);
    }
}
