//! A KVM VM: the vehicle that a sandbox borrows while it runs.
//!
//! A VM serves one sandbox and is then destroyed, so nothing can carry over to another.

mod call_request;
mod call_stream;
mod channel;
mod device_bus;
mod devices;
mod events;
mod guest_time;
mod host_resources;
mod paused;
mod tap;
mod vcpus;
mod vhost;

use std::sync::Arc;

use coppice_snapshot::Placement;
use kvm_ioctls::VmFd;

use crate::boot::{self, BootSource};
use crate::drive::Drive;
use crate::error::Result;
use crate::kvm::Host;
use crate::layer_id::LayerId;
use crate::machine::{Machine, Shape};
use crate::ram::{self, Footprint, GuestRam};
use crate::snapshot::{Pools, Snapshot};
pub use call_request::CallRequest;
pub use call_stream::CallStream;
pub use channel::{CallEnd, Finished};
pub use device_bus::DeviceBus;
use events::{EventThread, HostSocket};
pub use host_resources::{Event, HostEndpoints, HostResources, Observer, random};
pub use paused::{Paused, UntrackedBlock, Verification};
pub use tap::Tap;
use vcpus::Vcpus;

/// A VM with no contents or devices yet: all that is slow to make, made ahead of need.
pub struct BareVm {
    // The vCPUs go first, so that none runs once RAM is unmapped.
    vcpus: Vcpus,
    ram: GuestRam,
    fd: Arc<VmFd>,
    host: Arc<Host>,
}

/// A VM that has a guest.
pub struct Vm {
    socket: Option<HostSocket>,
    /// Only a VM whose devices can have input from the host has one.
    events: Option<EventThread>,
    bus: Arc<DeviceBus>,
    parts: BareVm,
    machine: Arc<Machine>,
    /// What it was at its last capture or restore, and so what "dirty" is measured from.
    dirty_baseline: Option<Arc<Snapshot>>,
}

impl BareVm {
    pub fn new(host: &Arc<Host>, shape: &Shape, common: &Arc<ram::Common>) -> Result<Self> {
        let fd = Arc::new(host.create_vm()?);
        let ram = GuestRam::new(fd.clone(), shape.memory_bytes(), common.clone())?;
        let vcpus = Vcpus::spawn(Host::create_vcpus(&fd, &shape.cpu, shape.vcpus)?)?;
        Ok(Self { vcpus, ram, fd, host: host.clone() })
    }

    /// Takes the faults that its guest is expected to.
    pub fn prefault(&mut self, expected: &Footprint) -> Result<()> {
        self.ram.prefault(expected, &self.vcpus.stop()[0])
    }

    pub fn is_prefaulted(&self) -> bool {
        self.ram.is_prefaulted()
    }

    /// What the guest of a retired VM wrote.
    pub fn footprint(&mut self) -> Option<Footprint> {
        let _stopped = self.vcpus.stop();
        self.ram.footprint()
    }

    /// Starts a kernel.
    pub fn boot(
        mut self,
        machine: Arc<Machine>,
        source: &BootSource,
        pools: &Pools,
        resources: &Arc<HostResources>,
    ) -> Result<Vm> {
        let drives = machine.config.own_drives().map(|drive| Drive::open(drive, &pools.disk));
        let drives = drives.collect::<Result<_>>()?;
        self.ram.map_zeros(&source.busy_ranges(machine.shape.memory_bytes()))?;
        let mut vm = self.equip(&machine, drives, resources)?;
        vm.pause().prepare(|ram, fd, vcpus| boot::load(source, &machine, ram, fd, vcpus))?;
        Ok(vm)
    }

    /// Goes on from a snapshot, or is ready to if `user_paused`. Returns how many pages that copied.
    pub fn resume(
        mut self,
        snapshot: &Arc<Snapshot>,
        placement: Placement,
        resources: &Arc<HostResources>,
        user_paused: bool,
    ) -> Result<(Vm, usize)> {
        let gate = self.vcpus.gate();
        let copied =
            self.ram.map_memory(&snapshot.memory, placement, move |why| gate.poison(why))?;
        let mut vm = self.equip(&snapshot.machine, snapshot.drives.clone(), resources)?;
        let mut paused = vm.pause();
        paused.set_user_paused(user_paused);
        paused.restore(snapshot)?;
        drop(paused);
        Ok((vm, copied))
    }
}

impl Vm {
    /// Stops the vCPUs and the devices until the guard is dropped.
    pub fn pause(&mut self) -> Paused<'_> {
        Paused::new(self)
    }

    pub fn bus(&self) -> &Arc<DeviceBus> {
        &self.bus
    }

    /// The snapshot that its next capture is measured from.
    pub fn dirty_baseline(&self) -> Option<LayerId> {
        self.dirty_baseline.as_ref().map(|dirty_baseline| dirty_baseline.id)
    }

    /// Whether [`Paused::restore`] can take it there. Rate limits need the devices' thread.
    pub fn can_move_to(&self, target: &Snapshot) -> bool {
        self.dirty_baseline.as_ref().is_some_and(|dirty_baseline| dirty_baseline.is_related(target))
            && (self.events.is_some() || !target.machine.config.has_limits())
    }

    /// The RAM that it shares with no other VM, as of the last time that anything looked.
    pub fn private_bytes(&self) -> u64 {
        self.parts.ram.private_bytes()
    }

    /// What its disks hold beyond the dirty baseline's.
    pub fn dirty_disk_bytes(&self) -> u64 {
        let (mut bus_state, saved) = (
            self.bus.lock(),
            self.dirty_baseline.iter().flat_map(|dirty_baseline| &dirty_baseline.drives),
        );
        bus_state
            .devices
            .disks()
            .zip(saved)
            .map(|(drive, saved)| drive.diff(saved).len() as u64 * 4096)
            .sum()
    }

    /// Brings [`Self::private_bytes`] up to date, without pausing.
    pub fn measure(&mut self) -> Result<u64> {
        self.parts.ram.measure().map(|()| self.private_bytes())
    }

    /// Ends the guest and its calls for good. What is left is slow to drop, and safe to anywhere.
    pub fn retire(mut self, end: CallEnd) -> BareVm {
        self.bus.shut_down(end);
        (self.socket, self.events) = (None, None);
        self.bus.collect_counters();
        self.parts
    }
}
