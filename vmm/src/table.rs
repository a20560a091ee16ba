//! A tenant's sandboxes. The catalog has their ids and names, and this the sandboxes themselves.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use coppice_api::{Error, LeaseId, Result, SandboxId, SnapshotId, bad_request};
use coppice_store::{FoundSandbox, SnapshotHandle};
use parking_lot::Mutex;

use crate::sandbox::{Options, Origin, Provenance, SandboxInner, Services};
use crate::tags::Tags;

pub struct SandboxTable {
    services: Arc<Services>,
    /// Held while a sandbox is entered in the catalog, so that whoever finds it there finds it here.
    sandboxes: Mutex<HashMap<SandboxId, Arc<SandboxInner>>>,
}

impl SandboxTable {
    pub fn new(services: Arc<Services>) -> Self {
        Self { services, sandboxes: Mutex::default() }
    }

    pub fn get(&self, id: SandboxId) -> Option<Arc<SandboxInner>> {
        self.sandboxes.lock().get(&id).cloned()
    }

    pub fn find(&self, id_or_name: &str) -> Result<Arc<SandboxInner>> {
        let id = self.services.catalog.lock().find_sandbox(id_or_name)?;
        self.get(id).ok_or_else(|| Error::missing("sandbox", id_or_name))
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<SandboxInner>> {
        let sandboxes = self.sandboxes.lock();
        let ids = self.services.catalog.lock().sandboxes();
        ids.iter().filter_map(|id| sandboxes.get(id).cloned()).collect()
    }

    /// Those that have a VM, or are about to.
    pub fn running(&self) -> Vec<Arc<SandboxInner>> {
        self.services.run_slots.occupants()
    }

    /// A sandbox that is in no catalog, so that nobody else can see it.
    pub fn unlisted(&self, options: Options, origin: Origin) -> Result<Arc<SandboxInner>> {
        let machine = match &origin {
            Origin::Boot(machine) => machine,
            Origin::Snapshot(handle) => &handle.machine,
        };
        self.services.network.check(options.network.as_ref(), machine)?;
        SandboxInner::new(&self.services, options, origin)
    }

    /// A new sandbox with no VM, which stands on the node `at`.
    pub fn add(
        &self,
        options: Options,
        origin: Origin,
        at: Option<SnapshotId>,
    ) -> Result<Arc<SandboxInner>> {
        let sandbox = self.unlisted(options, origin)?;
        let mut sandboxes = self.sandboxes.lock();
        let mut catalog = self.services.catalog.lock();
        self.services.check_open()?;
        catalog.check_new_sandboxes(&[sandbox.member()])?;
        catalog.add_sandbox(sandbox.member(), at);
        sandboxes.insert(sandbox.id, sandbox.clone());
        Ok(sandbox)
    }

    /// Adds a fork's snapshot and all its children, suspended, or nothing.
    pub fn add_fork(
        &self,
        parent: &SandboxInner,
        snapshot: &Arc<SnapshotHandle>,
        children: impl Iterator<Item = Options>,
    ) -> Result<(SnapshotId, Vec<Arc<SandboxInner>>)> {
        let make = |options: Options| {
            if !options.volumes.is_empty() || !options.mounts.is_empty() {
                return Err(bad_request(
                    "a fork has its parent's volumes and mounts, and no others",
                ));
            }
            let origin = Origin::Snapshot(snapshot.clone());
            SandboxInner::new(&self.services, parent.pass_settings_to(options), origin)
        };
        let children = children.map(make).collect::<Result<Vec<_>>>()?;
        let members: Vec<_> = children.iter().map(|child| child.member()).collect();
        let mut sandboxes = self.sandboxes.lock();
        let mut catalog = self.services.catalog.lock();
        self.services.check_open()?;
        catalog.check_new_sandboxes(&members)?;
        let id = catalog.add_snapshot(parent.id, snapshot.clone(), &Tags::default())?;
        for member in members {
            catalog.add_sandbox(member, Some(id));
        }
        sandboxes.extend(children.iter().map(|child| (child.id, child.clone())));
        Ok((id, children))
    }

    /// Adds a sandbox of the store or of a bundle, whatever the limits.
    pub fn recover(
        &self,
        found: FoundSandbox,
        provenance: Provenance,
    ) -> Result<Arc<SandboxInner>> {
        let order = found.record.order;
        let cursor = found.record.cursor.clone();
        let sandbox = SandboxInner::recover(&self.services, found, provenance)?;
        let mut sandboxes = self.sandboxes.lock();
        self.services.catalog.lock().put_sandbox(sandbox.member(), order, cursor);
        sandboxes.insert(sandbox.id, sandbox.clone());
        Ok(sandbox)
    }

    /// Deletes a sandbox, and leaves the store to catch up by itself. One that writes volumes is only
    /// retired, and is removed once those have been saved.
    pub fn delete(&self, sandbox: &SandboxInner) {
        match sandbox.written_volumes().next() {
            // If this fails, saving them meets the cause.
            Some(_) => drop(sandbox.retire()),
            None => self.remove(sandbox),
        }
    }

    /// The same, whatever it has written.
    pub fn remove(&self, sandbox: &SandboxInner) {
        sandbox.delete();
        let removed = self.sandboxes.lock().remove(&sandbox.id);
        drop(removed);
    }

    /// Ends a lease if that was its last holder. At a shutdown it is left for the next monitor.
    pub fn let_go(&self, lease: LeaseId, linger: Duration) {
        let mut catalog = self.services.catalog.lock();
        if self.services.check_open().is_ok()
            && let Some(sandboxes) = catalog.leases.let_go(lease, linger)
        {
            let freed = catalog.tree.end_lease(lease);
            drop(catalog);
            drop(freed);
            self.delete_all(sandboxes);
        }
    }

    /// Ends the leases that nobody has claimed in time, which for those from the store is `grace`.
    pub fn end_unclaimed_leases(&self, grace: Duration) {
        let mut catalog = self.services.catalog.lock();
        let ended = catalog.leases.end_unclaimed(grace);
        let freed: Vec<_> = ended.iter().map(|(lease, _)| catalog.tree.end_lease(*lease)).collect();
        drop(catalog);
        drop(freed);
        ended.into_iter().for_each(|(_, sandboxes)| self.delete_all(sandboxes));
    }

    fn delete_all(&self, ids: BTreeSet<SandboxId>) {
        for sandbox in ids.into_iter().filter_map(|id| self.get(id)) {
            self.delete(&sandbox);
        }
    }
}
