//! The vsock device, which carries the call channel and users' own connections.

mod channel;
mod connection;
mod credit;
mod fifo;
pub mod host;
mod packet;
mod users;

use std::collections::VecDeque;

use coppice_protocol::PORT;
use serde::{Deserialize, Serialize};

use self::channel::Channel;
use self::packet::{Header, Packet, Ports, Sender, op};
use self::users::Users;
use super::Wake;
use super::queue::Queue;
use crate::error::require;
use crate::{Counters, Error, Fault};

const RX_QUEUE: u32 = 0;

/// The most connections that are open or wait for their reset. At this limit the guest's packets
/// stay in their queue until it takes some resets, so none is dropped.
const MAX_KNOWN: usize = 4 * users::MAX_CONNECTIONS;

pub(crate) struct Vsock {
    cid: u32,
    pub channel: Channel,
    pub users: Users,
    resets: Resets,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct State {
    cid: u32,
    channel: channel::State,
    /// The connections that the guest may believe open, and whose other end no state can hold.
    resets: Vec<Ports>,
    /// Goes with the guest's memory, so that a new connection never takes an old one's port.
    next_host_port: u32,
}

/// The connections whose end the guest has yet to hear of.
#[derive(Default)]
struct Resets(VecDeque<Ports>);

impl Resets {
    /// Answers a packet with a reset, unless it is one.
    fn refuse(&mut self, header: &Header) {
        if header.op != op::RESET {
            self.0.push_back(header.ports);
        }
    }

    fn deliver(&mut self, sender: &mut Sender) -> Result<(), Fault> {
        while let Some(&ports) = self.0.front()
            && sender.room()?.is_some()
        {
            sender.send(Header { ports, op: op::RESET, ..Header::default() }, &[])?;
            self.0.pop_front();
        }
        Ok(())
    }
}

impl Vsock {
    pub fn new(cid: u32) -> Result<Self, Error> {
        if !(3..u32::MAX).contains(&cid) {
            return Err(Error::ReservedCid(cid));
        }
        Ok(Self {
            cid,
            channel: Default::default(),
            users: Default::default(),
            resets: Default::default(),
        })
    }

    pub(super) fn config(&self) -> [u8; 8] {
        u64::from(self.cid).to_le_bytes()
    }

    pub(super) fn serve(
        &mut self,
        rx: &mut Queue,
        tx: &mut Queue,
        wake: Wake,
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        if wake == Wake::Notified(RX_QUEUE) {
            rx.mute()?;
        }
        // Taking packets on the host's behalf could suppress the guest's notification, and that
        // is the monitor's cue to read the channel.
        let mut waiting = if wake == Wake::Host { 0 } else { tx.waiting()? };
        let mut sender = Sender { queue: rx, cid: self.cid, flow: &mut counters.to_guest };
        loop {
            while waiting > 0 && self.vacancies() > 0 {
                match Packet::parse(tx.take()?, self.cid)? {
                    Some(packet) => {
                        self.receive(&packet)?;
                        counters.from_guest.count(packet.len);
                    }
                    None => counters.from_guest.errors += 1,
                }
                tx.complete(0)?;
                waiting -= 1;
            }
            self.resets.deliver(&mut sender)?;
            self.channel.deliver(&mut sender)?;
            self.users.admit(self.vacancies(), &self.resets);
            self.users.deliver(&mut sender)?;
            if waiting == 0 || self.vacancies() == 0 {
                return Ok(());
            }
        }
    }

    fn vacancies(&self) -> usize {
        MAX_KNOWN.saturating_sub(self.resets.0.len() + self.users.len())
    }

    fn receive(&mut self, packet: &Packet) -> Result<(), Fault> {
        let header = &packet.header;
        if header.op == op::REQUEST {
            // The guest has forgotten whatever had these ports, and its reset would hit this one.
            self.resets.0.retain(|&ports| ports != header.ports);
        }
        if !packet.is_stream {
            self.resets.refuse(header);
            Ok(())
        } else if header.ports.host == PORT {
            self.channel.receive(packet, &mut self.resets)
        } else {
            self.users.receive(packet, &mut self.resets)
        }
    }

    pub(super) fn reset(&mut self) {
        self.channel.close();
        self.users.close_all();
        self.resets.0.clear();
    }

    pub(super) fn save(&self) -> State {
        State {
            cid: self.cid,
            channel: self.channel.save(),
            resets: self.resets.0.iter().copied().chain(self.users.ports()).collect(),
            next_host_port: self.users.next_port,
        }
    }

    pub(super) fn check(&self, state: &State) -> Result<(), Fault> {
        require(state.cid == self.cid, "the saved guest has a different CID")?;
        require(state.resets.len() <= MAX_KNOWN, "it has too many connections")?;
        state.channel.check()
    }

    pub(super) fn restore(&mut self, state: &State) {
        self.reset();
        self.channel.restore(&state.channel);
        self.resets.0.extend(&state.resets);
        self.users.next_port = state.next_host_port;
    }
}
