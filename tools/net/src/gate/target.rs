//! A place that the policy has allowed, and the way there.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use coppice_uplink::Destination;
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

/// What a guest would send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Tcp,
    Udp,
    Ping,
}

/// Only the gate makes one, and only to one is a socket opened.
pub struct Target {
    pub(super) traffic: Traffic,
    /// Only its port counts if the name is `unresolved`.
    pub(super) address: SocketAddr,
    pub(super) name: Option<String>,
    /// Only the proxy can tell where its name leads.
    pub(super) unresolved: bool,
    pub(super) vouched: bool,
    pub(super) own: bool,
    /// The proxy's address, and what to ask of it.
    pub(super) tunnel: Option<(SocketAddr, String)>,
}

impl Target {
    /// Where its socket is to connect.
    pub fn next_hop(&self) -> SocketAddr {
        self.tunnel.as_ref().map_or(self.address, |(proxy, _)| *proxy)
    }

    /// What to send first, if that is a proxy.
    pub fn tunnel_request(&self) -> Option<&str> {
        self.tunnel.as_ref().map(|(_, request)| request.as_str())
    }

    pub fn is_ping(&self) -> bool {
        self.traffic == Traffic::Ping
    }

    /// A socket that could connect to it, and never waits.
    pub fn socket(&self) -> io::Result<OwnedFd> {
        let (family, icmp) = match self.next_hop() {
            SocketAddr::V4(_) => (AddressFamily::INET, ipproto::ICMP),
            SocketAddr::V6(_) => (AddressFamily::INET6, ipproto::ICMPV6),
        };
        let kind =
            if self.traffic == Traffic::Tcp { SocketType::STREAM } else { SocketType::DGRAM };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(socket_with(family, kind, flags, self.is_ping().then_some(icmp))?)
    }

    /// As the guest would have written it.
    pub fn label(&self) -> String {
        match (&self.name, self.port()) {
            (Some(name), Some(port)) => format!("{name}:{port}"),
            (Some(name), None) => name.clone(),
            (None, Some(_)) => self.address.to_string(),
            (None, None) => self.address.ip().to_string(),
        }
    }

    /// A host that is allowed on any port may be pinged.
    pub(super) fn port(&self) -> Option<u16> {
        (!self.is_ping()).then_some(self.address.port())
    }

    pub(super) fn destination(&self) -> Destination<'_> {
        let address = self.address.ip();
        let name = self.name.as_deref();
        Destination { address, name, vouched: self.vouched, own: self.own }
    }
}
