//! What a monitor that is a node of a fleet puts in its ids and descriptions.

use std::time::SystemTime;

use crate::id::{SandboxId, SnapshotId};

/// How many of an id's first bits are the number of the node that made it.
const NUMBER_BITS: u32 = 10;
const OTHER_BITS: u32 = u64::BITS - NUMBER_BITS;

/// A node's number, as far as an id has room for it. Many nodes may share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeNumber(u64);

impl NodeNumber {
    /// The number at the end of a name such as `coppice-node-7`, or else 0.
    pub fn of_name(name: &str) -> Self {
        let ordinal = name.rsplit('-').next().and_then(|digits| digits.parse::<u64>().ok());
        Self(ordinal.unwrap_or(0) % (1 << NUMBER_BITS))
    }

    /// That of the node which made the id with these bits.
    pub fn of_id(bits: u64) -> Self {
        Self(bits >> OTHER_BITS)
    }

    /// The same bits of an id, as this node would have made them.
    pub fn stamp(self, bits: u64) -> u64 {
        self.0 << OTHER_BITS | bits >> NUMBER_BITS
    }
}

/// Gives new sandboxes and snapshots their ids and their order. In a fleet an id names its node, and
/// the order is a time, so that those of different nodes can be compared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Numbering(pub Option<NodeNumber>);

impl Numbering {
    /// A new id.
    pub fn sandbox_id(self) -> SandboxId {
        SandboxId::from_bits(self.stamp(SandboxId::random().bits()))
    }

    /// A new id.
    pub fn snapshot_id(self) -> SnapshotId {
        SnapshotId::from_bits(self.stamp(SnapshotId::random().bits()))
    }

    /// The order of what comes after `last`.
    pub fn order_after(self, last: u64) -> u64 {
        let now = self.0.and_then(|_| SystemTime::UNIX_EPOCH.elapsed().ok()).unwrap_or_default();
        last.saturating_add(1).max(now.as_micros() as u64)
    }

    fn stamp(self, bits: u64) -> u64 {
        self.0.map_or(bits, |number| number.stamp(bits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_names_the_node_that_made_it() {
        for name in ["coppice-node-0", "a-7", "coppice-node-1023", "coppice-node-1031", "plain"] {
            let number = NodeNumber::of_name(name);
            let numbering = Numbering(Some(number));
            assert_eq!(NodeNumber::of_id(numbering.sandbox_id().bits()), number);
            assert_eq!(NodeNumber::of_id(numbering.snapshot_id().bits()), number);
        }
        assert_eq!(NodeNumber::of_name("coppice-node-1031"), NodeNumber::of_name("a-7"));
        assert_ne!(NodeNumber::of_name("a-8"), NodeNumber::of_name("a-7"));
    }
}
