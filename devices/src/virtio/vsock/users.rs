//! Users' vsock connections, and their turns at the guest's receive buffers.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Bound;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use super::Resets;
use super::connection::Connection;
use super::host::{Dial, Host};
use super::packet::{Packet, Ports, Sender, op};
use crate::Fault;

pub(super) const MAX_CONNECTIONS: usize = 512;
/// The most turns in one go, however fast the host writes and the guest reads.
const MAX_TURNS: usize = 256;
/// The host's ends of the connections that it makes have the ports from here to twice this.
const FIRST_PORT: u32 = 1 << 30;

#[derive(Default)]
pub(crate) struct Users {
    host: Option<Host>,
    connections: BTreeMap<Ports, Connection>,
    /// The connections with something for the guest. They take turns, going on after `last`.
    ready: BTreeSet<Ports>,
    last: Ports,
    /// Counts from [`FIRST_PORT`].
    pub(super) next_port: u32,
}

impl Users {
    /// The connections of an earlier listener would go unwatched, so there can be only one.
    pub fn attach(&mut self, listener: UnixListener, dial: Dial) -> io::Result<OwnedFd> {
        if self.host.is_some() {
            return Err(io::Error::other("a listener is already attached"));
        }
        let host = Host::new(listener, dial)?;
        let descriptor = host.descriptor()?;
        self.host = Some(host);
        Ok(descriptor)
    }

    /// Takes the sockets' events. It touches nothing of the guest's, so it can run while paused.
    pub fn poll(&mut self) -> io::Result<()> {
        let Some(mut host) = self.host.take() else {
            return Ok(());
        };
        let result = host.poll(|ports, events| {
            if let Some(connection) = self.connections.get_mut(&ports) {
                connection.notice(events);
                self.review(ports);
            }
        });
        self.host = Some(host);
        result
    }

    pub(super) fn len(&self) -> usize {
        self.connections.len()
    }

    pub(super) fn ports(&self) -> impl Iterator<Item = Ports> {
        self.connections.keys().copied()
    }

    pub(super) fn close_all(&mut self) {
        self.connections.clear();
        self.ready.clear();
        if let Some(host) = &mut self.host {
            host.drop_callers();
        }
    }

    /// Makes at most `vacancies` connections for users who have asked for one.
    pub(super) fn admit(&mut self, vacancies: usize, resets: &Resets) {
        let room = vacancies.min(MAX_CONNECTIONS - self.len());
        let Some(host) = &mut self.host else {
            return;
        };
        for (socket, guest) in host.accept(room) {
            let ports = loop {
                let ports = Ports { host: FIRST_PORT + self.next_port % FIRST_PORT, guest };
                self.next_port = self.next_port.wrapping_add(1);
                if !self.connections.contains_key(&ports) && !resets.0.contains(&ports) {
                    break ports;
                }
            };
            if host.watch(&socket, ports).is_ok() {
                self.connections.insert(ports, Connection::from_host(ports, socket));
                self.ready.insert(ports);
            }
        }
    }

    pub(super) fn receive(&mut self, packet: &Packet, resets: &mut Resets) -> Result<(), Fault> {
        let header = &packet.header;
        if let Some(connection) = self.connections.get_mut(&header.ports) {
            if !connection.receive(packet)? {
                resets.refuse(header);
            }
        } else if header.op == op::REQUEST
            && self.len() < MAX_CONNECTIONS
            && let Some(host) = &self.host
            && let Ok(socket) = host.connect(header.ports)
        {
            self.connections.insert(header.ports, Connection::from_guest(header, socket));
        } else {
            resets.refuse(header);
        }
        self.review(header.ports);
        Ok(())
    }

    /// Sends the guest a packet from each ready connection in turn.
    pub(super) fn deliver(&mut self, sender: &mut Sender) -> Result<(), Fault> {
        for _ in 0..MAX_TURNS {
            let mut later = self.ready.range((Bound::Excluded(self.last), Bound::Unbounded));
            let Some(&ports) = later.next().or(self.ready.first()) else {
                return Ok(());
            };
            if let Some(connection) = self.connections.get_mut(&ports)
                && !connection.deliver(sender)?
            {
                return Ok(());
            }
            self.last = ports;
            self.review(ports);
        }
        if let Some(host) = &self.host {
            host.call_back();
        }
        Ok(())
    }

    /// Files a connection that has changed: finished, ready or idle.
    fn review(&mut self, ports: Ports) {
        let connection = self.connections.get(&ports);
        if connection.is_some_and(Connection::has_packet) {
            self.ready.insert(ports);
        } else {
            self.ready.remove(&ports);
        }
        if connection.is_some_and(Connection::is_finished) {
            self.connections.remove(&ports);
        }
    }
}
