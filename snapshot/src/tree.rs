//! The tree: which snapshots there are, who stands where, and when a snapshot goes.
//!
//! Parentage is only bookkeeping. A node's contents share pages through their own indexes, so any
//! node can go at any time, and nothing here recurses.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use coppice_api::{LeaseId, Numbering, SandboxId, SnapshotId};

/// How long a node stays.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lifetime {
    /// While a sandbox or a lease holds it.
    Held,
    /// Until it is removed.
    Pinned,
    /// Until it is removed, and under this name.
    Named(String),
}

/// A snapshot in the tree.
pub struct Node<T> {
    /// What the snapshot is.
    pub value: T,
    parent: Parent,
    lifetime: Lifetime,
    order: u64,
    owner: Option<SandboxId>,
    leased: bool,
    children: Brood,
    standing: BTreeSet<SandboxId>,
    keepers: BTreeSet<SandboxId>,
}

/// Siblings share one, so that they can all pass to another parent in one step.
type Parent = Arc<Mutex<Option<SnapshotId>>>;

/// A node's children, and what they know of it.
#[derive(Default)]
struct Brood {
    ids: BTreeSet<SnapshotId>,
    parent: Parent,
}

impl<T> Node<T> {
    /// Its nearest ancestor that is still there.
    pub fn parent(&self) -> Option<SnapshotId> {
        *self.parent.lock()
    }

    /// When it was added, relative to the others.
    pub fn order(&self) -> u64 {
        self.order
    }

    /// The sandbox that took it, among whose names its own is.
    pub fn owner(&self) -> Option<SandboxId> {
        self.owner
    }

    /// How long it stays.
    pub fn lifetime(&self) -> &Lifetime {
        &self.lifetime
    }

    /// Whether it has children.
    pub fn has_children(&self) -> bool {
        !self.children.ids.is_empty()
    }

    /// The sandboxes that stand on it.
    pub fn standing(&self) -> impl Iterator<Item = SandboxId> {
        self.standing.iter().copied()
    }

    /// Whether a sandbox or a lease holds it.
    pub fn is_held(&self) -> bool {
        self.leased || !self.standing.is_empty() || !self.keepers.is_empty()
    }

    /// Its name.
    pub fn name(&self) -> Option<&str> {
        match &self.lifetime {
            Lifetime::Named(name) => Some(name),
            Lifetime::Held | Lifetime::Pinned => None,
        }
    }
}

/// Where a node is in the tree.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Place {
    /// Its id.
    pub id: SnapshotId,
    /// Its parent.
    pub parent: Option<SnapshotId>,
    /// Higher for later nodes, so always above its parent's.
    pub order: u64,
    /// The sandbox that took it.
    #[serde(default)]
    pub owner: Option<SandboxId>,
}

/// Where a sandbox is on the tree.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cursor {
    /// The node that it stands on, or the nearest ancestor of that which is still there.
    pub at: Option<SnapshotId>,
    /// Its own node was removed, and `at` is an ancestor.
    displaced: bool,
    kept: BTreeSet<SnapshotId>,
}

impl Cursor {
    /// Every node that it holds.
    pub fn nodes(&self) -> impl Iterator<Item = SnapshotId> {
        self.kept.iter().copied().chain(self.at)
    }
}

/// Snapshots, and sandboxes as cursors on them.
///
/// Methods that free nodes return their values, so that the caller can drop them outside its lock.
pub struct Tree<T> {
    nodes: HashMap<SnapshotId, Node<T>>,
    /// The nodes with each name, by their owners.
    names: HashMap<String, BTreeMap<Option<SandboxId>, SnapshotId>>,
    leases: HashMap<LeaseId, BTreeSet<SnapshotId>>,
    cursors: HashMap<SandboxId, Cursor>,
    inserted: u64,
    numbering: Numbering,
}

impl<T> Default for Tree<T> {
    fn default() -> Self {
        Self::new(Numbering::default())
    }
}

impl<T> Tree<T> {
    /// An empty one.
    pub fn new(numbering: Numbering) -> Self {
        Self {
            nodes: HashMap::new(),
            names: HashMap::new(),
            leases: HashMap::new(),
            cursors: HashMap::new(),
            inserted: 0,
            numbering,
        }
    }

    /// How many nodes there are.
    pub fn count(&self) -> usize {
        self.nodes.len()
    }

    /// The node with this id.
    pub fn get(&self, id: SnapshotId) -> Option<&Node<T>> {
        self.nodes.get(&id)
    }

