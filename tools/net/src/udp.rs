//! A guest's datagrams or pings to one place, and the replies from there.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use coppice_uplink::link::Link;
use coppice_uplink::{Flow, Packet};
use rustix::io::Errno;
use rustix::net;

use crate::gate::Target;
use crate::guest::deliver;

const IDLE: Duration = Duration::from_secs(60);
/// How many replies are passed on in one turn.
const BATCH: usize = 32;

pub struct Exchange {
    flow: Flow,
    target: Target,
    /// Connected, so that nobody else's datagrams reach the guest.
    socket: OwnedFd,
    ready: bool,
    last_sent: Instant,
}

impl Exchange {
    pub fn open(flow: Flow, target: Target) -> io::Result<Self> {
        let socket = target.socket()?;
        net::connect(&socket, &target.next_hop())?;
        Ok(Self { flow, target, socket, ready: false, last_sent: Instant::now() })
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub fn deadline(&self) -> Instant {
        self.last_sent + IDLE
    }

    pub fn notice(&mut self, ready: bool) {
        self.ready = ready;
    }

    /// Returns false if nothing listens there. A datagram that finds no room is lost.
    pub fn send(&mut self, payload: &[u8]) -> bool {
        self.last_sent = Instant::now();
        rustix::io::write(&self.socket, payload) != Err(Errno::CONNREFUSED)
    }

    /// Returns whether it goes on.
    pub fn turn(&mut self, link: &Link, now: Instant, buffer: &mut [u8]) -> bool {
        for _ in 0..if self.ready { BATCH } else { 0 } {
            match rustix::io::read(&self.socket, &mut *buffer) {
                Ok(len) if self.target.is_ping() => {
                    deliver(link, self.flow.reversed().echo(&buffer[..len]))
                }
                Ok(len) => deliver(link, self.flow.reversed().datagram(&buffer[..len])),
                Err(Errno::AGAIN) => break,
                Err(_) if self.target.is_ping() => return false,
                Err(_) => {
                    let sent = self.flow.datagram(&[]).unwrap_or_default();
                    deliver(link, Packet::parse(&sent).and_then(|sent| sent.refusal()));
                    return false;
                }
            }
        }
        now < self.deadline()
    }
}

impl AsFd for Exchange {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
