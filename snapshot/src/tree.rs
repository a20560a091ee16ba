//! The tree: which snapshots there are, who stands where, and when a snapshot goes.
//!
//! Parentage is only bookkeeping. A node's contents share pages through their own indexes, so any
//! node can go at any time, and nothing here recurses.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use serde::{Serialize, Serializer};

/// Text that is not an id.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("not an id")]
pub struct BadId;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u64);

        impl $name {
            /// What the text of every such id starts with.
            pub const PREFIX: &str = $prefix;

            /// A new id. They are random, so that those of different processes do not clash.
            pub fn random() -> Self {
                Self(RandomState::new().hash_one(()))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}{:016x}", $prefix, self.0)
            }
        }

        impl FromStr for $name {
            type Err = BadId;

            fn from_str(text: &str) -> Result<Self, BadId> {
                let digits = text.strip_prefix($prefix).filter(|digits| digits.len() == 16);
                u64::from_str_radix(digits.ok_or(BadId)?, 16).map(Self).map_err(|_| BadId)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
}

id!(
    /// A snapshot's id.
    SnapshotId,
    "sn-"
);
id!(
    /// A sandbox's id.
    SandboxId,
    "sb-"
);

/// How long a node stays.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// While a sandbox holds it.
    Held,
    /// Until it is removed.
    Pinned,
    /// Until it is removed, and under this name.
    Named(String),
}

/// How long a sandbox holds a node that it stands on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// Until it stands elsewhere.
    WhileThere,
    /// Until it leaves the tree.
    ForLife,
}

/// A snapshot in the tree.
pub struct Node<T> {
    /// What the snapshot is.
    pub value: T,
    parent: Option<SnapshotId>,
    lifetime: Lifetime,
    order: u64,
    children: BTreeSet<SnapshotId>,
    standing: BTreeSet<SandboxId>,
    keepers: BTreeSet<SandboxId>,
}

impl<T> Node<T> {
    /// Its nearest ancestor that is still there.
    pub fn parent(&self) -> Option<SnapshotId> {
        self.parent
    }

    /// Its name.
    pub fn name(&self) -> Option<&str> {
        match &self.lifetime {
            Lifetime::Named(name) => Some(name),
            Lifetime::Held | Lifetime::Pinned => None,
        }
    }
}

#[derive(Default)]
struct Cursor {
    at: Option<SnapshotId>,
    /// Its own node was removed, and `at` is an ancestor.
    displaced: bool,
    kept: BTreeSet<SnapshotId>,
}

/// Snapshots, and sandboxes as cursors on them.
///
/// Methods that free nodes return their values, so that the caller can drop them outside its lock.
pub struct Tree<T> {
    nodes: HashMap<SnapshotId, Node<T>>,
    names: HashMap<String, SnapshotId>,
    cursors: HashMap<SandboxId, Cursor>,
    inserted: u64,
}

impl<T> Default for Tree<T> {
    fn default() -> Self {
        Self { nodes: HashMap::new(), names: HashMap::new(), cursors: HashMap::new(), inserted: 0 }
    }
}

impl<T> Tree<T> {
    /// How many nodes there are.
    pub fn count(&self) -> usize {
        self.nodes.len()
    }

    /// The node with this id.
    pub fn get(&self, id: SnapshotId) -> Option<&Node<T>> {
        self.nodes.get(&id)
    }

    /// The node with this id or name.
    pub fn find(&self, id_or_name: &str) -> Option<(SnapshotId, &Node<T>)> {
        let id = id_or_name.parse().ok().or_else(|| self.names.get(id_or_name).copied())?;
        Some((id, self.get(id)?))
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

    /// Adds a node, as a child of the one that `under` stands on. Gives the value back if the name
    /// is taken. The caller must have a sandbox [stand](Self::stand) on a [`Lifetime::Held`] node.
    pub fn insert(
        &mut self,
        under: Option<SandboxId>,
        lifetime: Lifetime,
        value: T,
    ) -> Result<SnapshotId, T> {
        let id = SnapshotId::random();
        if let Lifetime::Named(name) = &lifetime {
            if self.names.contains_key(name) {
                return Err(value);
            }
            self.names.insert(name.clone(), id);
        }
        let parent = under.and_then(|sandbox| self.cursors.get(&sandbox)?.at);
        if let Some(parent) = self.node_mut(parent) {
            parent.children.insert(id);
        }
        self.inserted += 1;
        let (children, standing, keepers) = Default::default();
        let order = self.inserted;
        self.nodes.insert(id, Node { value, parent, lifetime, order, children, standing, keepers });
        Ok(id)
    }

    /// Moves the sandbox to a node, and frees the one that it left if nothing else holds that. If
    /// the node has just been removed, the sandbox is displaced as if it had got there first.
    pub fn stand(&mut self, sandbox: SandboxId, id: SnapshotId, hold: Hold) -> Option<T> {
        let cursor = self.cursors.entry(sandbox).or_default();
        cursor.displaced = !self.nodes.contains_key(&id);
        let node = self.nodes.get_mut(&id)?;
        node.standing.insert(sandbox);
        if hold == Hold::ForLife {
            node.keepers.insert(sandbox);
            cursor.kept.insert(id);
        }
        let left = cursor.at.replace(id).filter(|&left| left != id)?;
        self.nodes.get_mut(&left)?.standing.remove(&sandbox);
        self.collect(left)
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
        if let Some(name) = node.name() {
            self.names.remove(name);
        }
        for &child in &node.children {
            if let Some(child) = self.nodes.get_mut(&child) {
                child.parent = node.parent;
            }
        }
        for sandbox in node.keepers.union(&node.standing) {
            if let Some(cursor) = self.cursors.get_mut(sandbox) {
                cursor.kept.remove(&id);
                if cursor.at == Some(id) {
                    (cursor.at, cursor.displaced) = (node.parent, true);
                }
            }
        }
        if let Some(parent) = self.node_mut(node.parent) {
            parent.children.remove(&id);
            parent.children.extend(node.children);
            parent.standing.extend(node.standing);
        }
        Some(node.value)
    }

    fn collect(&mut self, id: SnapshotId) -> Option<T> {
        let node = self.nodes.get(&id)?;
        let held = !node.standing.is_empty() || !node.keepers.is_empty();
        if held || node.lifetime != Lifetime::Held {
            return None;
        }
        self.remove(id)
    }

    fn node_mut(&mut self, id: Option<SnapshotId>) -> Option<&mut Node<T>> {
        self.nodes.get_mut(&id?)
    }
}
