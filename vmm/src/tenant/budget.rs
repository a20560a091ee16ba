//! The tenant's memory budget.
//!
//! Requests are refused at nine tenths of it, so that running guests have room to go on. Guests
//! cannot be refused a page, so when they fill the rest, the largest is stopped: better that than
//! the host's OOM killer taking the whole tenant.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use coppice_snapshot::{Memory, PAGE_SIZE, Placement, Pool};

use super::{Limits, Shared};
use crate::error::{ErrorKind, Result};
use crate::snapshot::Pools;
use crate::store::Store;

impl Pools {
    /// Written blocks get an eighth of the memory budget, and go to the store's disk after that.
    /// With too little room there, they get up to half.
    pub(super) fn new(limits: &Limits, store: Option<&Store>) -> Result<Self> {
        let (memory, disk) = (limits.max_memory_bytes, limits.max_disk_bytes);
        let (file, room) = store.map(Store::spill_file).transpose()?.unzip();
        let room = room.unwrap_or(0);
        let in_memory = (memory / 2).saturating_sub(room).max(memory / 8).min(disk);
        let spill = file.zip(Some(room.min(disk - in_memory)).filter(|&bytes| bytes > 0));
        Ok(Self {
            memory: Pool::new("memory", memory)?,
            disk: Pool::spilling("disk", in_memory, spill)?,
        })
    }
}

impl Shared {
    /// Memory that belongs to snapshots and disks, rather than to a VM.
    pub fn stored_bytes(&self) -> u64 {
        self.pools.memory.bytes()
            + self.pools.disk.bytes()
            + self.slabs.bytes()
            + self.base_bytes.load(Relaxed)
    }

    /// Looks again at the memory of guests that were booted or loaded here, which grows unseen.
    pub fn measure_bases(&self) {
        self.base_bytes.store(self.pools.memory.base_bytes(), Relaxed);
    }

    pub fn used_bytes(&self) -> u64 {
        self.stored_bytes() + self.vm_pool.private_bytes()
    }

    /// How much more memory a request may take.
    pub fn room(&self) -> u64 {
        self.room_without(0)
    }

    /// As [`Self::room`], for a request that will free this much.
    pub fn room_without(&self, freed: u64) -> u64 {
        // Nothing is going to run again, and what is not kept now is lost.
        if self.is_closing() {
            return u64::MAX;
        }
        (self.limits.max_memory_bytes / 10 * 9)
            .saturating_sub(self.used_bytes().saturating_sub(freed))
    }

    /// How to give `memory` to the first of `count` new VMs, if there is room.
    pub fn plan(&self, memory: &Memory, count: usize) -> Result<Placement> {
        let placement = self.slabs.place(memory, count, self.room())?;
        let needed = (placement.copy.len() * PAGE_SIZE) as u64;
        if needed >= self.room() {
            self.vm_pool.wait_for_destruction();
        }
        if needed >= self.room() {
            return Err(ErrorKind::OverBudget.because(format_args!(
                "the memory budget of {} MiB has no room to run another sandbox; \
                 delete snapshots or sandboxes, or raise it",
                self.limits.max_memory_bytes >> 20
            )));
        }
        Ok(placement)
    }

    /// Stops the largest sandbox if the budget is exceeded. Returns whether it could be soon.
    pub fn enforce_budget(self: &Arc<Self>) -> bool {
        let budget = self.limits.max_memory_bytes;
        self.measure_bases();
        if self.stored_bytes() + self.run_slots.memory_bytes() <= budget {
            return false;
        }
        self.running().iter().for_each(|sandbox| _ = sandbox.measure());
        if self.used_bytes() > budget {
            self.vm_pool.wait_for_destruction();
        }
        let excess = self.used_bytes().saturating_sub(budget);
        if excess == 0 {
            return true;
        }
        let sizes: Vec<_> = self
            .running()
            .into_iter()
            .map(|sandbox| (sandbox.reclaimable_bytes(), sandbox))
            .collect();
        // If stopping them all would not be enough, they are not the cause.
        let would_help = sizes.iter().map(|(bytes, _)| bytes).sum::<u64>() >= excess;
        if let Some((bytes, sandbox)) =
            sizes.iter().max_by_key(|(bytes, _)| bytes).filter(|_| would_help)
        {
            let (used, budget) = (bytes >> 20, budget >> 20);
            sandbox.stop(&format!(
                "it was the largest, at {used} MiB, when the memory budget of {budget} MiB ran out"
            ));
        }
        true
    }
}
