//! Where a sandbox may connect. `docs/network.md` has the rules in words.

mod allowance;
mod rule;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;

use coppice_api::Network;
use serde::{Deserialize, Serialize};

use crate::dns;
use crate::ranges::{self, Class};
use rule::{Hosts, Rule};

/// The name by which a guest reaches the host's loopback. In a list, `localhost` means the same.
pub const HOST_NAME: &str = "host.coppice.internal";
/// Both keep a policy within one message.
const MAX_RULES: usize = 1024;
const MAX_BYTES: usize = 48 << 10;
/// A network wider than this does not open the host's own addresses.
const OWN_PREFIX: u8 = 8;

/// Where a sandbox may connect: nowhere by default. In JSON it is `"none"`, `"open"` or a list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Network", into = "Network")]
pub struct Policy(Kind);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Kind {
    #[default]
    None,
    Open,
    List(Arc<[Rule]>),
}

/// What is wrong with a [`Policy`] as it was written.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct PolicyError(String);

/// An address that a guest would reach, and what is known of it.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    /// The address.
    pub address: IpAddr,
    /// The name that led to it.
    pub name: Option<&'a str>,
    /// The host's administrator gave it that name, not some name server.
    pub vouched: bool,
    /// One of the host's interfaces has it.
    pub own: bool,
}

impl Policy {
    /// Every public address, and every name that leads to one.
    pub fn open() -> Self {
        Self(Kind::Open)
    }

    /// What these entries allow, such as `example.com:443`, `*.example.com` or `10.1.0.0/16`.
    pub fn list(entries: &[impl AsRef<str>]) -> Result<Self, PolicyError> {
        let entries = entries.iter().map(AsRef::as_ref);
        if entries.len() > MAX_RULES || entries.clone().map(str::len).sum::<usize>() > MAX_BYTES {
            return Err(PolicyError(format!(
                "a network's list has at most {MAX_RULES} entries, of {MAX_BYTES} bytes in all"
            )));
        }
        let parse = |entry: &str| {
            Rule::parse(entry).map_err(|why| {
                let shown: String = entry.chars().take(300).collect();
                PolicyError(format!("{shown:?} cannot be in a network's list: {why}"))
            })
        };
        entries.map(parse).collect::<Result<_, _>>().map(Kind::List).map(Self)
    }

    /// The same for entries that are all names, or wildcards under one.
    pub(crate) fn of_names(entries: &[String]) -> Result<Self, PolicyError> {
        let this = Self::list(entries)?;
        let is_name = |rule: &&Rule| {
            matches!(rule.hosts, Hosts::Name(_) | Hosts::Under(_)) && !rule.public_only
        };
        match this.rules().iter().find(|rule| !is_name(rule)) {
            Some(Rule { text, .. }) => Err(PolicyError(format!(
                "{text:.300} is not a host's name, such as api.example.com or *.example.com"
            ))),
            None => Ok(this),
        }
    }

    /// What this and `more` allow together.
    pub fn and(self, more: &Self) -> Result<Self, PolicyError> {
        let mut entries = self.entries();
        let known = entries.len();
        for entry in more.entries() {
            if !entries.contains(&entry) {
                entries.push(entry);
            }
        }
        if entries.len() == known { Ok(self) } else { Self::list(&entries) }
    }

    pub(crate) fn entries(&self) -> Vec<&str> {
        match &self.0 {
            Kind::Open => vec!["*"],
            _ => self.rules().iter().map(|rule| rule.text.as_str()).collect(),
        }
    }

    /// Whether it allows nothing at all.
    pub fn is_closed(&self) -> bool {
        self.rules().is_empty()
    }

    /// Whether a name, in lower case, may be looked up.
    #[doc(hidden)]
    pub fn resolves(&self, name: &str) -> bool {
        let names = |rule: &Rule| match rule.hosts {
            Hosts::Network(network) => name == HOST_NAME && network.addr().is_loopback(),
            _ => rule.hosts.has_name(name),
        };
        dns::is_name(name) && self.rules().iter().any(names)
    }

