//! Where things go, and where to look for them. Nothing here does any I/O, or needs to know more than a
//! few nodes' load. `tests/simulation.rs` drives it at the size of a large fleet.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

/// How many nodes are asked for an [`Offer`], and how many make a round of a search.
pub const FEW: usize = 3;
/// How much fuller a node may be and still get a sandbox whose snapshot it has.
const SNAPSHOT_BONUS: f64 = 0.25;

/// What a node says when it is asked to take a sandbox.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Offer {
    /// The share of its places to run, or of its memory, that is in use: whichever is more.
    pub load: f64,
    /// How many more sandboxes it can run without suspending any.
    pub room: usize,
    /// It has the snapshot that was asked about.
    pub has_snapshot: bool,
}

impl Offer {
    /// That of a node which can run `capacity` sandboxes, and uses this share of its memory.
    pub fn new(running: usize, capacity: usize, memory_share: f64) -> Self {
        let room = if memory_share < 1.0 { capacity.saturating_sub(running) } else { 0 };
        let load = memory_share.max(running as f64 / capacity.max(1) as f64);
        Self { load, room, has_snapshot: false }
    }

    fn cost(&self) -> f64 {
        self.load - if self.has_snapshot { SNAPSHOT_BONUS } else { 0.0 }
    }
}

/// Up to `count` of these, at random.
pub fn sample<T: Clone>(all: &[T], count: usize, random: &mut fastrand::Rng) -> Vec<T> {
    let mut chosen = Vec::new();
    // Floyd's algorithm, whose cost does not grow with the fleet.
    for last in all.len().saturating_sub(count)..all.len() {
        let index = random.usize(..=last);
        chosen.push(if chosen.contains(&index) { last } else { index });
    }
    random.shuffle(&mut chosen);
    chosen.into_iter().map(|index| all[index].clone()).collect()
}

/// The node for a new sandbox: the emptiest that has room, or one a little fuller that has its snapshot.
pub fn best<T>(offers: &[(T, Offer)]) -> Option<&(T, Offer)> {
    offers.iter().min_by(|(_, a), (_, b)| {
        (a.room == 0).cmp(&(b.room == 0)).then(a.cost().total_cmp(&b.cost()))
    })
}

/// The node for a sandbox that moves, of offers in the order of [`rank`]. One that is to run goes to the
/// first with room. So a search in that order ends early.
pub fn first_fit<T>(offers: &[(T, Offer)], runs: bool) -> Option<&(T, Offer)> {
    offers.iter().find(|(_, offer)| !runs || offer.room > 0)
}

/// Orders nodes for this key, the same way on every host. A node that comes or goes changes the order of
/// no other two.
pub fn rank<T>(key: u64, nodes: &mut [T], identity: impl Fn(&T) -> u64) {
    nodes.sort_by_cached_key(|node| Reverse(mix(key ^ mix(identity(node)))));
}

/// The key of a name.
pub fn key_of(name: &str) -> u64 {
    name.bytes().fold(0, |key, byte| mix(key ^ u64::from(byte)))
}

/// The finalizer of SplitMix64.
fn mix(bits: u64) -> u64 {
    let bits = bits.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(running: usize, has_snapshot: bool) -> Offer {
        Offer { has_snapshot, ..Offer::new(running, 100, 0.0) }
    }

    #[test]
    fn a_snapshot_draws_a_sandbox_until_its_node_is_much_fuller() {
        let choose =
            |holder, other| best(&[(0, offer(holder, true)), (1, offer(other, false))]).unwrap().0;
        assert_eq!(choose(30, 10), 0);
        assert_eq!(choose(40, 10), 1);
        assert_eq!(choose(100, 99), 1);
        assert_eq!(choose(100, 100), 0);
    }

    #[test]
    fn a_node_whose_memory_is_full_has_no_room() {
        assert_eq!(Offer::new(1, 100, 1.0).room, 0);
        assert_eq!(Offer::new(1, 100, 0.5).load, 0.5);
    }

    #[test]
    fn a_sample_has_no_node_twice() {
        let mut random = fastrand::Rng::with_seed(1);
        for size in 0..8 {
            let all: Vec<_> = (0..size).collect();
            let mut chosen = sample(&all, FEW, &mut random);
            chosen.sort();
            chosen.dedup();
            assert_eq!(chosen.len(), FEW.min(size));
        }
    }

    #[test]
    fn a_node_that_leaves_changes_the_order_of_no_others() {
        for key in 0..100 {
            let mut all: Vec<u64> = (0..20).collect();
            let mut fewer: Vec<u64> = (1..20).collect();
            rank(key, &mut all, |&node| node);
            rank(key, &mut fewer, |&node| node);
            all.retain(|&node| node != 0);
            assert_eq!(all, fewer);
        }
    }
}
