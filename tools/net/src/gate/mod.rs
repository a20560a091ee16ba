//! The one place that decides what a guest may look up and reach, and reports what it may not.

mod answers;
mod target;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use coppice_uplink::link::{Denial, Link, Message, Note, Report};
use coppice_uplink::{GATEWAY, HOST_NAME, Names, Policy, Proxy};
use proxyvars::NoProxy;

use crate::host::{self, Found};
use crate::resolver::Resolver;
use crate::secrets::{Secrets, Site};
pub use target::{Target, Traffic};

const UNLISTED: &str = "it is not listed";
const OWN_ADDRESSES_KEEP: Duration = Duration::from_secs(1);

pub struct Gate<'a> {
    pub policy: Policy,
    pub proxy: Option<Proxy>,
    pub secrets: Secrets,
    pub names: Names,
    pub resolver: Resolver,
    link: &'a Link,
    own: Option<(Vec<IpAddr>, Instant)>,
}

/// A lookup is under way: ask again once the resolver's bell has rung.
pub struct Wait;

impl<'a> Gate<'a> {
    /// It allows nothing until it has a policy.
    pub fn new(link: &'a Link, secrets: Secrets) -> io::Result<Self> {
        Ok(Self {
            policy: Default::default(),
            proxy: None,
            secrets,
            names: Default::default(),
            resolver: Resolver::new()?,
            link,
            own: None,
        })
    }

    /// Where a guest's packet for `to` may go, best first. If nowhere, it is to be refused.
    pub fn route(&mut self, to: SocketAddr, traffic: Traffic) -> Result<Vec<Target>, Wait> {
        let name = match to.ip() {
            IpAddr::V4(GATEWAY) => Some(HOST_NAME.to_owned()),
            IpAddr::V4(address) => self.names.name(address).map(String::from),
            IpAddr::V6(_) => None,
        };
        let targets = match name {
            Some(name) if self.policy.resolves(&name) => {
                let found = self.look_up(&name)?;
                self.targets(&name, found, to.port(), traffic)
            }
            // With a name it is then not allowed.
            name => vec![self.target(to, name.as_deref(), traffic)],
        };
        let (allowed, denied): (Vec<_>, _) =
            targets.into_iter().partition(|target| self.allows(target));
        if let ([], [target, ..]) = (&allowed[..], &denied[..]) {
            self.deny(false, target.label(), &self.reason(target));
        }
        allowed.into_iter().filter_map(|target| self.choose_way(target).transpose()).collect()
    }

    /// Whether what is open may stay so, now that the policy has changed.
    pub fn keeps(&self, target: &Target) -> bool {
        let allowed = self.allows(target);
        if !allowed {
            self.deny(false, target.label(), "it is no longer listed");
        }
        allowed
    }

    /// Its name and port, if any of the sandbox's secrets is for those.
    pub fn site_of_secrets(&self, target: &Target) -> Option<Site> {
        let site = Site { name: target.name.clone()?, port: target.port()? };
        self.secrets.has_any_for(&site.name, Some(site.port)).then_some(site)
    }

    pub fn deny(&self, lookup: bool, target: String, reason: &str) {
        self.tell(Note::Report(Report::Denied(Denial { lookup, target, reason: reason.into() })));
    }

    fn allows(&self, target: &Target) -> bool {
        self.allows_on(target, target.port())
    }

    /// With `None`, on some port.
    fn allows_on(&self, target: &Target, port: Option<u16>) -> bool {
        match &target.name {
            Some(name) if target.unresolved => self.policy.lists_name(name, port),
            _ => self.policy.allows(&target.destination(), port),
        }
    }

    fn reason(&self, target: &Target) -> String {
        match target.destination() {
            _ if self.allows_on(target, None) => "that port is not listed".into(),
            _ if target.unresolved => {
                "the host cannot look it up, and it is not listed by name".into()
            }
            to if to.is_public() || to.name.is_some_and(|name| !self.policy.resolves(name)) => {
                UNLISTED.into()
            }
            to => format!("{} is private, local or the host's own, and not listed", to.address),
        }
    }

    /// Sends it through the proxy, if that is its way. `None` if the proxy has no address.
    fn choose_way(&mut self, mut target: Target) -> Result<Option<Target>, Wait> {
        let is_outside = target.unresolved || target.destination().is_public();
        let is_proxied =
            is_outside && target.traffic == Traffic::Tcp && self.has_proxy_for(&target.label());
        let Some(proxy) = self.proxy.clone().filter(|_| is_proxied) else {
            return Ok(Some(target).filter(|target| !target.unresolved));
        };
        let found = match proxy.host.parse() {
            Ok(address) => Found::Listed(vec![address]),
            Err(_) => self.look_up(&proxy.host)?,
        };
        let Some(&address) = found.addresses().first() else {
            self.deny(false, target.label(), "the proxy's name has no address");
            return Ok(None);
        };
        // The proxy's lookup may differ from ours, so only a name that is trusted is left to it.
        let is_trusted = |name: &String| self.policy.lists_name(name, target.port());
        let to = if target.name.as_ref().is_some_and(is_trusted) {
            target.label()
        } else {
            target.address.to_string()
        };
        target.tunnel = Some(((address, proxy.port).into(), proxy.request(&to)));
        Ok(Some(target))
    }

    /// For a host, with or without a port.
    fn has_proxy_for(&self, host: &str) -> bool {
        let is_exempt =
            |proxy: &Proxy| NoProxy::from(proxy.exempt.as_str()).matches(&format!("tcp://{host}"));
        self.proxy.as_ref().is_some_and(|proxy| !is_exempt(proxy))
    }

    fn look_up(&mut self, name: &str) -> Result<Found, Wait> {
        if name == HOST_NAME {
            return Ok(Found::Listed(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]));
        }
        self.resolver.get(name, None).ok_or(Wait)
    }

    fn targets(&mut self, name: &str, found: Found, port: u16, traffic: Traffic) -> Vec<Target> {
        // Behind a proxy, a host often knows no public names.
        if found.addresses().is_empty() && traffic == Traffic::Tcp && self.has_proxy_for(name) {
            let nowhere = (Ipv4Addr::UNSPECIFIED, port).into();
            return vec![Target { unresolved: true, ..self.target(nowhere, Some(name), traffic) }];
        }
        let vouched = matches!(found, Found::Listed(_));
        let target = |&address| Target {
            vouched,
            ..self.target(SocketAddr::new(address, port), Some(name), traffic)
        };
        found.addresses().iter().map(target).collect()
    }

    fn target(&mut self, address: SocketAddr, name: Option<&str>, traffic: Traffic) -> Target {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let name = name.map(Into::into);
        let own = self.is_own(address.ip());
        Target { traffic, address, name, unresolved: false, vouched: false, own, tunnel: None }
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