    /// Whether the destination is allowed on `port`, or with `None` on some port.
    #[doc(hidden)]
    pub fn allows(&self, to: &Destination<'_>, port: Option<u16>) -> bool {
        let opens = |rule: &Rule| rule.hosts.opens(to) && (!rule.public_only || to.is_public());
        to.name.is_none_or(|name| self.resolves(name)) && self.rules_on(port).any(opens)
    }

    /// Whether an entry has this name, or a wildcard above it, on `port` or with `None` on some port.
    /// Such a name is trusted where its addresses cannot be checked.
    #[doc(hidden)]
    pub fn lists_name(&self, name: &str, port: Option<u16>) -> bool {
        let lists = |rule: &Rule| {
            rule.hosts != Hosts::Public && !rule.public_only && rule.hosts.has_name(name)
        };
        dns::is_name(name) && self.rules_on(port).any(lists)
    }

    /// Whether the destination is allowed as everything public is: by address, on every port.
    #[doc(hidden)]
    pub fn is_open_to(&self, to: &Destination<'_>) -> bool {
        let everything = |rule: &Rule| rule.hosts == Hosts::Public && rule.port.is_none();
        self.rules().iter().any(everything) && to.is_public()
    }

    /// Those that hold on `port`, or with `None` all.
    fn rules_on(&self, port: Option<u16>) -> impl Iterator<Item = &Rule> {
        let on_port =
            move |rule: &&Rule| rule.port.zip(port).is_none_or(|(open, port)| open == port);
        self.rules().iter().filter(on_port)
    }

    fn rules(&self) -> &[Rule] {
        static OPEN: [Rule; 1] =
            [Rule { text: String::new(), hosts: Hosts::Public, port: None, public_only: false }];
        match &self.0 {
            Kind::None => &[],
            Kind::Open => &OPEN,
            Kind::List(rules) => rules,
        }
    }
}

impl Destination<'_> {
    /// Whether it is neither the host's own, nor in a range that is closed unless listed.
    pub fn is_public(&self) -> bool {
        !self.own && ranges::of(ranges::plain(self.address)).is_none()
    }
}

impl Hosts {
    fn has_name(&self, name: &str) -> bool {
        match self {
            Self::Public => name != HOST_NAME,
            Self::Name(exact) => name == exact,
            Self::Under(suffix) => name != HOST_NAME && name.ends_with(suffix),
            Self::Network(_) => false,
        }
    }

    fn opens(&self, to: &Destination<'_>) -> bool {
        let address = ranges::plain(to.address);
        let (range, class) = ranges::of(address).unzip();
        let named = to.name.is_some_and(|name| self.has_name(name));
        match self {
            _ if class == Some(Class::Void) => false,
            Self::Public => to.is_public(),
            Self::Under(_) => named && to.is_public(),
            Self::Name(_) => named && (to.vouched || class != Some(Class::Local)),
            // A closed range is listed by a network within it, not by one around it.
            Self::Network(network) => {
                network.contains(&address)
                    && match range {
                        Some(range) => range.contains(network),
                        None => !to.own || network.prefix_len() >= OWN_PREFIX,
                    }
            }
        }
    }
}

impl TryFrom<Network> for Policy {
    type Error = PolicyError;

    fn try_from(written: Network) -> Result<Self, PolicyError> {
        match written {
            Network::Word(word) if word == "none" => Ok(Self::default()),
            Network::Word(word) if word == "open" => Ok(Self::open()),
            Network::Word(_) => Err(PolicyError(
                "a network is \"none\", \"open\" or a list, such as [\"example.com\"]".into(),
            )),
            Network::List(entries) => Self::list(&entries),
        }
    }
}

impl From<Policy> for Network {
    fn from(Policy(kind): Policy) -> Self {
        match kind {
            Kind::None => Self::Word("none".into()),
            Kind::Open => Self::Word("open".into()),
            Kind::List(rules) => Self::List(rules.iter().map(|rule| rule.text.clone()).collect()),
        }
    }
}
