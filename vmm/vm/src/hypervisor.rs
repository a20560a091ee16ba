//! The hypervisor that runs guests on KVM, in this process or in workers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use coppice_api::Result;
use coppice_machine::arch::{CpuBaseline, CpuModel, CpuTemplate};
use coppice_machine::{Machine, Shape};

use crate::arch::{BootSource, Host};
use crate::driver::Record;
use crate::guest::Spare;
use crate::instance::BareVm;
use crate::messages::*;
use crate::pool::{Unused, VmPool};
use crate::ram;
use crate::worker::{Purpose, Spawner, Worker};

/// An operator's choices.
#[derive(Clone, Debug)]
pub struct KvmConfig {
    /// The most that new guests see of the CPU.
    pub cpu_baseline: CpuBaseline,
    /// Resume a snapshot whose guest saw a feature that this CPU lacks.
    pub allow_missing_cpu_features: bool,
    /// How many VMs to keep built for each machine shape in use.
    pub spares: usize,
    /// Multiplies the limits on how long a guest may take.
    pub time_scale: u32,
    /// Where each VM gets a process of its own. Without one, all run in this process.
    pub workers: Option<Spawner>,
}

/// This host's KVM. It takes the signal `SIGRTMIN` for itself, to interrupt vCPUs.
pub struct Kvm {
    host: Arc<Host>,
    builder: Builder,
    pool: Arc<VmPool>,
    spares: usize,
}

#[derive(Clone)]
struct Builder {
    host: Arc<Host>,
    common: Arc<ram::Common>,
    workers: Option<Spawner>,
    time_scale: u32,
}

impl Kvm {
    /// Opens `/dev/kvm`, and starts the threads that build and destroy VMs.
    pub fn open(config: KvmConfig) -> Result<Self> {
        let KvmConfig { spares, time_scale, workers, .. } = config;
        let host = Host::open()?.with(config.cpu_baseline, config.allow_missing_cpu_features)?;
        let host = Arc::new(host);
        let common = ram::Common::new(host.facts.shadow_paging)?;
        let builder = Builder { host: host.clone(), common, workers, time_scale };
        let for_pool = builder.clone();
        let build = Box::new(move |shape: &Shape| for_pool.build(shape, Purpose::Resume));
        Ok(Self { host, builder, pool: Arc::new(VmPool::new(build, spares)?), spares })
    }

    fn record(&self, launch: &Launch, machine: &Arc<Machine>) -> Result<Record> {
        let Builder { common, time_scale, .. } = &self.builder;
        Record::new(launch, machine, self.pool.clone(), common.clone(), *time_scale)
    }

    fn take(&self, launch: &Launch, shape: &Shape) -> Result<Unused> {
        if launch.in_process && self.builder.workers.is_some() {
            return self.builder.build_here(shape).map(Unused::new);
        }
        self.pool.take(shape, launch.expect_more)
    }
}

impl Builder {
    fn build(&self, shape: &Shape, purpose: Purpose) -> Result<Box<dyn Spare>> {
        let Some(spawner) = &self.workers else { return self.build_here(shape) };
        let spawn =
            || Worker::spawn(spawner, &self.host, &self.common, shape, purpose, self.time_scale);
        // A spawner that is killed takes a request with it.
        Ok(Box::new(spawn().or_else(|_| spawn())?))
    }

    fn build_here(&self, shape: &Shape) -> Result<Box<dyn Spare>> {
        let Host { kvm, facts, .. } = &*self.host;
        Ok(Box::new(BareVm::new(kvm, facts.clone(), shape.clone(), self.common.clone())?))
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
        let spare = match launch.in_process {
            true => self.builder.build_here(&machine.shape),
            false => self.builder.build(&machine.shape, Purpose::Boot),
        };
        Ok(Box::new(self.record(&launch, &machine)?.boot(spare?, source)?))
    }

    fn resume(&self, launch: Launch, resume: Resume) -> Result<Box<dyn Vm>> {
        let machine = &resume.snapshot.machine;
        let mut reserved =
            (!launch.in_process).then(|| self.pool.claim(&resume.snapshot)).flatten();
        // Every spare may have been killed while it waited, and so may the next.
        let mut attempts_left = self.spares + 2;
        loop {
            let record = self.record(&launch, machine)?;
            let attendant = record.attendant();
            attempts_left -= 1;
            let driver = if let Some(spare) = reserved.take() {
                record.resume(spare, &resume).inspect(|_| self.pool.refill())
            } else {
                record.resume(self.take(&launch, &machine.shape)?, &resume)
            };
            match driver {
                Err(_) if attendant.loss().is_some() && attempts_left > 0 => {}
                driver => return Ok(Box::new(driver?)),
            }
        }
    }

    fn private_bytes(&self) -> u64 {
        self.builder.common.private_bytes.load(Relaxed)
    }

    fn wait_for_destruction(&self) {
        self.pool.wait_for_destruction();
    }

    fn trim(&self) {
        self.pool.trim();
    }

    fn statistics(&self) -> Statistics {
        let ram::Common { phases, paging, .. } = &*self.builder.common;
        let (spare_vms, prefaulted_vms) = self.pool.count();
        Statistics {
            phases: phases.totals().collect(),
            faulted_pages: paging.faulted.load(Relaxed),
            prefetched_pages: paging.prefetched.load(Relaxed),
            spare_vms,
            prefaulted_vms,
        }
    }
}
