//! The one place that decides what a guest may look up and reach, and reports what it may not.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use coppice_uplink::dns::{Answer, Query};
use coppice_uplink::link::{Denial, Link, Message, Note};
use coppice_uplink::{Destination, GATEWAY, HOST_NAME, Names, Policy};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::host::{self, Found};
use crate::resolver::Resolver;

const UNLISTED: &str = "it is not listed";
const OWN_ADDRESSES_KEEP: Duration = Duration::from_secs(1);

pub struct Gate<'a> {
    pub policy: Policy,
    pub names: Names,
    pub resolver: Resolver,
    link: &'a Link,
    own: Option<(Vec<IpAddr>, Instant)>,
}

/// Somewhere that the policy allowed. Only the gate makes one, and only to one is a socket opened.
pub struct Target {
    address: SocketAddr,
    name: Option<String>,
    vouched: bool,
    own: bool,
}

/// A lookup is under way: ask again once the resolver's bell has rung.
pub struct Wait;

impl Target {
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A socket that could connect to it, and never waits.
    pub fn socket(&self, kind: SocketType) -> io::Result<OwnedFd> {
        let family =
            if self.address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        Ok(socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
    }

    fn destination(&self) -> Destination<'_> {
        let address = self.address.ip();
        let name = self.name.as_deref();
        Destination { address, name, vouched: self.vouched, own: self.own }
    }

    /// As the guest would have written it.
    pub fn label(&self) -> String {
        match &self.name {
            Some(name) => format!("{name}:{}", self.address.port()),
            None => self.address.to_string(),
        }
    }
}

impl<'a> Gate<'a> {
    /// It allows nothing until it has a policy.
    pub fn new(link: &'a Link) -> io::Result<Self> {
        Ok(Self {
            policy: Default::default(),
            names: Default::default(),
            resolver: Resolver::new()?,
            link,
            own: None,
        })
    }

    /// Where a guest's packet for `to` may go, best first. If nowhere, it is to be refused.
    pub fn route(&mut self, to: SocketAddr) -> Result<Vec<Target>, Wait> {
        let name = match to.ip() {
            IpAddr::V4(GATEWAY) => Some(HOST_NAME.to_owned()),
            IpAddr::V4(address) => self.names.name(address).map(String::from),
            IpAddr::V6(_) => None,
        };
        let targets = match name {
            None => vec![self.target(to, None, false)],
            Some(name) if self.policy.resolves(&name) => {
                let found = self.look_up(&name)?;
                self.targets(&name, found, to.port())
            }
            Some(name) => {
                self.deny(false, format!("{name}:{}", to.port()), UNLISTED);
                Vec::new()
            }
        };
        let (allowed, denied): (Vec<_>, _) =
            targets.into_iter().partition(|target| self.allows(target));
        if let ([], [target, ..]) = (&allowed[..], &denied[..]) {
            self.deny(false, target.label(), &self.reason(target));
        }
        Ok(allowed)
    }

    /// The answer to a guest's question. Nothing of a name leaves the host unless it is allowed.
    pub fn answer(&mut self, query: &Query) -> Result<Vec<u8>, Wait> {
        let name = &query.name;
        if !self.policy.resolves(name) {
            if !query.is_reverse() {
                self.deny(true, name.clone(), UNLISTED);
            }
            return Ok(query.answer(Answer::NoSuchName));
        }
        if !query.wants_addresses() {
            return Ok(query.answer(Answer::Found(&[])));
        }
        let targets = match self.look_up(name)? {
            Found::Failed => return Ok(query.answer(Answer::Failed)),
            found => self.targets(name, found, 0),
        };
        if !targets.iter().any(|target| self.policy.allows(&target.destination(), None)) {
            targets
                .iter()
                .take(1)
                .for_each(|first| self.deny(true, name.clone(), &self.reason(first)));
            return Ok(query.answer(Answer::NoSuchName));
        }
        // Some programs refuse a reserved address, so they get the real ones where that opens nothing.
        let real = targets.iter().filter(|target| self.policy.is_open_to(&target.destination()));
        let real = real.filter_map(|target| match target.address.ip() {
            IpAddr::V4(address) => Some(address),
            IpAddr::V6(_) => None,
        });
        let mut addresses: Vec<_> = real.collect();
        if addresses.is_empty() {
            addresses.push(self.stand_in(name));
        }
        Ok(query.answer(Answer::Found(&addresses)))
    }

    /// Whether what is open may stay so, now that the policy has changed.
    pub fn keeps(&self, target: &Target) -> bool {
        let allowed = self.allows(target);
        if !allowed {
            self.deny(false, target.label(), "it is no longer listed");
        }
        allowed
    }

    pub fn deny(&self, lookup: bool, target: String, reason: &str) {
        self.tell(Note::Denied(Denial { lookup, target, reason: reason.into() }));
    }

    fn allows(&self, target: &Target) -> bool {
        self.policy.allows(&target.destination(), Some(target.address.port()))
    }

    fn reason(&self, target: &Target) -> String {
        match target.destination() {
            to if self.policy.allows(&to, None) => "that port is not listed".into(),
            to if to.is_public() => UNLISTED.into(),
            to => format!("{} is private, local or the host's own, and not listed", to.address),
        }
    }

    fn look_up(&mut self, name: &str) -> Result<Found, Wait> {
        if name == HOST_NAME {
            return Ok(Found::Listed(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]));
        }
        self.resolver.get(name).ok_or(Wait)
    }

    fn stand_in(&mut self, name: &str) -> Ipv4Addr {
        if name == HOST_NAME {
            return GATEWAY;
        }
        let address = self.names.address(name);
        if self.names.name(address).is_none() {
            self.names.insert(address, name.into());
            self.tell(Note::Name(address, name.into()));
        }
        address
    }

    fn targets(&mut self, name: &str, found: Found, port: u16) -> Vec<Target> {
        let vouched = matches!(found, Found::Listed(_));
        let (Found::Listed(addresses) | Found::Served(addresses)) = found else {
            return Vec::new();
        };
        let target = |address| self.target(SocketAddr::new(address, port), Some(name), vouched);
        addresses.into_iter().map(target).collect()
    }

    fn target(&mut self, address: SocketAddr, name: Option<&str>, vouched: bool) -> Target {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        Target { address, name: name.map(Into::into), vouched, own: self.is_own(address.ip()) }
    }

    /// If the host will not say, any address may be.
    fn is_own(&mut self, address: IpAddr) -> bool {
        if self.own.as_ref().is_none_or(|(_, since)| since.elapsed() > OWN_ADDRESSES_KEEP) {
            self.own = host::own_addresses().ok().map(|own| (own, Instant::now()));
        }
        self.own.as_ref().is_none_or(|(own, _)| own.contains(&coppice_uplink::plain(address)))
    }

    /// A link that has closed is noticed by its reader.
    fn tell(&self, note: Note) {
        let _ = self.link.send(&Message::Note(note));
    }
}
