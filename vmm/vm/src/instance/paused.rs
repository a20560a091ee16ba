//! A VM standing still: the only state in which it can be saved or restored.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::Result;
use coppice_devices::Ram;
use coppice_machine::arch::KvmState;
use coppice_snapshot::PageNumber;
use kvm_ioctls::{VcpuFd, VmFd};
use parking_lot::MutexGuard;

use super::device_bus::{BusState, DeviceBus};
use super::{BareVm, Instance};
use crate::arch::{self, Facts};
use crate::call::Opening;
use crate::equipment::Restore;
use crate::owner::{Condition, DiskInfo};
use crate::ram::{GuestRam, Phase, Source};

/// After a pause this long the guest is told of it, so that it does not suspect a lockup.
const LONG_PAUSE: Duration = Duration::from_secs(1);

/// While this exists no vCPU runs, no exit is half done, and no device or interrupt is in flight.
/// Dropping it lets the guest go on, unless that has stopped or the user holds it.
pub struct Paused<'a> {
    vcpus: Vec<MutexGuard<'a, VcpuFd>>,
    bus_state: MutexGuard<'a, BusState>,
    bus: &'a Arc<DeviceBus>,
    pub ram: &'a mut GuestRam,
    fd: &'a VmFd,
    facts: &'a Facts,
    since: Instant,
}

impl<'a> Paused<'a> {
    pub(super) fn new(instance: &'a mut Instance) -> Result<Self> {
        let Instance { bus, parts, .. } = instance;
        let BareVm { vcpus, ram, fd, facts, .. } = parts;
        let bus = &*bus;
        let common = ram.common().clone();
        let mut timer = common.phases.start();
        let deadline = bus.deadline();
        let stopped =
            vcpus.stop(deadline).and_then(|vcpus| Some((vcpus, bus.lock_until(deadline)?)));
        let Some((vcpus, mut bus_state)) = stopped else { return Err(bus.give_up_pause()) };
        bus.pause(&mut bus_state);
        timer.end(Phase::Pause);
        Ok(Self { vcpus, bus_state, bus, ram, fd, facts, since: Instant::now() })
    }

    /// Sets up a new VM to boot.
    pub(super) fn prepare(
        &mut self,
        load: impl FnOnce(&Ram, &VmFd, &[&VcpuFd]) -> Result<()>,
    ) -> Result<()> {
        load(self.ram.for_devices(), self.fd, &self.vcpus())?;
        self.begin_timeline()
    }

    /// All of the VM but its RAM and disks. Reading that can write guest RAM, which comes next.
    pub fn save(&mut self) -> Result<(KvmState, coppice_devices::State)> {
        self.bus_state.condition().check_alive()?;
        let common = self.ram.common().clone();
        let timer = &mut common.phases.start();
        let kvm = arch::save(self.facts, self.fd, &self.vcpus())?;
        timer.end(Phase::Kvm);
        let devices = self.bus_state.devices.save();
        timer.end(Phase::Devices);
        Ok((kvm, devices))
    }

    /// Fails if a page of RAM could not be read, at any time so far.
    pub fn check_memory(&self) -> Result<()> {
        self.bus.check_memory()
    }

    /// The guest does not run again until [`Self::restore_cpus`] has worked too.
    pub(super) fn revert_memory(
        &mut self,
        differing: Vec<PageNumber>,
        target: &impl Source,
    ) -> Result<usize> {
        self.bus_state.stopped = Some("a restore failed half way".into());
        let vcpus: Vec<_> = self.vcpus.iter().map(|vcpu| &**vcpu).collect();
        self.ram.revert(differing, target, &vcpus)
    }

    /// It publishes the condition that the guest will have. The guest itself stays stopped until
    /// [`Self::restore_cpus`].
    pub(super) fn restore_devices(&mut self, target: &Restore<'_>) -> Result<()> {
        let common = self.ram.common().clone();
        let timer = &mut common.phases.start();
        let BusState { devices, timeline, .. } = &mut *self.bus_state;
        *timeline = target.timeline;
        let disks = DiskInfo::and_spares(&target.disks);
        devices.disks().zip(disks).for_each(|(disk, info)| disk.info = info);
        devices.restore(&target.devices)?;
        for (limited, limit) in &target.limits {
            devices.set_limit(limited, *limit)?;
        }
        self.bus.publish(Condition { stop_reason: None, ..self.bus_state.condition() });
        timer.end(Phase::Devices);
        Ok(())
    }

    /// The last step of a start or a revert, and one that nobody outside the VM can see.
    pub fn restore_cpus(&mut self, target: &Restore<'_>) -> Result<()> {
        let common = self.ram.common().clone();
        let timer = &mut common.phases.start();
        if let Some(kvm) = &target.kvm {
            arch::restore(kvm, self.facts, self.fd, &self.vcpus())?;
        }
        // The snapshot may be from the middle of a long pause, through which its clocks ran.
        self.announce_pause();
        timer.end(Phase::Kvm);
        self.begin_timeline()?;
        timer.end(Phase::Resume);
        Ok(())
    }

    /// Tells the guest that it is not the one that was saved, and lets it run.
    fn begin_timeline(&mut self) -> Result<()> {
        let BusState { devices, channel, stopped, user_paused, .. } = &mut *self.bus_state;
        devices.new_generation()?;
        self.bus.check_memory()?;
        channel.restart(devices, !*user_paused);
        self.bus.console.begin_timeline();
        *stopped = None;
        Ok(())
    }

    /// As [`DeviceBus::start_call_or_notify`]. The guest finds the call when it goes on.
    pub fn start_call_or_notify(&mut self, opening: Opening) {
        self.bus.notify_if_refused(opening.id, self.bus_state.start_call(opening));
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
        self.bus.publish(self.bus_state.condition());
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
