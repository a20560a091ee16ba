//! Every sandbox and snapshot of a tenant, by id and by name, within their limits. It knows a
//! sandbox only as an id, and nothing that holds its lock does any I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{
    Error, ErrorKind, LeaseId, Numbering, Result, SandboxId, SnapshotId, VolumeMount,
};
use coppice_snapshot::{Cursor, Lifetime, Node, Place, Tree};
use coppice_store::{Receipt, SnapshotHandle, SnapshotRecord, time_left};

use crate::config::Limits;
use crate::holders::Holders;
use crate::leases::Leases;
use crate::tags::Tags;

/// How many snapshots an error lists, if a name is ambiguous.
const MOST_LISTED: usize = 10;

/// A node of the tree.
pub struct Entry {
    pub handle: Arc<SnapshotHandle>,
    pub labels: BTreeMap<String, String>,
    pub expiry: Option<Instant>,
    /// The lease that it was taken under.
    pub lease: Option<LeaseId>,
    /// It is an image's golden snapshot.
    pub golden: bool,
    pub durable: bool,
    /// It may have a record in the store.
    pub receipt: Option<Receipt>,
}

impl Entry {
    pub fn new(handle: Arc<SnapshotHandle>, tags: &Tags) -> Self {
        let labels = tags.labels.clone();
        let expiry = tags.expiry();
        Self {
            handle,
            labels,
            expiry,
            lease: tags.lease,
            golden: false,
            durable: false,
            receipt: None,
        }
    }

    /// As a record has it, but not durable.
    pub fn of_record(handle: Arc<SnapshotHandle>, record: &SnapshotRecord) -> Self {
        let tags = Tags {
            name: None,
            labels: record.labels.clone(),
            ttl: time_left(record.expires_ms),
            lease: record.lease,
        };
        Self { golden: record.golden, ..Self::new(handle, &tags) }
    }
}

/// What the catalog knows of a sandbox.
pub struct Member {
    pub id: SandboxId,
    pub name: Option<String>,
    /// The lease that it ends with.
    pub lease: Option<LeaseId>,
    pub expiry: Option<Instant>,
    pub volumes: Arc<[VolumeMount]>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expiring {
    Sandbox(SandboxId),
    Snapshot(SnapshotId),
}

pub struct Catalog {
    pub tree: Tree<Entry>,
    pub numbering: Numbering,
    /// By id and name, what the store has but cannot give back, and why.
    pub damaged: HashMap<String, String>,
    /// Those of them, by id, whose records cannot be read, so that their names are unknown.
    pub unreadable: BTreeMap<String, String>,
    pub leases: Leases,
    pub holders: Holders,
    /// May list what has already gone.
    pub goldens: BTreeSet<SnapshotId>,
    /// With the order in which they were added.
    sandboxes: HashMap<SandboxId, (u64, Member)>,
    names: HashMap<String, SandboxId>,
    added: u64,
    /// May list what has already gone.
    expiries: BTreeSet<(Instant, Expiring)>,
    /// The sandboxes whose records are out of date, and since when, if there is a store.
    changed: Option<HashMap<SandboxId, Instant>>,
    /// Nodes that may outlast the sandboxes that would be written with them, oldest first.
    new_nodes: VecDeque<(Instant, SnapshotId)>,
    limits: Limits,
}

impl Catalog {
    pub fn new(limits: Limits, has_store: bool, numbering: Numbering) -> Self {
        Self {
            tree: Tree::new(numbering),
            numbering,
            damaged: HashMap::new(),
            unreadable: BTreeMap::new(),
            leases: Leases::default(),
            holders: Holders::default(),
            goldens: BTreeSet::new(),
            sandboxes: HashMap::new(),
            names: HashMap::new(),
            added: 0,
            expiries: BTreeSet::new(),
            changed: has_store.then(HashMap::new),
            new_nodes: VecDeque::new(),
            limits,
        }
    }

    pub fn find_sandbox(&self, id_or_name: &str) -> Result<SandboxId> {
        let id = id_or_name.parse().ok().or_else(|| self.names.get(id_or_name).copied());
        let id = id.filter(|id| self.sandboxes.contains_key(id));
        id.ok_or_else(|| self.missing("sandbox", id_or_name))
    }

    pub fn member(&self, id: SandboxId) -> Option<&Member> {
        self.sandboxes.get(&id).map(|(_, member)| member)
    }

    pub fn lease_of(&self, id: SandboxId) -> Option<LeaseId> {
        self.member(id)?.lease
    }

    /// Has the sandbox written before long.
    pub fn note_change(&mut self, id: SandboxId) {
        if let Some(changed) = &mut self.changed {
            changed.entry(id).or_insert_with(Instant::now);
        }
    }

