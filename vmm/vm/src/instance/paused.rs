//! A VM standing still: the only state in which it can be saved or restored.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, LayerId, Moved, Result, UntrackedBlock, Verification};
use coppice_devices::Ram;
use coppice_machine::{Drive, Machine, Snapshot};
use coppice_snapshot::Pool;
use kvm_ioctls::{VcpuFd, VmFd};
use parking_lot::MutexGuard;

use super::device_bus::{BusState, DeviceBus};
use super::{BareVm, Instance};
use crate::arch::{self, Host};
use crate::call::CallEnd;
use crate::messages::Captured;
use crate::ram::{GuestRam, Phase};

/// After a pause this long the guest is told of it, so that it does not suspect a lockup.
const LONG_PAUSE: Duration = Duration::from_secs(1);
/// The most differences of each kind that a [`Verification`] lists.
const MAX_LISTED: usize = 1000;

/// While this exists no vCPU runs, no exit is half done, and no device or interrupt is in flight.
/// Dropping it lets the guest go on, unless that has stopped or the user holds it.
pub struct Paused<'a> {
    vcpus: Vec<MutexGuard<'a, VcpuFd>>,
    bus_state: MutexGuard<'a, BusState>,
    bus: &'a Arc<DeviceBus>,
    ram: &'a mut GuestRam,
    fd: &'a VmFd,
    host: &'a Host,
    pool: &'a Arc<Pool>,
    machine: &'a mut Arc<Machine>,
    dirty_baseline: &'a mut Option<Arc<Snapshot>>,
    since: Instant,
}

impl<'a> Paused<'a> {
    pub(super) fn new(instance: &'a mut Instance) -> Result<Self> {
        let Instance { bus, parts, machine, pools, dirty_baseline, .. } = instance;
        let BareVm { vcpus, ram, fd, host } = parts;
        let bus = &*bus;
        let common = ram.common().clone();
        let mut timer = common.phases.start();
        let deadline = bus.deadline();
        let stopped =
            vcpus.stop(deadline).and_then(|vcpus| Some((vcpus, bus.lock_until(deadline)?)));
        let Some((vcpus, mut bus_state)) = stopped else { return Err(bus.give_up_pause()) };
        bus.pause(&mut bus_state);
        timer.end(Phase::Pause);
        let pool = &pools.memory;
        let since = Instant::now();
        Ok(Self { vcpus, bus_state, bus, ram, fd, host, pool, machine, dirty_baseline, since })
    }

    pub(super) fn release_clean_pages(&mut self) -> Result<()> {
        let Some(baseline) = self.dirty_baseline.as_deref() else { return Ok(()) };
        self.ram.give_back(&baseline.memory)
    }

    /// Sets up a new VM to boot.
    pub(super) fn prepare(
        &mut self,
        load: impl FnOnce(&Ram, &VmFd, &[&VcpuFd]) -> Result<()>,
    ) -> Result<()> {
        load(self.ram.for_devices(), self.fd, &self.vcpus())?;
        self.begin_timeline()
    }

    /// Turns what is dirty into a snapshot, storing at most `room` bytes.
    pub fn capture(&mut self, room: u64) -> Result<Captured> {
        self.bus_state.check_alive()?;
        self.machine.check_can_be_saved()?;
        let common = self.ram.common().clone();
        let timer = &mut common.phases.start();
        // Reading KVM's state can write guest RAM, so memory comes last.
        let kvm = arch::save(self.host, self.fd, &self.vcpus())?;
        timer.end(Phase::Kvm);
        let devices = self.bus_state.devices.save();
        timer.end(Phase::Devices);
        let (memory, pages) = match self.dirty_baseline.as_deref() {
            Some(dirty_baseline) => dirty_baseline
                .check()
                .and_then(|()| self.ram.capture(&dirty_baseline.memory, room, timer))?,
            None => {
                for disk in self.bus_state.devices.disks().filter_map(|drive| drive.overlay()) {
                    disk.base().accept_as_it_is()?;
                }
                self.ram.capture_first(self.pool, room, timer)?
            }
        };
        self.bus.check_memory()?;
        let drives = self.bus_state.devices.disks().map(Drive::seal).collect();
        let id = LayerId::random();
        let origin = self.dirty_baseline.as_ref().map(Snapshot::origin);
        let snapshot =
            Snapshot { id, origin, machine: self.machine.clone(), memory, drives, kvm, devices };
        let snapshot = Arc::new(snapshot);
        let since = self.dirty_baseline.replace(snapshot.clone()).map(|baseline| baseline.id);
        Ok(Captured { snapshot, since, pages })
    }

