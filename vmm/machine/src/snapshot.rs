//! A whole machine at one moment.

use std::sync::Arc;

use coppice_api::{LayerId, Moved, Result};
use coppice_snapshot::{Base, Memory, Pool};

use crate::arch::KvmState;
use crate::drive::Drive;
use crate::machine::Machine;

/// Immutable, and shared by the tree and every sandbox that needs it.
pub struct Snapshot {
    /// Names its contents.
    pub id: LayerId,
    /// The first snapshot over its base of memory, unless this is that one. The store writes a
    /// snapshot whose parent has gone as a delta over that.
    pub origin: Option<Arc<Snapshot>>,
    /// What it is a snapshot of.
    pub machine: Arc<Machine>,
    /// Its RAM.
    pub memory: Memory,
    /// Its disks.
    pub drives: Vec<Drive>,
    /// Its registers, interrupt chips and clocks.
    pub kvm: KvmState,
    /// Its devices.
    pub devices: coppice_devices::State,
}

/// Where a tenant's changed pages and blocks live.
#[derive(Clone)]
pub struct Pools {
    /// For pages of RAM.
    pub memory: Arc<Pool>,
    /// For blocks of drives.
    pub disk: Arc<Pool>,
}

impl Snapshot {
    /// Fails if a file under it has been changed.
    pub fn check(&self) -> Result<()> {
        let disks = self.drives.iter().filter_map(Drive::overlay).map(|disk| disk.base());
        Ok(disks.chain([self.memory.base()]).try_for_each(Base::check)?)
    }

    /// Whether both descend from one boot or one load, so that a VM can move between them in place.
    pub fn is_related(&self, other: &Self) -> bool {
        self.memory.shares_base(&other.memory)
    }

    /// Whether its memory and drives lie over the same files as `other`'s, but for drives that have
    /// been attached since.
    pub fn shares_bases(&self, other: &Self) -> bool {
        let base = |drive: &Drive| drive.overlay().map(|disk| std::ptr::from_ref(disk.base()));
        let common = self.drives.iter().take(other.drives.len());
        self.is_related(other) && common.map(base).eq(other.drives.iter().map(base))
    }

    /// The origin of the snapshots that descend from this one.
    pub fn origin(self: &Arc<Self>) -> Arc<Self> {
        self.origin.as_ref().unwrap_or(self).clone()
    }

    /// How much of it is not shared with `other`, if they are related.
    pub fn difference(&self, other: &Self) -> Option<Moved> {
        self.is_related(other).then(|| Moved {
            pages: self.memory.diff(&other.memory).len(),
            blocks: self.blocks_unlike(other),
        })
    }

    /// How many blocks of its drives are not shared with `other`.
    pub fn blocks_unlike(&self, other: &Self) -> usize {
        self.drives.iter().zip(&other.drives).map(|(a, b)| a.diff(b).len()).sum()
    }
}
