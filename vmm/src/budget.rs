//! The tenant's memory budget.
//!
//! Requests are refused at nine tenths of it, so that running guests have room to go on. Guests
//! cannot be refused a page, so when they fill the rest, the largest is stopped: better that than
//! the host's OOM killer taking the whole tenant.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use coppice_api::{ErrorKind, Result};
use coppice_machine::Pools;
use coppice_snapshot::{Memory, PAGE_SIZE, Placement, Pool, Slabs};
use coppice_store::StoreFolder;
use coppice_vm::Hypervisor;

use crate::config::Config;

pub struct Budget {
    pub pools: Pools,
    pub max_bytes: u64,
    slabs: Slabs,
    hypervisor: Arc<dyn Hypervisor>,
    /// The size of the bases that are in memory, when last measured.
    base_bytes: AtomicU64,
    heap_bytes: Option<fn() -> u64>,
    lifted: AtomicBool,
}

impl Budget {
    /// Written blocks get an eighth of the memory budget, and go to the store's disk after that.
    /// With too little room there, they get up to half.
    pub fn new(
        Config { limits, heap_bytes, .. }: &Config,
        store: Option<&StoreFolder>,
        hypervisor: Arc<dyn Hypervisor>,
    ) -> Result<Self> {
        let memory = limits.max_memory_bytes;
        let disk = limits.max_disk_bytes;
        let (file, room) = store.map(StoreFolder::spill_file).transpose()?.unzip();
        let room = room.unwrap_or(0);
        let in_memory = (memory / 2).saturating_sub(room).max(memory / 8).min(disk);
        let spill = file.zip(Some(room.min(disk - in_memory)).filter(|&bytes| bytes > 0));
        let pools = Pools {
            memory: Pool::new("memory", memory)?,
            disk: Pool::spilling("disk", in_memory, spill)?,
        };
        Ok(Self {
            pools,
            max_bytes: memory,
            slabs: Slabs::default(),
            hypervisor,
            base_bytes: AtomicU64::new(0),
            heap_bytes: *heap_bytes,
            lifted: AtomicBool::new(false),
        })
    }

    /// Refuses nothing from now on. At a shutdown, what is not kept is lost.
    pub fn lift(&self) {
        self.lifted.store(true, Relaxed);
    }

    pub fn is_lifted(&self) -> bool {
        self.lifted.load(Relaxed)
    }

    /// Gives the host back what is no longer used.
    pub fn trim(&self) {
        self.hypervisor.trim();
        self.slabs.trim();
        self.pools.memory.trim();
        self.pools.disk.trim();
    }

    /// Memory that belongs to snapshots and disks, rather than to a VM.
    pub fn stored_bytes(&self) -> u64 {
        self.pools.memory.bytes()
            + self.pools.disk.bytes()
            + self.slabs.bytes()
            + self.base_bytes.load(Relaxed)
    }

    pub fn heap_bytes(&self) -> u64 {
        self.heap_bytes.map_or(0, |measure| measure())
    }

    /// Looks again at the memory of guests that were booted or loaded here, which grows unseen.
    pub fn measure_bases(&self) {
        self.base_bytes.store(self.pools.memory.base_bytes(), Relaxed);
    }

    pub fn used_bytes(&self) -> u64 {
        self.stored_bytes() + self.heap_bytes() + self.hypervisor.private_bytes()
    }

    /// How much more memory a request may take.
    pub fn room(&self) -> u64 {
        self.room_without(0)
    }

    /// As [`Self::room`], for a request that will free this much.
    pub fn room_without(&self, freed: u64) -> u64 {
        if self.is_lifted() {
            return u64::MAX;
        }
        (self.max_bytes / 10 * 9).saturating_sub(self.used_bytes().saturating_sub(freed))
    }

    /// How to give `memory` to the first of `count` new VMs, if there is room.
    pub fn plan(&self, memory: &Memory, count: usize) -> Result<Placement> {
        let placement = self.slabs.place(memory, count, self.room())?;
        let needed = (placement.copy.len() * PAGE_SIZE) as u64;
        if needed >= self.room() {
            self.hypervisor.wait_for_destruction();
        }
        if needed >= self.room() {
            return Err(ErrorKind::OverBudget.because(format_args!(
                "the memory budget of {} MiB has no room to run another sandbox; \
                 delete snapshots or sandboxes, or raise it",
                self.max_bytes >> 20
            )));
        }
        Ok(placement)
    }

    /// How far it is overdrawn, once the VMs that have been stopped are gone.
    pub fn excess(&self) -> u64 {
        if self.used_bytes() > self.max_bytes {
            self.hypervisor.wait_for_destruction();
        }
        self.used_bytes().saturating_sub(self.max_bytes)
    }
}
