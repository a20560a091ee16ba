//! The tree, against a list that is searched and swept after every step.

use std::collections::BTreeSet;

use coppice_api::{LeaseId, SandboxId, SnapshotId};
use coppice_snapshot::{Lifetime, PageNumber, Tree};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::{Update, page, pages_in, pool, seeded, sparse};

const SANDBOXES: usize = 4;
const NAMES: &[&str] = &["a", "b", "c"];

#[derive(Clone, Debug)]
enum Step {
    /// With true, a lease holds it too.
    Insert(Lifetime, bool),
    EndLease,
    InsertRoot,
    /// These two pick from every node that there has ever been.
    Stand(Index),
    Remove(Index),
    Leave,
}

fn step() -> impl Strategy<Value = Step> {
    let lifetime = prop_oneof![
        4 => Just(Lifetime::Held),
        1 => Just(Lifetime::Pinned),
        2 => select(NAMES).prop_map(|name| Lifetime::Named(name.into())),
    ];
    prop_oneof![
        8 => (lifetime, any::<bool>()).prop_map(|(lifetime, leased)| Step::Insert(lifetime, leased)),
        1 => Just(Step::EndLease),
        1 => Just(Step::InsertRoot),
        6 => any::<Index>().prop_map(Step::Stand),
        4 => any::<Index>().prop_map(Step::Remove),
        2 => Just(Step::Leave),
    ]
}

/// A node's value is its place in the list, which it keeps for ever.
struct Node {
    id: SnapshotId,
    born_under: Option<usize>,
    lifetime: Lifetime,
    owner: Option<usize>,
    leased: bool,
    alive: bool,
}

#[derive(Default)]
struct Cursor {
    /// The last node that it reached, which may have gone since.
    reached: Option<usize>,
    /// It was then sent to one that had gone already.
    missed: bool,
    kept: BTreeSet<usize>,
}

#[derive(Default)]
struct Model {
    nodes: Vec<Node>,
    cursors: [Cursor; SANDBOXES],
}

impl Model {
    fn nearest_alive(&self, node: Option<usize>) -> Option<usize> {
        std::iter::successors(node, |&n| self.nodes[n].born_under).find(|&n| self.nodes[n].alive)
    }

    fn named(&self, name: &str) -> Vec<usize> {
        let wanted = Lifetime::Named(name.into());
        self.alive().into_iter().filter(|&n| self.nodes[n].lifetime == wanted).collect()
    }

    fn owned(&self, name: &str, owner: Option<usize>) -> Option<usize> {
        self.named(name).into_iter().find(|&n| self.nodes[n].owner == owner)
    }

    fn meant(&self, name: &str, asker: usize) -> BTreeSet<SnapshotId> {
        let all = self.named(name);
        let at = self.nearest_alive(self.cursors[asker].reached);
        let mut above =
            std::iter::successors(at, |&n| self.nearest_alive(self.nodes[n].born_under));
        let nearest = self
            .owned(name, Some(asker))
            .or_else(|| above.find_map(|n| self.owned(name, self.nodes[n].owner)));
        nearest.map_or(all, |n| vec![n]).into_iter().map(|n| self.nodes[n].id).collect()
    }

    fn stand(&mut self, sandbox: usize, node: usize) {
        let cursor = &mut self.cursors[sandbox];
        cursor.missed = !self.nodes[node].alive;
        if !cursor.missed {
            cursor.reached = Some(node);
            cursor.kept.insert(node);
        }
    }

    fn position(&self, sandbox: usize) -> Option<SnapshotId> {
        let cursor = &self.cursors[sandbox];
        let node = &self.nodes[cursor.reached?];
        (node.alive && !cursor.missed).then_some(node.id)
    }