    /// Whether `owner` has a node of this name.
    pub fn owns_name(&self, owner: Option<SandboxId>, name: &str) -> bool {
        self.names.get(name).is_some_and(|owners| owners.contains_key(&owner))
    }

    /// The nodes that a name can mean.
    ///
    /// To a sandbox that is its own, or else the nearest that is above it in the tree, or whose
    /// owner took one that is. Otherwise it is every node of that name.
    pub fn named(&self, name: &str, asker: Option<SandboxId>) -> Vec<SnapshotId> {
        let Some(owners) = self.names.get(name) else { return Vec::new() };
        let inherited = |asker| {
            let at = self.cursors.get(&asker)?.at;
            let mut above = std::iter::successors(at, |&id| self.get(id)?.parent());
            above.find_map(|id| match self.get(id)? {
                node if node.name() == Some(name) => Some(id),
                node => owners.get(&Some(node.owner?)).copied(),
            })
        };
        let nearest = asker
            .filter(|_| owners.len() > 1)
            .and_then(|asker| owners.get(&Some(asker)).copied().or_else(|| inherited(asker)));
        nearest.map_or_else(|| owners.values().copied().collect(), |id| vec![id])
    }

    /// Every node, oldest first.
    pub fn nodes(&self) -> Vec<(SnapshotId, &Node<T>)> {
        let mut nodes: Vec<_> = self.nodes.iter().map(|(&id, node)| (id, node)).collect();
        nodes.sort_unstable_by_key(|(_, node)| node.order);
        nodes
    }

    /// The node that the sandbox stands on, unless that has been removed.
    pub fn position(&self, sandbox: SandboxId) -> Option<SnapshotId> {
        self.cursors.get(&sandbox).filter(|cursor| !cursor.displaced)?.at
    }

    /// Adds a node, as a child of the one that `under` stands on. Gives the value back if that
    /// owns the name. The caller must have a sandbox [stand](Self::stand) on a [`Lifetime::Held`] node.
    pub fn insert(
        &mut self,
        under: Option<SandboxId>,
        lifetime: Lifetime,
        value: T,
    ) -> Result<SnapshotId, T> {
        let parent = under.and_then(|sandbox| self.cursors.get(&sandbox)?.at);
        self.insert_at(
            Place { id: self.numbering.snapshot_id(), parent, order: 0, owner: under },
            lifetime,
            value,
        )
    }

    /// Adds a node that had this place in an earlier tree, or a new one if its `order` is 0. A
    /// parent that is not here is no parent. Gives the value back if the name or id is taken.
    pub fn insert_at(
        &mut self,
        Place { id, parent, order, owner }: Place,
        lifetime: Lifetime,
        value: T,
    ) -> Result<SnapshotId, T> {
        if self.nodes.contains_key(&id) {
            return Err(value);
        }
        if let Lifetime::Named(name) = &lifetime {
            if self.owns_name(owner, name) {
                return Err(value);
            }
            self.names.entry(name.clone()).or_default().insert(owner, id);
        }
        let parent = self.node_mut(parent).map_or_else(Parent::default, |parent| {
            parent.children.ids.insert(id);
            parent.children.parent.clone()
        });
        let order = if order == 0 { self.numbering.order_after(self.inserted) } else { order };
        self.inserted = self.inserted.max(order);
        let node = Node {
            value,
            parent,
            lifetime,
            order,
            owner,
            leased: false,
            children: Brood { ids: BTreeSet::new(), parent: Arc::new(Some(id).into()) },
            standing: BTreeSet::new(),
            keepers: BTreeSet::new(),
        };
        self.nodes.insert(id, node);
        Ok(id)
    }

    /// Makes a node stay until it is removed.
    pub fn pin(&mut self, id: SnapshotId) {
        if let Some(node) = self.nodes.get_mut(&id).filter(|node| node.lifetime == Lifetime::Held) {
            node.lifetime = Lifetime::Pinned;
        }
    }

    /// The value of the node with this id.
    pub fn value_mut(&mut self, id: SnapshotId) -> Option<&mut T> {
        self.nodes.get_mut(&id).map(|node| &mut node.value)
    }

    /// Where the sandbox stands, and what it holds.
    pub fn cursor(&self, sandbox: SandboxId) -> Cursor {
        self.cursors.get(&sandbox).cloned().unwrap_or_default()
    }

