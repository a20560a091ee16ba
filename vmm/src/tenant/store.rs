//! Looking after the tenant's store.

use std::path::Path;

use coppice_api::{Result, StoreCheck, StoreUsage};

use super::Tenant;

impl Tenant {
    /// What it takes of its disks and of memory. With no store, that part is zeros.
    pub fn usage(&self) -> Result<StoreUsage> {
        let of_store = self.services.store.as_ref().map(|store| store.usage()).transpose()?;
        Ok(StoreUsage {
            golden_bytes: self.goldens.bytes(),
            memory_bytes: self.services.budget.used_bytes(),
            max_memory_bytes: self.services.budget.max_bytes,
            running: self.table.running().len(),
            ..of_store.unwrap_or_default()
        })
    }

    /// Reads every file of the store and every disk image under it, and names what is damaged.
    /// Sandboxes go on meanwhile.
    pub fn check_store(&self) -> Result<StoreCheck> {
        self.durability.check(&self.cancel)
    }

    /// Copies every snapshot and sandbox, as it is now, to a new folder that is a store of its own.
    /// Sandboxes go on meanwhile. The folder appears only once it is whole and durable.
    pub fn back_up(&self, path: &Path) -> Result<()> {
        self.durability.back_up(path, &self.cancel)
    }
}