    /// Moves the VM to a snapshot related to its dirty baseline. One that has none must have been
    /// mapped with the snapshot's memory. If this fails the guest never runs again.
    pub fn restore(&mut self, target: &Arc<Snapshot>) -> Result<Moved> {
        self.bus_state.stopped = Some("a restore failed half way".into());
        self.bus_state.channel.end_all(&CallEnd::RolledBack);
        let common = self.ram.common().clone();
        let timer = &mut common.phases.start();

        // Setting KVM's state writes guest RAM, so memory comes first.
        let mut moved = Moved::default();
        if let Some(dirty_baseline) = self.dirty_baseline.as_deref() {
            let vcpus: Vec<_> = self.vcpus.iter().map(|vcpu| &**vcpu).collect();
            moved.pages = self.ram.revert(&dirty_baseline.memory, &target.memory, &vcpus, timer)?;
        }
        for (drive, saved) in self.bus_state.devices.disks().zip(&target.drives) {
            moved.blocks += drive.diff(saved).len();
            *drive = saved.clone();
        }
        self.bus_state.devices.restore(&target.devices)?;
        if !Arc::ptr_eq(self.machine, &target.machine) {
            *self.machine = self.bus.resources.limited(&target.machine)?;
            for (limited, limit) in self.machine.config.limits() {
                self.bus_state.devices.set_limit(&limited, limit)?;
            }
        }
        timer.end(Phase::Devices);
        arch::restore(&target.kvm, self.host, self.fd, &self.vcpus())?;
        // The snapshot may be from the middle of a long pause, through which its clocks ran.
        self.announce_pause();
        timer.end(Phase::Kvm);
        *self.dirty_baseline = Some(target.clone());
        self.begin_timeline()?;
        timer.end(Phase::Resume);
        Ok(moved)
    }

    /// Tells the guest that it is not the one that was saved, and lets it run.
    fn begin_timeline(&mut self) -> Result<()> {
        let BusState { devices, channel, stopped, user_paused, .. } = &mut *self.bus_state;
        devices.new_generation()?;
        self.bus.check_memory()?;
        channel.restart(devices, !*user_paused);
        self.bus.resources.begin_timeline();
        *stopped = None;
        Ok(())
    }

    /// Compares all of RAM and every disk with the dirty baseline.
    pub fn verify(&mut self) -> Result<Verification> {
        let dirty_baseline = self.dirty_baseline.as_deref().ok_or_else(|| {
            ErrorKind::WrongState.because("the sandbox has no snapshot to be compared with")
        })?;
        dirty_baseline.check()?;
        let (pages, dirty_pages) = self.ram.untracked(&dirty_baseline.memory)?;
        let mut blocks = 0;
        let mut untracked_blocks = Vec::new();
        let saved = dirty_baseline.drives.iter().zip(&self.machine.config.drives);
        for (drive, (saved, config)) in self.bus_state.devices.disks().zip(saved) {
            blocks += drive.overlay().map_or(0, |disk| disk.bytes().div_ceil(4096));
            let untracked =
                drive.untracked(saved)?.into_iter().take(MAX_LISTED - untracked_blocks.len());
            untracked_blocks.extend(
                untracked.map(|block| UntrackedBlock { drive: config.id.clone(), block: block.0 }),
            );
        }
        Ok(Verification {
            clean: pages.is_empty() && untracked_blocks.is_empty(),
            pages: self.machine.shape.memory_bytes() / 4096,
            blocks,
            dirty_pages,
            untracked_pages: pages.iter().take(MAX_LISTED).map(|page| page.0).collect(),
            untracked_blocks,
        })
    }

    /// Sets whether the guest stays paused after this guard.
    pub fn set_user_paused(&mut self, user_paused: bool) {
        if std::mem::replace(&mut self.bus_state.user_paused, user_paused) && !user_paused {
            self.announce_pause();
            let BusState { devices, channel, .. } = &mut *self.bus_state;
            channel.begin(devices);
        }
    }

    fn announce_pause(&self) {
        for vcpu in &self.vcpus {
            // It fails for a guest without kvmclock, which has no way to hear it.
            let _ = vcpu.kvmclock_ctrl();
        }
    }

    fn vcpus(&self) -> Vec<&VcpuFd> {
        self.vcpus.iter().map(|vcpu| &**vcpu).collect()
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.bus.publish(&self.bus_state);
        if self.bus_state.stopped.is_some() || self.bus_state.user_paused {
            return;
        }
        let mut timer = self.ram.common().phases.start();
        if self.since.elapsed() > LONG_PAUSE {
            self.announce_pause();
        }
        self.vcpus.clear();
        let BusState { devices, channel, .. } = &mut *self.bus_state;
        channel.thaw(devices);
        self.bus.drive(&mut self.bus_state, |devices| devices.resume());
        if self.bus_state.stopped.is_none() {
            self.bus.gate.resume(self.bus.clone());
        }
        timer.end(Phase::Resume);
    }
}