    fn alive(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&n| self.nodes[n].alive).collect()
    }

    fn sweep(&mut self) {
        for n in self.alive() {
            let holds =
                |c: &Cursor| c.kept.contains(&n) || self.nearest_alive(c.reached) == Some(n);
            let is_held = self.nodes[n].leased || self.cursors.iter().any(holds);
            if self.nodes[n].lifetime == Lifetime::Held && !is_held {
                self.nodes[n].alive = false;
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn the_tree_keeps_exactly_the_nodes_that_are_named_pinned_or_held(
        steps in prop::collection::vec((0..SANDBOXES, step()), 1..80),
    ) {
        let ids = [(); SANDBOXES].map(|()| SandboxId::random());
        let lease = LeaseId::random();
        let mut tree = Tree::default();
        let mut model = Model::default();
        let mut freed = Vec::new();

        for (who, step) in steps {
            let sandbox = ids[who];
            let next = model.nodes.len();
            match step {
                Step::Insert(lifetime, leased) => {
                    let inserted = tree.insert(Some(sandbox), lifetime.clone(), next);
                    if matches!(&lifetime, Lifetime::Named(name) if model.owned(name, Some(who)).is_some()) {
                        prop_assert_eq!(inserted, Err(next));
                        continue;
                    }
                    let id = inserted.unwrap();
                    let born_under = model.cursors[who].reached;
                    model.nodes.push(Node { id, born_under, lifetime, owner: Some(who), leased, alive: true });
                    if leased {
                        tree.lease(lease, id);
                    }
                    freed.extend(tree.stand(sandbox, id));
                    model.stand(who, next);
                }
                Step::EndLease => {
                    freed.extend(tree.end_lease(lease));
                    model.nodes.iter_mut().for_each(|node| node.leased = false);
                }
                Step::InsertRoot => {
                    let lifetime = Lifetime::Pinned;
                    let id = tree.insert(None, lifetime.clone(), next).unwrap();
                    model.nodes.push(Node { id, born_under: None, lifetime, owner: None, leased: false, alive: true });
                }
                Step::Stand(..) | Step::Remove(_) if next == 0 => {}
                Step::Stand(node) => {
                    freed.extend(tree.stand(sandbox, node.get(&model.nodes).id));
                    model.stand(who, node.index(next));
                }
                Step::Remove(node) => {
                    freed.extend(tree.remove(node.get(&model.nodes).id));
                    node.get_mut(&mut model.nodes).alive = false;
                }
                Step::Leave => {
                    freed.extend(tree.leave(sandbox));
                    model.cursors[who] = Cursor::default();
                }
            }
            model.sweep();

            let found = tree.nodes().into_iter().map(|(id, node)| (id, node.value, node.parent()));
            let expected = model.alive().into_iter().map(|n| {
                let parent = model.nearest_alive(model.nodes[n].born_under);
                (model.nodes[n].id, n, parent.map(|parent| model.nodes[parent].id))
            });
            prop_assert_eq!(found.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
            freed.sort_unstable();
            let gone = (0..model.nodes.len()).filter(|&n| !model.nodes[n].alive);
            prop_assert_eq!(&freed, &gone.collect::<Vec<_>>());
            for (who, &sandbox) in ids.iter().enumerate() {
                prop_assert_eq!(tree.position(sandbox), model.position(who));
                for name in NAMES {
                    prop_assert_eq!(BTreeSet::from_iter(tree.named(name, Some(sandbox))), model.meant(name, who));
                    prop_assert_eq!(tree.named(name, None).len(), model.named(name).len());
                }
            }
            for node in &model.nodes {
                prop_assert_eq!(tree.get(node.id).is_some(), node.alive);
            }
        }
    }
}

#[test]
fn a_chain_100_000_deep_is_freed_on_a_small_stack() {
    const DEPTH: u32 = 100_000;
    let run = || {
        for leave_first in [false, true] {
            let pool = pool();
            let sandbox = SandboxId::random();
            let mut tree = Tree::default();
            let mut memory = sparse(2048, [], &pool);
            for depth in 0..DEPTH {
                // Zeros take no room, so only every hundredth step stores a page.
                let number = depth / 2 % 2048;
                let stamp = u32::from(depth % 100 == 0);
                memory.update(PageNumber(number), &page(stamp)).unwrap();
                let id = tree.insert(Some(sandbox), Lifetime::Held, memory.clone()).ok().unwrap();
                tree.stand(sandbox, id);
            }
            assert_eq!((tree.count(), pages_in(&pool)), (DEPTH as usize, DEPTH as usize / 100));
            if leave_first {
                assert_eq!(tree.leave(sandbox).len(), DEPTH as usize);
            }
            drop((tree, memory));
            assert_eq!(pool.bytes(), 0);
        }
    };
    std::thread::Builder::new().stack_size(128 << 10).spawn(run).unwrap().join().unwrap();
}
