//! Leases: sandboxes that last only as long as their owner.

use std::sync::Arc;
use std::time::Duration;

use coppice_api::{LeaseId, Result};

use super::Tenant;
use crate::table::SandboxTable;

/// Dropping it deletes the sandboxes that were made [under it](crate::Options::lease), and lets go
/// of the [checkpoints](crate::Tags::lease) that it holds. But if the tenant ends first, its store
/// keeps them, and the next tenant waits for the lease to be [renewed](Tenant::renew_lease).
pub struct Lease {
    table: Arc<SandboxTable>,
    id: LeaseId,
    linger: Duration,
}

impl Lease {
    /// Its id.
    pub fn id(&self) -> LeaseId {
        self.id
    }

    /// Has it wait this long to be renewed, once it is dropped.
    pub fn set_linger(&mut self, linger: Duration) {
        self.linger = linger;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.table.let_go(self.id, self.linger);
    }
}

impl Tenant {
    /// A new lease, with nothing under it.
    pub fn lease(&self) -> Lease {
        self.hold_lease(LeaseId::random())
    }

    /// Holds a lease again, with all that is still under it. It ends when its last holder lets go.
    pub fn renew_lease(&self, id: LeaseId) -> Result<Lease> {
        self.services.check_open().map(|()| self.hold_lease(id))
    }

    fn hold_lease(&self, id: LeaseId) -> Lease {
        self.services.catalog.lock().leases.hold(id);
        Lease { table: self.table.clone(), id, linger: Duration::ZERO }
    }
}
