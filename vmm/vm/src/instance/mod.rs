//! A KVM VM: the vehicle that a sandbox borrows while it runs. It holds no snapshot, and reaches
//! the host only through its [`Owner`](crate::owner::Owner), so it is the same in a worker.

mod bell;
mod channel;
mod console;
mod device_bus;
mod devices;
mod events;
mod guest_time;
mod paused;
mod vcpus;
mod vhost;

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, Result};
use coppice_devices::RateLimit;
use coppice_machine::arch::KvmState;
use coppice_machine::{Machine, Shape};
use coppice_snapshot::{Memory, PageNumber};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use parking_lot::MutexGuard;

use crate::arch::{self, BootFiles, Facts};
use crate::equipment::{Endpoints, Equipment, Restore};
use crate::owner::Owner;
use crate::ram::{self, GuestRam, ImageSlot, Phase, Source};
pub use device_bus::{DeviceBus, PAUSE_LIMIT};
use events::EventThread;
pub use paused::Paused;
use vcpus::Vcpus;

/// How long to wait for a VM that is to run no more, before leaving it to another thread.
const RETIRE_LIMIT: Duration = Duration::from_secs(1);

/// A VM with no contents or devices yet: all that is slow to make, made ahead of need.
pub struct BareVm {
    // The vCPUs go first, so that none runs once RAM is unmapped.
    vcpus: Vcpus,
    pub ram: GuestRam,
    image: Option<ImageSlot>,
    fd: Arc<VmFd>,
    facts: Arc<Facts>,
    shape: Shape,
}

/// A VM that has a guest.
pub struct Instance {
    /// Only a VM whose devices can have input from the host has one.
    events: Option<EventThread>,
    bus: Arc<DeviceBus>,
    parts: BareVm,
}

impl BareVm {
    pub fn new(
        kvm: &Kvm,
        facts: Arc<Facts>,
        shape: Shape,
        common: Arc<ram::Common>,
    ) -> Result<Self> {
        let fd = Arc::new(arch::create_vm(kvm)?);
        let ram = GuestRam::new(fd.clone(), shape.memory_bytes(), common)?;
        let image = ImageSlot::reserve(&fd, &shape)?;
        let vcpus = Vcpus::spawn(arch::create_vcpus(&fd, &shape.cpu, shape.vcpus)?)?;
        Ok(Self { vcpus, ram, image, fd, facts, shape })
    }

    /// Takes the faults of a guest on `base` that is expected to write these pages.
    pub fn prefault(&mut self, base: &File, pages: &[PageNumber]) -> Result<()> {
        self.ram.prefault(base, pages, &idle(&self.vcpus)?[0])
    }

    /// Gives it a snapshot's state ahead of its devices, whose restore raises no interrupt.
    pub fn preload_cpus(&mut self, kvm: &KvmState) -> Result<()> {
        let mut timer = self.ram.common().phases.start();
        let vcpus = idle(&self.vcpus)?;
        let vcpus: Vec<_> = vcpus.iter().map(|vcpu| &**vcpu).collect();
        arch::restore(kvm, &self.facts, &self.fd, &vcpus)?;
        timer.end(Phase::Kvm);
        Ok(())
    }

    /// What the guest of a retired VM wrote over `base`.
    pub fn footprint(&mut self, base: &File) -> Option<Vec<PageNumber>> {
        let _stopped = self.vcpus.stop(Instant::now() + RETIRE_LIMIT)?;
        self.ram.footprint(base)
    }

    /// Serves the faults on the base of `memory`, which is mapped, from this process.
    pub fn page_in(&mut self, memory: &Memory) -> Result<()> {
        let gate = self.vcpus.gate();
        self.ram.page_in(memory, move |why| gate.poison(why))
    }

    /// Starts a kernel, in the zeros of the memfd `ram`.
    pub fn boot(
        mut self,
        owner: Arc<dyn Owner>,
        equipment: Equipment,
        endpoints: Endpoints,
        ram: File,
        files: &BootFiles,
    ) -> Result<Instance> {
        self.ram.map_zeros(ram, &files.busy_ranges(self.shape.memory_bytes()))?;
        let shape = self.shape.clone();
        let mut instance = self.equip(owner, &equipment, endpoints)?;
        let machine = Machine { shape, config: equipment.config, image: None };
        instance.pause()?.prepare(|ram, fd, vcpus| arch::load(files, &machine, ram, fd, vcpus))?;
        Ok(instance)
    }
}

fn idle(vcpus: &Vcpus) -> Result<Vec<MutexGuard<'_, VcpuFd>>> {
    let stopped = vcpus.stop(Instant::now() + RETIRE_LIMIT);
    stopped.ok_or_else(|| ErrorKind::Host.because("a spare's vCPU does not stop"))
}

impl Instance {
    /// Stops the vCPUs and the devices until the guard is dropped.
    pub fn pause(&mut self) -> Result<Paused<'_>> {
        Paused::new(self)
    }

    /// Has the vCPUs begin to stop, for a revert that must come next.
    pub fn expect_revert(&self) {
        self.bus.gate.kick();
    }

    pub fn bus(&self) -> &Arc<DeviceBus> {
        &self.bus
    }

    /// Goes on from the snapshot whose memory it has been given, once the guard has
    /// [restored its vCPUs](Paused::restore_cpus) and is dropped.
    pub fn start(&mut self, restore: &Restore<'_>, user_paused: bool) -> Result<Paused<'_>> {
        let mut paused = self.pause()?;
        paused.set_user_paused(user_paused);
        paused.restore_devices(restore).map(|()| paused)
    }

    /// Becomes another snapshot, whose memory is that of its last capture or revert but for the
    /// `differing` pages. Returns how many pages changed. The guest goes on as after [`Self::start`],
    /// and never if this fails.
    pub fn revert(
        &mut self,
        differing: Vec<PageNumber>,
        memory: &impl Source,
        restore: &Restore<'_>,
    ) -> Result<(usize, Paused<'_>)> {
        if restore.limits.iter().any(|(_, limit)| *limit != RateLimit::default()) {
            self.watch()?;
        }
        let mut paused = self.pause()?;
        // Setting KVM's state writes guest RAM, so memory comes first.
        let pages = paused.revert_memory(differing, memory)?;
        paused.restore_devices(restore).map(|()| (pages, paused))
    }

    pub fn set_paused(&mut self, paused: bool) -> Result<()> {
        if paused {
            // A snapshot may follow, and init cannot be asked then.
            self.bus.freeze()?;
        }
        self.pause()?.set_user_paused(paused);
        Ok(())
    }

    /// The RAM that it shares with no other VM. This does not pause it.
    pub fn measure(&mut self) -> Result<u64> {
        self.parts.ram.measure()?;
        Ok(self.private_bytes())
    }

    /// The same, as of the last look.
    pub fn private_bytes(&self) -> u64 {
        self.parts.ram.private_bytes()
    }

    /// If a device is stuck waiting for the host, keeps the guest from ever running again, and
    /// returns true.
    pub fn abandon_if_stuck(&self) -> bool {
        let deadline = Instant::now() + self.bus.scaled(RETIRE_LIMIT);
        let is_stuck = self.bus.lock_until(deadline).is_none();
        if is_stuck {
            self.bus.gate.poison("its VM is gone".into());
        }
        is_stuck
    }

    /// Ends the guest for good. What is left is slow to drop, and safe to anywhere.
    pub fn retire(mut self) -> BareVm {
        self.bus.shut_down();
        self.events = None;
        self.parts
    }
}
