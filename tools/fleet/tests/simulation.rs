//! A fleet in memory, whose every decision is made by the real placement code.
//!
//! Sandboxes are created from popular and rare snapshots, forked, and suspended as others take their places.
//! Then nodes are drained, and gateways that have cached nothing look for sandboxes.
//! Each offer is as it was a few creates ago, as when many gateways ask at once.

use std::collections::{HashSet, VecDeque};

use coppice_api::{NodeNumber, Numbering};
use coppice_fleet::placement::{self, FEW, Offer};

const CAPACITY: usize = 256;
/// The share of all places to run that is in use.
const BUSY: f64 = 0.7;
const SNAPSHOTS: u32 = 100_000;
/// How many creates are under way at once, for each node.
const IN_FLIGHT: f64 = 0.25;

struct Node {
    store: u64,
    number: NodeNumber,
    is_open: bool,
    running: usize,
    sandboxes: Vec<u32>,
    snapshots: HashSet<u32>,
}

struct Sandbox {
    id: u64,
    node: u16,
    runs: bool,
}

#[derive(Default)]
struct Counts {
    creates: u64,
    offers: u64,
    snapshot_copies: u64,
    forks: u64,
    spills: u64,
    /// Sandboxes that were to run, on a node that had to suspend another.
    crowded: u64,
}

struct Fleet {
    nodes: Vec<Node>,
    open: Vec<usize>,
    sandboxes: Vec<Sandbox>,
    /// Oldest first.
    running: VecDeque<u32>,
    /// Those that have been placed, and that no offer shows yet.
    starting: VecDeque<u32>,
    /// A node that has each snapshot.
    holders: Vec<usize>,
    random: fastrand::Rng,
    counts: Counts,
}

impl Fleet {
    fn new(size: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let node = |ordinal| Node {
            store: random.u64(..),
            number: NodeNumber::of_name(&format!("coppice-node-{ordinal}")),
            is_open: true,
            running: 0,
            sandboxes: Vec::new(),
            snapshots: HashSet::new(),
        };
        let mut nodes: Vec<_> = (0..size).map(node).collect();
        let holders: Vec<_> = (0..SNAPSHOTS).map(|_| random.usize(..size)).collect();
        for (snapshot, &holder) in (0..).zip(&holders) {
            nodes[holder].snapshots.insert(snapshot);
        }
        Self {
            nodes,
            open: (0..size).collect(),
            sandboxes: Vec::new(),
            running: VecDeque::new(),
            starting: VecDeque::new(),
            holders,
            random,
            counts: Counts::default(),
        }
    }

    fn offer(&self, node: usize, snapshot: Option<u32>) -> (usize, Offer) {
        let Node { running, snapshots, .. } = &self.nodes[node];
        let has_snapshot = snapshot.is_some_and(|it| snapshots.contains(&it));
        (node, Offer { has_snapshot, ..Offer::new(*running, CAPACITY, 0.0) })
    }

    fn create(&mut self) {
        // The first is far the most popular, as in Zipf's law.
        #[allow(clippy::cast_sign_loss, reason = "it is at least 1")]
        let snapshot = f64::from(SNAPSHOTS).powf(self.random.f64()) as u32 - 1;
        let mut asked = placement::sample(&self.open, FEW, &mut self.random);
        asked.push(self.holders[snapshot as usize]);
        let offers: Vec<_> = asked.iter().map(|&node| self.offer(node, Some(snapshot))).collect();
        let (node, offer) =
            *placement::best(&offers).unwrap_or_else(|| unreachable!("it has asked"));
        self.counts.creates += 1;
        self.counts.offers += offers.len() as u64;
        self.counts.snapshot_copies += u64::from(!offer.has_snapshot);
        self.nodes[node].snapshots.insert(snapshot);
        let sandbox = self.add(node);
        self.starting.push_back(sandbox);
        if self.starting.len() as f64 > IN_FLIGHT * self.nodes.len() as f64 {
            self.starting.pop_front().into_iter().for_each(|sandbox| self.run(sandbox));
        }
    }