    pub fn take_changes(&mut self) -> HashMap<SandboxId, Instant> {
        self.changed.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Has the node written before long.
    pub fn note_new_node(&mut self, id: SnapshotId) {
        self.new_nodes.extend(self.changed.is_some().then(|| (Instant::now(), id)));
    }

    /// Takes those that were noted at least `delay` ago.
    pub fn take_new_nodes(&mut self, delay: Duration) -> Vec<SnapshotId> {
        let ripe = self.new_nodes.partition_point(|(since, _)| since.elapsed() >= delay);
        self.new_nodes.drain(..ripe).map(|(_, id)| id).collect()
    }

    pub fn sandbox_order(&self, id: SandboxId) -> Option<u64> {
        self.sandboxes.get(&id).map(|(order, _)| *order)
    }

    /// When something of this order was made, if orders are times.
    pub fn created_us(&self, order: u64) -> Option<u64> {
        self.numbering.0.map(|_| order)
    }

    pub fn missing(&self, thing: &str, id_or_name: &str) -> Error {
        if let Some(why) = self.damaged.get(id_or_name) {
            return ErrorKind::Host.because(why);
        }
        let error = Error::missing(thing, id_or_name);
        let prefix = if thing == "sandbox" { SandboxId::PREFIX } else { SnapshotId::PREFIX };
        match self.unreadable.iter().find(|(id, _)| id.starts_with(prefix)) {
            Some((id, why)) if !id_or_name.starts_with(prefix) => ErrorKind::NotFound.because(
                format_args!("{error}, unless that is {id}, whose record is damaged: {why}"),
            ),
            _ => error,
        }
    }

    /// Oldest first.
    pub fn sandboxes(&self) -> Vec<SandboxId> {
        let mut all: Vec<_> = self.sandboxes.values().collect();
        all.sort_unstable_by_key(|(order, _)| *order);
        all.into_iter().map(|(_, member)| member.id).collect()
    }

    pub fn snapshot(
        &self,
        id_or_name: &str,
        asker: Option<SandboxId>,
    ) -> Result<(SnapshotId, Arc<SnapshotHandle>)> {
        self.node(id_or_name, asker).map(|(id, node)| (id, node.value.handle.clone()))
    }

    /// The node that an id or a name means to `asker`.
    pub fn node(
        &self,
        id_or_name: &str,
        asker: Option<SandboxId>,
    ) -> Result<(SnapshotId, &Node<Entry>)> {
        let ids =
            id_or_name.parse().map_or_else(|_| self.tree.named(id_or_name, asker), |id| vec![id]);
        if ids.len() > 1 {
            return Err(self.ambiguous(id_or_name, &ids));
        }
        let found = ids.first().and_then(|&id| Some((id, self.tree.get(id)?)));
        found.ok_or_else(|| self.missing("snapshot", id_or_name))
    }

    fn ambiguous(&self, name: &str, ids: &[SnapshotId]) -> Error {
        let describe = |&id: &SnapshotId| {
            let Some(owner) = self.tree.get(id).and_then(Node::owner) else {
                return id.to_string();
            };
            let name = self.member(owner).and_then(|member| member.name.clone());
            format!("{id} (of {})", name.unwrap_or_else(|| owner.to_string()))
        };
        let listed: Vec<_> = ids.iter().take(MOST_LISTED).map(describe).collect();
        let more = if ids.len() > MOST_LISTED { ", and more" } else { "" };
        ErrorKind::Conflict.because(format_args!(
            "{} snapshots are named {name:?}, so give an id: {}{more}",
            ids.len(),
            listed.join(", ")
        ))
    }

    pub fn check_sandboxes_fit(&self, more: usize) -> Result<()> {
        check_count("sandboxes", self.sandboxes.len(), more, self.limits.max_sandboxes)
    }

    /// A snapshot with no `owner` can be found only by a name that no other has.
    pub fn check_snapshot_fits(&self, owner: Option<SandboxId>, tags: &Tags) -> Result<()> {
        let is_taken = |name: &&str| match owner {
            Some(_) => self.tree.owns_name(owner, name),
            None => !self.tree.named(name, None).is_empty(),
        };
        if let Some(name) = tags.name.as_deref().filter(is_taken) {
            return Err(taken("snapshot", name));
        }
        self.leases.check(tags.lease)?;
        check_count("snapshots", self.tree.count(), 1, self.limits.max_snapshots)
    }

    /// Fails unless all of these can be added.
    pub fn check_new_sandboxes(&self, members: &[Member]) -> Result<()> {
        self.check_sandboxes_fit(members.len())?;
        let mut new = BTreeSet::new();
        for member in members {
            self.leases.check(member.lease)?;
            for volume in member.volumes.iter() {
                self.holders.check(&volume.name, volume.read_only)?;
            }
            if let Some(name) = &member.name
                && (self.names.contains_key(name) || !new.insert(name))
            {
                return Err(taken("sandbox", name));
            }
        }
        Ok(())
    }

    /// Adds a sandbox that has passed [`Self::check_new_sandboxes`].
    pub fn add_sandbox(&mut self, member: Member, at: Option<SnapshotId>) {
        let id = member.id;
        self.put_sandbox(member, self.numbering.order_after(self.added), Cursor::default());
        if let Some(snapshot) = at {
            self.tree.stand(id, snapshot);
        }
        self.note_change(id);
    }

    /// Adds a sandbox whatever the limit. If its name is taken, it is found only by id.
    pub fn put_sandbox(&mut self, member: Member, order: u64, cursor: Cursor) {
        let Member { id, expiry, .. } = member;
        self.added = self.added.max(order);
        if let Some(lease) = member.lease {
            self.leases.enter(lease);
            self.leases.sandboxes(lease).into_iter().for_each(|leased| leased.extend([id]));
        }
        if let Some(name) = &member.name {
            self.names.entry(name.clone()).or_insert(id);
        }
        self.holders.add(id, &member.volumes);
        self.sandboxes.insert(id, (order, member));
        self.expire(expiry, Expiring::Sandbox(id));
        self.tree.put_back(id, cursor);
    }

    /// Adds a child of the node that `under` stands on.
    pub fn add_snapshot(
        &mut self,
        under: SandboxId,
        handle: Arc<SnapshotHandle>,
        tags: &Tags,
    ) -> Result<SnapshotId> {
        self.check_snapshot_fits(Some(under), tags)?;
        let entry = Entry::new(handle, tags);
        let expiry = entry.expiry;
        let lifetime = tags.name.clone().map_or(Lifetime::Held, Lifetime::Named);
        let id = self.tree.insert(Some(under), lifetime, entry);
        let id = id.map_err(|_| taken("snapshot", tags.name.as_deref().unwrap_or_default()))?;
        if let Some(lease) = tags.lease {
            self.tree.lease(lease, id);
        }
        self.expire(expiry, Expiring::Snapshot(id));
        Ok(id)
    }

    /// Adds a node whatever the budget, unless its id is taken. If its name is, it has none.
    pub fn put_snapshot(&mut self, place: Place, lifetime: Lifetime, entry: Entry) -> SnapshotId {
        let Entry { expiry, lease, golden, .. } = entry;
        if let Err(entry) = self.tree.insert_at(place, lifetime, entry) {
            let _ = self.tree.insert_at(place, Lifetime::Pinned, entry);
        }
        if let Some(lease) = lease {
            self.leases.enter(lease);
            self.tree.lease(lease, place.id);
        }
        self.goldens.extend(golden.then_some(place.id));
        self.expire(expiry, Expiring::Snapshot(place.id));
        place.id
    }

    /// Returns the snapshots that this frees, to be dropped outside the lock.
    pub fn remove_sandbox(&mut self, id: SandboxId) -> Vec<Entry> {
        let _ = self.release(id);
        if let Some((_, Member { name, volumes, .. })) = self.sandboxes.remove(&id) {
            self.holders.remove(id, &volumes);
            if let Some(name) = name.filter(|name| self.names.get(name) == Some(&id)) {
                self.names.remove(&name);
            }
        }
        self.tree.leave(id)
    }

    /// Returns the snapshot, to be dropped outside the lock.
    pub fn remove_snapshot(&mut self, id: SnapshotId) -> Option<Entry> {
        let displaced: Vec<_> = self.tree.get(id).into_iter().flat_map(Node::standing).collect();
        displaced.into_iter().for_each(|sandbox| self.note_change(sandbox));
        self.tree.remove(id)
    }

    /// Takes a sandbox out of its lease, unless it is too late for that.
    pub fn release(&mut self, id: SandboxId) -> Result<()> {
        let Some((_, member)) = self.sandboxes.get_mut(&id) else { return Ok(()) };
        let Some(lease) = member.lease else { return Ok(()) };
        self.leases.sandboxes(lease)?.remove(&id);
        member.lease = None;
        Ok(())
    }

    pub fn set_expiry(&mut self, id: SandboxId, expiry: Option<Instant>) {
        let Some((_, member)) = self.sandboxes.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(&mut member.expiry, expiry) {
            self.expiries.remove(&(old, Expiring::Sandbox(id)));
        }
        self.expire(expiry, Expiring::Sandbox(id));
    }

    /// Takes one thing whose time is up.
    pub fn next_expired(&mut self) -> Option<Expiring> {
        self.expiries.first().filter(|(when, _)| *when <= Instant::now())?;
        self.expiries.pop_first().map(|(_, thing)| thing)
    }

    fn expire(&mut self, when: Option<Instant>, thing: Expiring) {
        let Some(when) = when else { return };
        self.expiries.insert((when, thing));
        if self.expiries.len() > 2 * (self.sandboxes.len() + self.tree.count()) {
            self.expiries.retain(|(_, thing)| match *thing {
                Expiring::Sandbox(id) => self.sandboxes.contains_key(&id),
                Expiring::Snapshot(id) => self.tree.get(id).is_some(),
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

fn taken(thing: &str, name: &str) -> Error {
    ErrorKind::Conflict.because(format_args!("there is already a {thing} named {name:?}"))
}
