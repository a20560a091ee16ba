//! The hypervisor that runs guests in this process, on KVM.

use std::sync::Arc;

use coppice_api::{Moved, Result, Verification};
use coppice_confine::monitor::Role;
use coppice_devices::BalloonReport;
use coppice_machine::arch::{CpuBaseline, CpuModel, CpuTemplate};
use coppice_machine::{Drive, Machine, Snapshot};

use crate::arch::{BootSource, Host};
use crate::call::{CallEnd, CallRequest};
use crate::instance::Instance;
use crate::messages::*;
use crate::pool::VmPool;

/// An operator's choices.
#[derive(Clone, Copy, Debug)]
pub struct KvmConfig {
    /// The most that new guests see of the CPU.
    pub cpu_baseline: CpuBaseline,
    /// Resume a snapshot whose guest saw a feature that this CPU lacks.
    pub allow_missing_cpu_features: bool,
    /// How many VMs to keep built for each machine shape in use.
    pub spares: usize,
    /// Multiplies the limits on how long a guest may take.
    pub time_scale: u32,
}

/// This host's KVM. It takes the signal `SIGRTMIN` for itself, to interrupt vCPUs.
pub struct Kvm {
    host: Arc<Host>,
    pool: Arc<VmPool>,
    time_scale: u32,
}

/// A VM that goes back to the pool to be destroyed.
struct PooledVm {
    instance: Instance,
    pool: Arc<VmPool>,
}

impl Kvm {
    /// Opens `/dev/kvm`, and starts the threads that build and destroy VMs.
    pub fn open(config: KvmConfig) -> Result<Self> {
        let host = Host::open()?.with(config.cpu_baseline, config.allow_missing_cpu_features)?;
        let host = Arc::new(host);
        let pool = Arc::new(VmPool::new(host.clone(), config.spares)?);
        Ok(Self { host, pool, time_scale: config.time_scale })
    }
}

impl Hypervisor for Kvm {
    fn cpu(&self) -> &Arc<CpuModel> {
        &self.host.cpu
    }

    fn shape_cpu(&self, template: &CpuTemplate, smt: bool) -> Result<Arc<CpuModel>> {
        Ok(self.host.shape_cpu(template, smt)?)
    }

    fn check_can_run(&self, cpu: &CpuModel) -> Result<()> {
        Ok(self.host.check_can_run(cpu)?)
    }

    fn boot(
        &self,
        launch: Launch,
        machine: Arc<Machine>,
        source: &BootSource,
    ) -> Result<Box<dyn Vm>> {
        let bare = self.pool.take(&machine.shape, launch.expect_more)?;
        let instance = bare.boot(launch, &machine, source, self.time_scale)?;
        Ok(Box::new(PooledVm { instance, pool: self.pool.clone() }))
    }

    fn resume(&self, launch: Launch, resume: Resume) -> Result<Box<dyn Vm>> {
        let bare = self.pool.take(&resume.snapshot.machine.shape, launch.expect_more)?;
        let instance = bare.resume(launch, resume, self.time_scale)?;
        Ok(Box::new(PooledVm { instance, pool: self.pool.clone() }))
    }

    fn private_bytes(&self) -> u64 {
        self.pool.private_bytes()
    }

    fn wait_for_destruction(&self) {
        self.pool.wait_for_destruction();
    }

    fn trim(&self) {
        self.pool.trim();
    }

    fn statistics(&self) -> Statistics {
        self.pool.statistics()
    }
}

impl Vm for PooledVm {
    fn status(&self) -> VmStatus {
        self.instance.bus().status()
    }

    fn is_stalled(&self) -> bool {
        self.instance.bus().is_stalled()
    }

    fn machine(&self) -> &Arc<Machine> {
        self.instance.machine()
    }

    fn capture(&mut self, capture: Capture) -> Result<Captured> {
        self.instance.bus().freeze()?;
        let mut paused = self.instance.pause()?;
        let captured = paused.capture(capture.room)?;
        if capture.last {
            paused.set_user_paused(true);
        }
        Ok(captured)
    }

    fn revert(&mut self, target: &Arc<Snapshot>) -> Result<Option<Moved>> {
        if !self.instance.can_move_to(target) {
            return Ok(None);
        }
        self.instance.pause()?.restore(target).map(Some)
    }

    fn set_paused(&mut self, paused: bool) -> Result<()> {
        if paused {
            // A snapshot may follow, and init cannot be asked then.
            self.instance.bus().freeze()?;
        }
        self.instance.pause()?.set_user_paused(paused);
        Ok(())
    }

    fn verify(&mut self) -> Result<Verification> {
        self.instance.pause()?.verify()
    }

    fn readiness(&self) -> Result<Readiness> {
        self.instance.bus().readiness()
    }

    fn start_call(&mut self, request: CallRequest) -> Result<Box<dyn PendingCall>> {
        Ok(Box::new(self.instance.start_call(request)?))
    }

    fn activity(&mut self) -> Result<Activity> {
        self.instance.bus().activity()
    }

    fn change_device(&mut self, change: DeviceChange) -> Result<()> {
        self.instance.change_device(change)
    }

    fn balloon_report(&self) -> Result<BalloonReport> {
        self.instance.bus().change(|devices| devices.balloon_report())
    }

    fn drive(&self, id: &str) -> Result<Drive> {
        self.instance.bus().change(|devices| devices.disk(id).cloned())
    }

    fn type_on_console(&self, bytes: &[u8]) -> Result<usize> {
        self.instance.bus().console_input(bytes)
    }

    fn collect_counters(&self) {
        self.instance.bus().collect_counters();
    }

    fn measure(&mut self) -> Result<u64> {
        self.instance.measure()
    }

    fn dirty_disk_bytes(&self) -> Result<u64> {
        self.instance.dirty_disk_bytes()
    }

    fn release_clean_pages(&mut self) -> Result<()> {
        self.instance.release_clean_pages()
    }

    fn stop(self: Box<Self>, end: CallEnd) {
        let Self { mut instance, pool } = *self;
        let is_stuck = instance.abandon_if_stuck(&end);
        let shape = instance.machine().shape.clone();
        let retire = move || pool.destroy_later(shape, instance.retire(end));
        if is_stuck {
            // Without a thread, the VM is dropped here, which waits for the disk after all.
            let _ = Role::Control.spawn("vm-retire", retire);
        } else {
            retire();
        }
    }
}