    fn fork(&mut self, count: usize) {
        let parent = self.running[self.random.usize(..self.running.len())];
        let node = usize::from(self.sandboxes[parent as usize].node);
        let room = self.offer(node, None).1.room;
        for index in 0..count {
            let child = self.add(node);
            self.counts.forks += 1;
            if index >= room
                && let Some(other) = self.find_room(child, true)
            {
                self.counts.spills += 1;
                self.nodes[node].sandboxes.pop();
                self.put(child, other);
            }
            self.run(child);
        }
    }

    /// The id's random bits are the simulation's, so that a run can be repeated.
    fn add(&mut self, node: usize) -> u32 {
        let number = self.nodes[node].number;
        assert_eq!(NodeNumber::of_id(Numbering(Some(number)).sandbox_id().bits()), number);
        let sandbox = self.sandboxes.len() as u32;
        self.sandboxes.push(Sandbox {
            id: number.stamp(self.random.u64(..)),
            node: 0,
            runs: false,
        });
        self.put(sandbox, node);
        sandbox
    }

    fn put(&mut self, sandbox: u32, node: usize) {
        self.sandboxes[sandbox as usize].node = node as u16;
        self.nodes[node].sandboxes.push(sandbox);
    }

    fn run(&mut self, sandbox: u32) {
        self.set_runs(sandbox, true);
        self.running.push_back(sandbox);
        if self.running.len() as f64 > BUSY * (CAPACITY * self.nodes.len()) as f64 {
            self.running.pop_front().into_iter().for_each(|oldest| self.set_runs(oldest, false));
        }
    }

    fn set_runs(&mut self, sandbox: u32, runs: bool) {
        let sandbox = &mut self.sandboxes[sandbox as usize];
        let node = &mut self.nodes[usize::from(sandbox.node)];
        self.counts.crowded += u64::from(runs && node.running >= CAPACITY);
        node.running = node.running + usize::from(runs) - usize::from(sandbox.runs);
        sandbox.runs = runs;
    }

    fn ranked(&self, sandbox: u32) -> Vec<usize> {
        let mut ranked = self.open.clone();
        placement::rank(self.sandboxes[sandbox as usize].id, &mut ranked, |&node| {
            self.nodes[node].store
        });
        ranked
    }

    fn find_room(&self, sandbox: u32, runs: bool) -> Option<usize> {
        let here = usize::from(self.sandboxes[sandbox as usize].node);
        let others = self.ranked(sandbox).into_iter().filter(|&node| node != here);
        let offers: Vec<_> = others.take(48).map(|node| self.offer(node, None)).collect();
        placement::first_fit(&offers, runs).map(|(node, _)| *node)
    }

    /// Moves all that a node has. Returns the most that any other gets, and how many there were.
    fn drain(&mut self, node: usize) -> (usize, usize) {
        self.nodes[node].is_open = false;
        self.open.retain(|&other| other != node);
        let all = std::mem::take(&mut self.nodes[node].sandboxes);
        let mut received = vec![0; self.nodes.len()];
        for &sandbox in &all {
            let runs = self.sandboxes[sandbox as usize].runs;
            let Some(to) = self.find_room(sandbox, runs) else { panic!("no node has room") };
            self.set_runs(sandbox, false);
            self.put(sandbox, to);
            self.set_runs(sandbox, runs);
            received[to] += 1;
        }
        (received.into_iter().max().unwrap_or(0), all.len())
    }

    fn reopen(&mut self, node: usize) {
        self.nodes[node].is_open = true;
        self.open.push(node);
    }