    /// Puts back a sandbox as it was in an earlier tree, as far as its nodes are still here.
    pub fn put_back(&mut self, sandbox: SandboxId, Cursor { at, displaced, mut kept }: Cursor) {
        kept.retain(|id| self.nodes.get_mut(id).map(|node| node.keepers.insert(sandbox)).is_some());
        let at = at.filter(|id| {
            self.nodes.get_mut(id).map(|node| node.standing.insert(sandbox)).is_some()
        });
        self.cursors.insert(sandbox, Cursor { at, displaced, kept });
    }

    /// Moves the sandbox to a node, which it then holds for life, and frees the one that it left if
    /// nothing holds that. If the node has just been removed, the sandbox is displaced as if it had
    /// got there first.
    pub fn stand(&mut self, sandbox: SandboxId, id: SnapshotId) -> Option<T> {
        self.keep(sandbox, id);
        let cursor = self.cursors.entry(sandbox).or_default();
        cursor.displaced = !self.nodes.contains_key(&id);
        self.nodes.get_mut(&id)?.standing.insert(sandbox);
        let left = cursor.at.replace(id).filter(|&left| left != id)?;
        self.nodes.get_mut(&left)?.standing.remove(&sandbox);
        self.collect(left)
    }

    /// Has the sandbox hold a node for life, without moving there.
    pub fn keep(&mut self, sandbox: SandboxId, id: SnapshotId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.keepers.insert(sandbox);
            self.cursors.entry(sandbox).or_default().kept.insert(id);
        }
    }

    /// Has a lease hold a node that no other lease does.
    pub fn lease(&mut self, lease: LeaseId, id: SnapshotId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.leased = true;
            let held = self.leases.entry(lease).or_default();
            held.insert(id);
            if held.len() > 2 * self.nodes.len() {
                held.retain(|id| self.nodes.contains_key(id));
            }
        }
    }

    /// Forgets the lease, and frees the nodes that only it held.
    pub fn end_lease(&mut self, lease: LeaseId) -> Vec<T> {
        let held = self.leases.remove(&lease).unwrap_or_default();
        let release = |id| {
            self.nodes.get_mut(&id)?.leased = false;
            self.collect(id)
        };
        held.into_iter().filter_map(release).collect()
    }

    /// Forgets the sandbox, and frees the nodes that only it held.
    pub fn leave(&mut self, sandbox: SandboxId) -> Vec<T> {
        let Some(Cursor { at, mut kept, .. }) = self.cursors.remove(&sandbox) else {
            return Vec::new();
        };
        kept.extend(at);
        let release = |id| {
            let node = self.nodes.get_mut(&id)?;
            node.standing.remove(&sandbox);
            node.keepers.remove(&sandbox);
            self.collect(id)
        };
        kept.into_iter().filter_map(release).collect()
    }

    /// Removes a node, whoever holds it. Its children, and the sandboxes on it, pass to its parent.
    pub fn remove(&mut self, id: SnapshotId) -> Option<T> {
        let node = self.nodes.remove(&id)?;
        if let Some(name) = node.name()
            && let Some(owners) = self.names.get_mut(name)
        {
            owners.remove(&node.owner);
            if owners.is_empty() {
                self.names.remove(name);
            }
        }
        let above = node.parent();
        for sandbox in node.keepers.union(&node.standing) {
            if let Some(cursor) = self.cursors.get_mut(sandbox) {
                cursor.kept.remove(&id);
                if cursor.at == Some(id) {
                    cursor.at = above;
                    cursor.displaced = true;
                }
            }
        }
        let mut orphans = node.children;
        *orphans.parent.lock() = above;
        if let Some(parent) = self.node_mut(above) {
            parent.standing.extend(node.standing);
            parent.children.ids.remove(&id);
            // The fewer join the more, or cutting a trunk down from its top would be quadratic.
            if orphans.ids.len() > parent.children.ids.len() {
                std::mem::swap(&mut orphans, &mut parent.children);
            }
            parent.children.ids.extend(&orphans.ids);
            let shared = parent.children.parent.clone();
            for id in orphans.ids {
                self.nodes.entry(id).and_modify(|child| child.parent = shared.clone());
            }
        }
        Some(node.value)
    }

    fn collect(&mut self, id: SnapshotId) -> Option<T> {
        let node = self.nodes.get(&id)?;
        if node.is_held() || node.lifetime != Lifetime::Held {
            return None;
        }
        self.remove(id)
    }

    fn node_mut(&mut self, id: Option<SnapshotId>) -> Option<&mut Node<T>> {
        self.nodes.get_mut(&id?)
    }
}
