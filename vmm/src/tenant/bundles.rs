//! What a fleet's node needs of a tenant.

use std::collections::BTreeSet;

use coppice_api::{Bundle, BundleRequest, Inventory, Result, UnbundleRequest};
use coppice_snapshot::Lifetime;

use super::Tenant;

impl Tenant {
    /// Lists all that it has, in brief.
    pub fn inventory(&self) -> Result<Inventory> {
        let origins = self.durability.store()?.origins();
        let mut inventory = Inventory { origins, ..Inventory::default() };
        for sandbox in self.table.all() {
            match sandbox.summary() {
                Some(now) if now.has_vm || sandbox.ephemeral => inventory.active.push(sandbox.id),
                Some(_) => inventory.resting.push(sandbox.id),
                None => {}
            }
        }
        let catalog = self.services.catalog.lock();
        let sandboxes = inventory.active.iter().chain(&inventory.resting);
        let mut leases: BTreeSet<_> = sandboxes.filter_map(|&id| catalog.lease_of(id)).collect();
        for (id, node) in catalog.tree.nodes().into_iter().filter(|(_, node)| !node.value.golden) {
            let lease = node.value.lease.filter(|&lease| catalog.leases.check(Some(lease)).is_ok());
            if *node.lifetime() != Lifetime::Held {
                inventory.lasting.push(id);
            } else if let Some(lease) = lease {
                inventory.leased.push(id);
                leases.insert(lease);
            }
        }
        Ok(Inventory { leases: leases.into_iter().collect(), ..inventory })
    }

    /// Puts a sandbox or a snapshot in a folder, from which another tenant can take it. It stays here too.
    pub fn bundle(&self, request: &BundleRequest) -> Result<Bundle> {
        self.services.check_open()?;
        self.durability.make_room();
        self.durability.bundle(request, &self.cancel)
    }

    /// Adds what a bundle has, with its ids, and durably. What is here already stays as it is.
    pub fn unbundle(&self, request: UnbundleRequest) -> Result<()> {
        self.services.check_open()?;
        self.durability.unbundle(request)
    }

    /// Gives a suspended sandbox a VM if there is room, and leaves any loss for its user to hear of.
    pub fn wake(&self, id_or_name: &str) -> Result<()> {
        self.durability.make_room();
        self.table.find(id_or_name)?.start_if_room(0).map(drop)
    }
}
