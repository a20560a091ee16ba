//! The answers to a guest's questions. Nothing of a name leaves the host unless it is allowed.

use std::net::{IpAddr, Ipv4Addr};

use coppice_uplink::dns::{Answer, Query};
use coppice_uplink::link::Note;
use coppice_uplink::{GATEWAY, HOST_NAME};

use super::{Gate, Target, Traffic, UNLISTED, Wait};
use crate::host::Found;

/// How many names are looked up to find a domain.
const MAX_ANCESTORS: usize = 8;

impl Gate<'_> {
    pub fn answer(&mut self, query: &Query) -> Result<Vec<u8>, Wait> {
        let name = &query.name;
        if !self.policy.resolves(name) {
            if !query.is_reverse() {
                self.deny(true, name.clone(), UNLISTED);
            }
            return Ok(query.answer(Answer::NoSuchName));
        }
        match query.relayed_type() {
            _ if query.wants_addresses() => self.addresses(query),
            Some(kind) if name != HOST_NAME => self.records(query, kind),
            _ => Ok(query.answer(Answer::Found(&[]))),
        }
    }

    fn addresses(&mut self, query: &Query) -> Result<Vec<u8>, Wait> {
        let name = &query.name;
        let found = self.look_up(name)?;
        let has_failed = matches!(found, Found::Failed);
        let targets = self.targets(name, found, 0, Traffic::Tcp);
        if has_failed && targets.is_empty() {
            return Ok(query.answer(Answer::Failed));
        }
        if !targets.iter().any(|target| self.allows_on(target, None)) {
            targets
                .iter()
                .take(1)
                .for_each(|first| self.deny(true, name.clone(), &self.reason(first)));
            return Ok(query.answer(Answer::NoSuchName));
        }
        // Some programs refuse a reserved address, so they get the real ones where that opens nothing.
        // But secrets go by the name, which only a stand-in keeps. So may the way through a proxy, or
        // around it.
        let proxy_needs_name = self.proxy.is_some()
            && (self.policy.lists_name(name, None) || !self.has_proxy_for(name));
        let keeps_name = proxy_needs_name || self.secrets.has_any_for(name, None);
        let real = targets.iter().filter(|target| self.policy.is_open_to(&target.destination()));
        let real = real.filter_map(|target| match target.address.ip() {
            IpAddr::V4(address) if !keeps_name => Some(address),
            _ => None,
        });
        let mut addresses: Vec<_> = real.collect();
        if addresses.is_empty() {
            addresses.push(self.stand_in(name));
        }
        Ok(query.answer(Answer::Found(&addresses)))
    }

    fn records(&mut self, query: &Query, kind: u16) -> Result<Vec<u8>, Wait> {
        let name = &query.name;
        if !self.policy.lists_name(name, None) && !self.is_in_public_domain(name)? {
            self.deny(true, name.clone(), "it is in no public domain, and is not listed by name");
            return Ok(query.answer(Answer::NoSuchName));
        }
        Ok(match self.resolver.get(name, Some(kind)).ok_or(Wait)? {
            Found::Records(reply) => query.relay(&reply),
            _ => query.answer(Answer::Failed),
        })
    }

    /// By the nearest name at or above it that has addresses. Or an open network would show a guest
    /// the services of the host's own cluster or company.
    fn is_in_public_domain(&mut self, name: &str) -> Result<bool, Wait> {
        let mut rest = name;
        for _ in 0..MAX_ANCESTORS {
            let Some((_, parent)) = rest.split_once('.') else { break };
            match self.look_up(rest)? {
                Found::NoSuchName => rest = parent,
                found => {
                    let is_public = |target: &Target| target.destination().is_public();
                    return Ok(self.targets(rest, found, 0, Traffic::Udp).iter().any(is_public));
                }
            }
        }
        Ok(false)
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
}
