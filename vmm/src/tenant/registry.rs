//! Every sandbox and snapshot of a tenant, by id and by name, within their budgets.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use coppice_snapshot::{Hold, Lifetime, SandboxId, SnapshotId, Tree};

use super::Limits;
use crate::error::{Error, ErrorKind, Result};
use crate::sandbox::{Core, Tags};
use crate::snapshot::Snapshot;

/// A node of the tree.
pub struct Entry {
    pub snapshot: Arc<Snapshot>,
    pub labels: BTreeMap<String, String>,
    pub expiry: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mortal {
    Sandbox(SandboxId),
    Snapshot(SnapshotId),
}

pub struct Registry {
    pub tree: Tree<Entry>,
    /// With the order in which they were added.
    sandboxes: HashMap<SandboxId, (u64, Arc<Core>)>,
    names: HashMap<String, SandboxId>,
    added: u64,
    /// May list what has already gone.
    expiries: BTreeSet<(Instant, Mortal)>,
    limits: Limits,
}

impl Registry {
    pub fn new(limits: Limits) -> Self {
        let (tree, sandboxes, names, expiries) = Default::default();
        Self { tree, sandboxes, names, added: 0, expiries, limits }
    }

    pub fn sandbox(&self, id_or_name: &str) -> Result<Arc<Core>> {
        let id = id_or_name.parse().ok().or_else(|| self.names.get(id_or_name).copied());
        id.and_then(|id| self.sandbox_by_id(id)).ok_or_else(|| missing("sandbox", id_or_name))
    }

    pub fn sandbox_by_id(&self, id: SandboxId) -> Option<Arc<Core>> {
        self.sandboxes.get(&id).map(|(_, core)| core.clone())
    }

    /// Oldest first.
    pub fn sandboxes(&self) -> Vec<Arc<Core>> {
        let mut all: Vec<_> = self.sandboxes.values().collect();
        all.sort_unstable_by_key(|(order, _)| *order);
        all.into_iter().map(|(_, core)| core.clone()).collect()
    }

    pub fn snapshot(&self, id_or_name: &str) -> Result<(SnapshotId, Arc<Snapshot>)> {
        let (id, node) =
            self.tree.find(id_or_name).ok_or_else(|| missing("snapshot", id_or_name))?;
        Ok((id, node.value.snapshot.clone()))
    }

    pub fn check_sandboxes_fit(&self, more: usize) -> Result<()> {
        check_count("sandboxes", self.sandboxes.len(), more, self.limits.max_sandboxes)
    }

    pub fn check_snapshot_fits(&self, tags: &Tags) -> Result<()> {
        if let Some(name) = tags.name.as_deref().filter(|name| self.tree.find(name).is_some()) {
            return Err(taken("snapshot", name));
        }
        check_count("snapshots", self.tree.count(), 1, self.limits.max_snapshots)
    }

    /// Fails unless all of these can be added.
    pub fn check_new_sandboxes<'a>(
        &self,
        cores: impl ExactSizeIterator<Item = &'a Arc<Core>>,
    ) -> Result<()> {
        self.check_sandboxes_fit(cores.len())?;
        let mut new = BTreeSet::new();
        let mut names = cores.filter_map(|core| core.tags.name.as_deref());
        let clash = names.find(|&name| self.names.contains_key(name) || !new.insert(name));
        clash.map_or(Ok(()), |name| Err(taken("sandbox", name)))
    }

    /// Adds a sandbox that has passed [`Self::check_new_sandboxes`].
    pub fn add_sandbox(&mut self, core: &Arc<Core>, at: Option<SnapshotId>) {
        self.added += 1;
        self.sandboxes.insert(core.id, (self.added, core.clone()));
        self.names.extend(core.tags.name.clone().map(|name| (name, core.id)));
        self.expire(core.expiry, Mortal::Sandbox(core.id));
        if let Some(id) = at {
            self.tree.stand(core.id, id, Hold::ForLife);
        }
    }

    /// Adds a child of the node that `under` stands on, or else a root that stays until deleted.
    pub fn add_snapshot(
        &mut self,
        under: Option<SandboxId>,
        snapshot: Arc<Snapshot>,
        tags: Tags,
    ) -> Result<SnapshotId> {
        self.check_snapshot_fits(&tags)?;
        let unnamed = if under.is_some() { Lifetime::Held } else { Lifetime::Pinned };
        let expiry = tags.expiry();
        let entry = Entry { snapshot, labels: tags.labels, expiry };
        let id = self.tree.insert(under, tags.name.clone().map_or(unnamed, Lifetime::Named), entry);
        let id = id.map_err(|_| taken("snapshot", &tags.name.unwrap_or_default()))?;
        self.expire(expiry, Mortal::Snapshot(id));
        Ok(id)
    }

    /// Returns the snapshots that this frees, to be dropped outside the lock.
    pub fn remove_sandbox(&mut self, core: &Core) -> Vec<Entry> {
        if let (Some(_), Some(name)) = (self.sandboxes.remove(&core.id), &core.tags.name) {
            self.names.remove(name);
        }
        self.tree.leave(core.id)
    }

    /// Takes one thing whose time is up.
    pub fn next_expired(&mut self) -> Option<Mortal> {
        self.expiries.first().filter(|(when, _)| *when <= Instant::now())?;
        self.expiries.pop_first().map(|(_, mortal)| mortal)
    }

    fn expire(&mut self, when: Option<Instant>, mortal: Mortal) {
        let Some(when) = when else { return };
        self.expiries.insert((when, mortal));
        if self.expiries.len() > 2 * (self.sandboxes.len() + self.tree.count()) {
            self.expiries.retain(|(_, mortal)| match *mortal {
                Mortal::Sandbox(id) => self.sandboxes.contains_key(&id),
                Mortal::Snapshot(id) => self.tree.get(id).is_some(),
            });
        }
    }
}

fn check_count(things: &str, present: usize, more: usize, limit: usize) -> Result<()> {
    if present.saturating_add(more) <= limit {
        return Ok(());
    }
    Err(ErrorKind::OverBudget.because(format_args!(
        "the budget of {limit} {things} has no room for {more} more beside the {present} there are; \
         delete some, or raise it"
    )))
}

pub fn missing(thing: &str, id_or_name: &str) -> Error {
    ErrorKind::NotFound.because(format_args!("there is no {thing} {id_or_name:?}"))
}

fn taken(thing: &str, name: &str) -> Error {
    ErrorKind::Conflict.because(format_args!("there is already a {thing} named {name:?}"))
}
