//! Starting a fork's first child beside the fork's other work.
//!
//! While the parent's worker saves its state, a spare gets the pages of the parent's last snapshot. While the
//! child is entered in the catalog, the spare takes the new pages and the vCPUs' state. Only the devices are then left.

use std::sync::Arc;

use coppice_api::Result;
use coppice_machine::Snapshot;
use coppice_snapshot::{Memory, Placement};

use super::Record;
use crate::guest::Part;
use crate::pool::{Unused, VmPool};

/// A spare that has a sandbox's pages. If it fails, it is dropped and the child takes another.
pub struct FirstChild {
    spare: Unused,
    since: Memory,
}

impl FirstChild {
    /// There is none unless a spare is ready, and the pages are too few to keep the parent waiting.
    pub fn begin(parent: &Record) -> Option<Self> {
        let since = parent.baseline.as_ref()?.snapshot.memory.clone();
        if since.is_lazy() || !Placement::is_always_copied(&since) {
            return None;
        }
        let mut spare = parent.vm_pool.borrow(&parent.machine.shape)?;
        let is_prefaulted = spare.prefaulted.take().is_some_and(|it| it.shares_base(&since));
        let pages = &since.diff(&since.base_alone());
        spare.vm.preload(Part { memory: &since, pages, is_prefaulted, kvm: None }).ok()?;
        Some(Self { spare, since })
    }

    /// Leaves it in the pool, for the parent's new snapshot alone.
    pub fn finish(mut self, snapshot: &Arc<Snapshot>, pool: &VmPool) {
        if self.load(snapshot).is_ok() {
            pool.reserve(self.spare, snapshot);
        }
    }

    /// A snapshot that may get a slab is left to be placed like any other.
    fn load(&mut self, Snapshot { memory, kvm, .. }: &Snapshot) -> Result<()> {
        if Placement::is_always_copied(memory) {
            let pages = &memory.diff(&self.since);
            self.spare.vm.preload(Part { memory, pages, is_prefaulted: true, kvm: Some(kvm) })?;
            self.spare.is_loaded = true;
        }
        Ok(())
    }
}
