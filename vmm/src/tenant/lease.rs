//! Leases: sandboxes that last only as long as their owner.

use std::sync::Arc;

use coppice_api::LeaseId;

use super::Tenant;
use crate::table::SandboxTable;

/// Dropping it deletes the sandboxes that were made [under it](crate::Options::lease), and lets go
/// of the [checkpoints](crate::Tags::lease) that it holds.
pub struct Lease {
    table: Arc<SandboxTable>,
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
        self.table.end_lease(self.id);
    }
}

impl Tenant {
    /// A new lease, with nothing under it.
    pub fn lease(&self) -> Lease {
        let id = LeaseId::random();
        self.services.catalog.lock().leases.entry(id).or_default();
        Lease { table: self.table.clone(), id }
    }
}
