//! Leases: sandboxes that last only as long as their owner.

use std::sync::Arc;

use coppice_snapshot::LeaseId;

use super::{Shared, Tenant};
use crate::error::Result;
use crate::sandbox::Sandbox;

/// Dropping it deletes the sandboxes that were made [under it](crate::Options::lease), and lets go
/// of the [checkpoints](crate::Tags::lease) that it holds.
pub struct Lease {
    tenant: Arc<Shared>,
    id: LeaseId,
}

impl Lease {
    /// Its id.
    pub fn id(&self) -> LeaseId {
        self.id
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.tenant.end_lease(self.id);
    }
}

impl Tenant {
    /// A new lease, with nothing under it.
    pub fn lease(&self) -> Lease {
        let id = LeaseId::random();
        self.0.registry.lock().leases.entry(id).or_default();
        Lease { tenant: self.0.clone(), id }
    }
}

impl Shared {
    pub(super) fn end_lease(self: &Arc<Self>, lease: LeaseId) {
        let mut registry = self.registry.lock();
        let ids = registry.leases.remove(&lease).into_iter().flatten();
        let cores: Vec<_> = ids.filter_map(|id| registry.sandbox_by_id(id)).collect();
        let freed = registry.tree.end_lease(lease);
        drop((registry, freed));
        cores.into_iter().for_each(|inner| self.handle(inner).discard());
    }
}

impl Sandbox {
    /// Frees it from its lease, if it has one, so that it stays until it is deleted.
    pub fn detach(&self) -> Result<()> {
        self.tenant.registry.lock().release(&self.inner)?;
        self.tenant.persist_sandbox(self)
    }
}
