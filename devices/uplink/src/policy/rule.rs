//! One entry of a list, as people write it.

use std::net::IpAddr;

use ipnet::IpNet;

use super::HOST_NAME;
use crate::dns;
use crate::ranges::{self, Class};

/// In front of an entry that opens only public addresses.
pub const PUBLIC_ONLY: &str = "public ";

#[derive(Debug, PartialEq, Eq)]
pub struct Rule {
    pub text: String,
    pub hosts: Hosts,
    /// Any, if none.
    pub port: Option<u16>,
    pub public_only: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Hosts {
    Public,
    Name(String),
    /// The names that end in this, which starts with a dot.
    Under(String),
    Network(IpNet),
}

type Result<T> = std::result::Result<T, &'static str>;

impl Rule {
    pub fn parse(text: &str) -> Result<Self> {
        let whole = text.trim();
        let public_only = whole.starts_with(PUBLIC_ONLY);
        let text = whole.strip_prefix(PUBLIC_ONLY).unwrap_or(whole).trim_start();
        if text.contains("://") {
            return Err("give the host alone, not a URL");
        }
        let (hosts, port) = match (text.strip_prefix('['), text.split_once(':')) {
            (Some(rest), _) => match rest.split_once(']') {
                Some((inside, "")) => (network(inside)?, None),
                Some((inside, rest)) if rest.starts_with(':') => {
                    (network(inside)?, Some(&rest[1..]))
                }
                _ => return Err("write an IPv6 address with a port as [fd00::1]:80"),
            },
            (None, Some((_, rest))) if rest.contains(':') => (network(text)?, None),
            (None, Some((host, port))) => (hosts(host)?, Some(port)),
            (None, None) => (hosts(text)?, None),
        };
        let number = |port: &str| port.parse().ok().filter(|&port| port > 0);
        let port = port.map(|port| number(port).ok_or("a port is a number from 1 to 65535"));
        Ok(Self { text: whole.into(), hosts, port: port.transpose()?, public_only })
    }
}

fn hosts(text: &str) -> Result<Hosts> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    match (name.as_str(), name.strip_prefix("*.")) {
        ("*", _) => Ok(Hosts::Public),
        ("none" | "open", _) => Err("that word stands alone, in place of the list"),
        ("localhost", _) => Ok(Hosts::Name(HOST_NAME.into())),
        (_, Some(parent)) if dns::is_name(parent) => Ok(Hosts::Under(format!(".{parent}"))),
        _ if dns::is_name(&name) => Ok(Hosts::Name(name)),
        _ if name.contains('*') => Err("a wildcard is \"*\" alone, or \"*.\" in front of a name"),
        _ if !name.is_ascii() => Err("write an international name in its xn-- form"),
        _ => network(text),
    }
}

fn network(text: &str) -> Result<Hosts> {
    let single = || text.parse::<IpAddr>().map(IpNet::from);
    let written = text.parse::<IpNet>().or_else(|_| single());
    let written = written.map_err(|_| "it is not a host's name, an address or a network")?.trunc();
    let network = match (written.addr(), ranges::plain(written.addr())) {
        (IpAddr::V6(_), v4 @ IpAddr::V4(_)) if written.prefix_len() >= 96 => {
            IpNet::new_assert(v4, written.prefix_len() - 96)
        }
        _ => written,
    };
    match ranges::of(network.addr()) {
        Some((range, Class::Void)) if range.contains(&network) => {
            Err("unspecified, multicast, reserved and IPv6 link-local addresses cannot be reached")
        }
        _ => Ok(Hosts::Network(network)),
    }
}