    /// How many nodes a gateway that has cached nothing asks, with every forwarding record gone.
    fn questions_to_find(&self, sandbox: u32) -> usize {
        let Sandbox { id, node, .. } = self.sandboxes[sandbox as usize];
        let guess =
            self.nodes.iter().position(|it| it.number == NodeNumber::of_id(id) && it.is_open);
        if guess == Some(node.into()) {
            1
        } else if self.ranked(sandbox)[..FEW].contains(&node.into()) {
            1 + FEW
        } else {
            1 + FEW + self.open.len()
        }
    }

    /// The mean number of questions, and the share of searches that ask every node.
    fn search(&mut self, among: &[u32]) -> (f64, f64) {
        const SEARCHES: usize = 5000;
        let sought: Vec<_> =
            (0..SEARCHES).map(|_| among[self.random.usize(..among.len())]).collect();
        let questions: Vec<_> = sought.into_iter().map(|it| self.questions_to_find(it)).collect();
        let everywhere = questions.iter().filter(|&&count| count > 1 + FEW).count();
        (
            questions.iter().sum::<usize>() as f64 / SEARCHES as f64,
            everywhere as f64 / SEARCHES as f64,
        )
    }
}

fn simulate(nodes: usize, sandboxes: usize) {
    let mut fleet = Fleet::new(nodes);
    while fleet.sandboxes.len() < sandboxes {
        match fleet.random.u32(..1000) {
            _ if fleet.running.is_empty() => fleet.create(),
            0 => fleet.fork(100),
            1..50 => fleet.fork(4),
            _ => fleet.create(),
        }
    }
    let Counts { creates, offers, snapshot_copies, forks, spills, crowded } = fleet.counts;
    let share = |part: u64, whole: u64| part as f64 / whole as f64;
    let most = fleet.nodes.iter().map(|node| node.sandboxes.len()).max().unwrap_or(0);
    let imbalance = share(most as u64 * nodes as u64, sandboxes as u64);
    println!("{nodes} nodes, {} sandboxes, {} running", fleet.sandboxes.len(), fleet.running.len());
    println!("offers for each create: {:.2}", share(offers, creates));
    println!("creates that first copy a snapshot: {:.3}", share(snapshot_copies, creates));
    println!("forks that spill: {:.3}", share(spills, forks));
    println!("starts on a full node: {:.5}", share(crowded, creates + forks));
    println!("the fullest node against the mean: {imbalance:.2}");
    assert!(share(crowded, creates + forks) < 0.01);
    assert!(imbalance < 1.6);

    let all: Vec<_> = (0..fleet.sandboxes.len() as u32).collect();
    let (questions, _) = fleet.search(&all);
    println!("questions to find a sandbox: {questions:.2}");
    assert!(questions < 1.0 + FEW as f64);

    // An upgrade drains each node in turn, and it comes back empty.
    let upgraded = nodes / 20;
    let mut moved = Vec::new();
    let mut worst = 0.0_f64;
    for node in 0..upgraded {
        moved.extend_from_slice(&fleet.nodes[node].sandboxes);
        let (most, count) = fleet.drain(node);
        worst = worst.max(share(most as u64 * nodes as u64, count as u64));
        fleet.reopen(node);
    }
    let (questions, everywhere) = fleet.search(&moved);
    println!(
        "{upgraded} drains: {} moves, of which a node gets at most {worst:.1} times its share",
        moved.len()
    );
    println!(
        "questions to find a moved sandbox: {questions:.2}; {everywhere:.4} of searches ask all"
    );
    assert!(worst < 4.0);
    assert!(everywhere < 0.01);

    let held: usize = fleet.nodes.iter().map(|node| node.sandboxes.len()).sum();
    assert_eq!(held, fleet.sandboxes.len());
    assert_eq!(fleet.nodes.iter().map(|node| node.running).sum::<usize>(), fleet.running.len());
}

#[test]
fn a_hundred_nodes_stay_even_and_their_sandboxes_can_be_found() {
    simulate(100, 100_000);
}

#[test]
#[ignore = "slow"]
fn a_thousand_nodes_hold_ten_million_sandboxes() {
    simulate(1000, 10_000_000);
}
