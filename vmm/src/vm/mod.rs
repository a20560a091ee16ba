//! A KVM VM: the vehicle that a sandbox borrows while it runs.
//!
//! A VM serves one sandbox and is then destroyed, so nothing can carry over to another.

mod board;
mod channel;
mod devices;
mod events;
mod guest_time;
mod link;
mod order;
mod paused;
mod tap;
mod vcpus;
mod vhost;
mod wiring;

use std::sync::Arc;

use coppice_snapshot::Placement;
use kvm_ioctls::VmFd;

use crate::boot::{self, BootSource};
use crate::drive::Drive;
use crate::error::Result;
use crate::kvm::Host;
use crate::machine::{Machine, Shape};
use crate::ram::{self, Footprint, GuestRam};
use crate::snapshot::{Pools, Snapshot};
use crate::store::LayerId;
pub use board::Board;
pub use channel::{End, Finished};
use events::{EventThread, HostSocket};
pub use link::Link;
pub use order::Order;
pub use paused::{Paused, UntrackedBlock, Verification};
pub use tap::Tap;
use vcpus::Vcpus;
pub use wiring::{Event, Observer, Plugs, Wiring, random};

/// A VM with no contents or devices yet: all that is slow to make, made ahead of need.
pub struct Spare {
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
    board: Arc<Board>,
    parts: Spare,
    machine: Arc<Machine>,
    /// What it was at its last capture or restore, and so what "dirty" is measured from.
    anchor: Option<Arc<Snapshot>>,
}

impl Spare {
    pub fn new(host: &Arc<Host>, shape: &Shape, common: &Arc<ram::Common>) -> Result<Self> {
        let fd = Arc::new(host.create_vm()?);
        let ram = GuestRam::new(fd.clone(), shape.memory_bytes(), common.clone())?;
        let vcpus = Vcpus::spawn(Host::create_vcpus(&fd, &shape.cpu, shape.vcpus)?)?;
        Ok(Self { vcpus, ram, fd, host: host.clone() })
    }

    /// Takes the faults that its guest is expected to.
    pub fn prefault(&mut self, forecast: &Footprint) -> Result<()> {
        self.ram.prefault(forecast, &self.vcpus.stop()[0])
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
        wiring: &Arc<Wiring>,
    ) -> Result<Vm> {
        let drives = machine.config.own_drives().map(|drive| Drive::open(drive, &pools.disk));
        let drives = drives.collect::<Result<_>>()?;
        self.ram.map_zeros(&source.busy_ranges(machine.shape.memory_bytes()))?;
        let mut vm = self.equip(&machine, drives, wiring)?;
        vm.pause().prepare(|ram, fd, vcpus| boot::load(source, &machine, ram, fd, vcpus))?;
        Ok(vm)
    }

    /// Goes on from a snapshot, or is ready to if `held`. Returns how many pages that copied.
    pub fn resume(
        mut self,
        snapshot: &Arc<Snapshot>,
        placement: Placement,
        wiring: &Arc<Wiring>,
        held: bool,
    ) -> Result<(Vm, usize)> {
        let throttle = self.vcpus.throttle();
        let copied =
            self.ram.map_memory(&snapshot.memory, placement, move |why| throttle.ruin(why))?;
        let mut vm = self.equip(&snapshot.machine, snapshot.drives.clone(), wiring)?;
        let mut paused = vm.pause();
        paused.hold(held);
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

    pub fn board(&self) -> &Arc<Board> {
        &self.board
    }

    /// The snapshot that its next capture is measured from.
    pub fn anchor(&self) -> Option<LayerId> {
        self.anchor.as_ref().map(|anchor| anchor.id)
    }

    /// Whether [`Paused::restore`] can take it there. Rate limits need the devices' thread.
    pub fn can_move_to(&self, target: &Snapshot) -> bool {
        self.anchor.as_ref().is_some_and(|anchor| anchor.is_related(target))
            && (self.events.is_some() || !target.machine.config.has_limits())
    }

    /// The RAM that it shares with no other VM, as of the last time that anything looked.
    pub fn private_bytes(&self) -> u64 {
        self.parts.ram.private_bytes()
    }

    /// What its disks hold beyond its anchor's.
    pub fn dirty_disk_bytes(&self) -> u64 {
        let (mut circuit, saved) =
            (self.board.lock(), self.anchor.iter().flat_map(|anchor| &anchor.drives));
        circuit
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
    pub fn retire(mut self, end: End) -> Spare {
        self.board.shut_down(end);
        (self.socket, self.events) = (None, None);
        self.board.collect_counters();
        self.parts
    }
}
