//! A KVM VM: the vehicle that a sandbox borrows while it runs.

mod channel;
mod device_bus;
mod devices;
mod events;
mod guest_time;
mod paused;
mod vcpus;
mod vhost;
mod watch;

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, Result};
use coppice_machine::{Drive, Machine, Pools, Shape, Snapshot};
use coppice_snapshot::PAGE_SIZE;
use kvm_ioctls::VmFd;

use crate::arch::{self, BootSource, Host};
use crate::call::{CallEnd, CallRequest};
use crate::messages::{Launch, Resume};
use crate::ram::{self, Footprint, GuestRam};
use device_bus::DeviceBus;
use events::{EventThread, HostSocket};
use paused::Paused;
use vcpus::Vcpus;
use watch::WatchedCall;

/// How long to wait for a VM that is to run no more, before leaving it to another thread.
const RETIRE_LIMIT: Duration = Duration::from_secs(1);

/// A VM with no contents or devices yet: all that is slow to make, made ahead of need.
pub struct BareVm {
    // The vCPUs go first, so that none runs once RAM is unmapped.
    vcpus: Vcpus,
    ram: GuestRam,
    fd: Arc<VmFd>,
    host: Arc<Host>,
}

/// A VM that has a guest.
pub struct Instance {
    socket: Option<HostSocket>,
    /// Only a VM whose devices can have input from the host has one.
    events: Option<EventThread>,
    bus: Arc<DeviceBus>,
    parts: BareVm,
    machine: Arc<Machine>,
    pools: Pools,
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
        let vcpus = self.vcpus.stop(Instant::now() + RETIRE_LIMIT);
        let vcpus = vcpus.ok_or_else(|| ErrorKind::Host.because("a spare's vCPU does not stop"))?;
        self.ram.prefault(expected, &vcpus[0])
    }

    pub fn is_prefaulted(&self) -> bool {
        self.ram.is_prefaulted()
    }

    /// What the guest of a retired VM wrote.
    pub fn footprint(&mut self) -> Option<Footprint> {
        let _stopped = self.vcpus.stop(Instant::now() + RETIRE_LIMIT)?;
        self.ram.footprint()
    }

    /// Starts a kernel.
    pub fn boot(
        mut self,
        launch: Launch,
        machine: &Arc<Machine>,
        source: &BootSource,
        time_scale: u32,
    ) -> Result<Instance> {
        let open = |drive| Drive::open(drive, &launch.pools.disk);
        let drives = machine.config.own_drives().map(open).collect::<Result<_>>()?;
        self.ram.map_zeros(&source.busy_ranges(machine.shape.memory_bytes()))?;
        let mut instance = self.equip(launch, machine, drives, time_scale)?;
        instance.pause()?.prepare(|ram, fd, vcpus| arch::load(source, machine, ram, fd, vcpus))?;
        Ok(instance)
    }

    /// Goes on from a snapshot.
    pub fn resume(mut self, launch: Launch, resume: Resume, time_scale: u32) -> Result<Instance> {
        let Resume { snapshot, placement, paused: user_paused } = resume;
        let gate = self.vcpus.gate();
        self.ram.map_memory(&snapshot.memory, placement, move |why| gate.poison(why))?;
        let drives = snapshot.drives.clone();
        let mut instance = self.equip(launch, &snapshot.machine, drives, time_scale)?;
        let mut paused = instance.pause()?;
        paused.set_user_paused(user_paused);
        paused.restore(&snapshot)?;
        drop(paused);
        Ok(instance)
    }
}

impl Instance {
    /// Stops the vCPUs and the devices until the guard is dropped.
    pub fn pause(&mut self) -> Result<Paused<'_>> {
        Paused::new(self)
    }

    pub fn bus(&self) -> &DeviceBus {
        &self.bus
    }

    /// Its machine, with every change so far.
    pub fn machine(&self) -> &Arc<Machine> {
        &self.machine
    }

    pub fn start_call(&self, request: CallRequest) -> Result<WatchedCall> {
        WatchedCall::start(&self.bus, request)
    }

    /// Whether [`Paused::restore`] can take it there. Rate limits need the devices' thread.
    pub fn can_move_to(&self, target: &Snapshot) -> bool {
        self.dirty_baseline.as_ref().is_some_and(|baseline| baseline.is_related(target))
            && (self.events.is_some() || !target.machine.config.has_limits())
    }

    pub fn dirty_disk_bytes(&self) -> Result<u64> {
        let mut bus_state = self.bus.enter()?;
        let saved = self.dirty_baseline.iter().flat_map(|baseline| &baseline.drives);
        let drives = bus_state.devices.disks().zip(saved);
        Ok(drives.map(|(drive, saved)| (drive.diff(saved).len() * PAGE_SIZE) as u64).sum())
    }

    /// The RAM that it shares with no other VM. This does not pause it.
    pub fn measure(&mut self) -> Result<u64> {
        self.parts.ram.measure()?;
        Ok(self.parts.ram.private_bytes())
    }

    pub fn release_clean_pages(&mut self) -> Result<()> {
        if !self.parts.ram.may_have_copies_to_give() {
            return Ok(());
        }
        self.pause()?.release_clean_pages()
    }

    /// If a device is stuck waiting for the host, keeps the guest from ever running again, frees its
    /// socket's path for the next VM, and returns true.
    pub fn abandon_if_stuck(&mut self, end: &CallEnd) -> bool {
        let deadline = Instant::now() + self.bus.scaled(RETIRE_LIMIT);
        let is_stuck = self.bus.lock_until(deadline).is_none();
        if is_stuck {
            self.bus.abandon(end);
            self.socket = None;
        }
        is_stuck
    }

    /// Ends the guest and its calls for good. What is left is slow to drop, and safe to anywhere.
    pub fn retire(mut self, end: CallEnd) -> BareVm {
        if let CallEnd::GuestFailed(reason) = &end {
            self.bus.fail(reason);
        }
        self.bus.shut_down(end);
        self.socket = None;
        self.events = None;
        self.bus.collect_counters();
        self.parts
    }
}
