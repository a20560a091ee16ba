//! The addresses that stand for names.
//!
//! A guest that looks up an allowed name is given an address that means that name and no other. It
//! may keep the address for as long as it lives, so this table is part of its snapshots.

use std::collections::VecDeque;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// 240.0.0.0/5, which is reserved, and so hides nothing that a list could name.
const FIRST: u32 = 240 << 24;
const COUNT: u32 = 1 << 27;
/// One more takes the place of the oldest.
const MAX_NAMES: usize = 1024;

/// The names that a guest has looked up, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Names(VecDeque<(Ipv4Addr, String)>);

impl Names {
    /// The name that an address stands for.
    pub fn name(&self, address: Ipv4Addr) -> Option<&str> {
        self.0.iter().find(|(known, _)| *known == address).map(|(_, name)| name.as_str())
    }

    /// The address that a name has, or is to have. It follows from the name, so one that is
    /// forgotten gets the same again, and an address from another sandbox means nothing else here.
    pub fn address(&self, name: &str) -> Ipv4Addr {
        if let Some((address, _)) = self.0.iter().find(|(_, known)| known == name) {
            return *address;
        }
        let fnv = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let mut hash = name.bytes().fold(0x811c_9dc5, fnv);
        loop {
            let address = Ipv4Addr::from(FIRST + hash % COUNT);
            if self.name(address).is_none() {
                return address;
            }
            hash = hash.wrapping_add(1);
        }
    }

    /// Adds a name, if it is one.
    pub fn insert(&mut self, address: Ipv4Addr, name: String) {
        if crate::dns::is_name(&name) {
            self.0.push_back((address, name));
            self.0.drain(..self.0.len().saturating_sub(MAX_NAMES));
        }
    }

    /// One of them, by age.
    pub fn get(&self, index: usize) -> Option<&(Ipv4Addr, String)> {
        self.0.get(index)
    }

    /// Whether [`Self::insert`] could have made it.
    pub fn is_valid(&self) -> bool {
        self.0.len() <= MAX_NAMES && self.0.iter().all(|(_, name)| crate::dns::is_name(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_names_share_an_address_and_only_the_latest_are_kept() {
        let mut names = Names::default();
        let taken = names.address("a.example");
        names.insert(taken, "squatter.example".into());
        assert_ne!(names.address("a.example"), taken);
        assert_eq!(names.address("squatter.example"), taken);

        for name in (0..MAX_NAMES).map(|index| format!("{index}.example")) {
            names.insert(names.address(&name), name);
        }
        assert!(names.is_valid() && names.name(taken).is_none());
        assert_eq!(names.address("a.example"), taken);
    }
}
