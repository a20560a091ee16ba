//! The hypervisor of [`Guest`]s. Their snapshots are real ones, which the store can keep.

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use coppice_api::{ErrorKind, LayerId, Moved, Result, SandboxId, Verification};
use coppice_devices::BalloonReport;
use coppice_machine::arch::{CpuModel, CpuTemplate, KvmState};
use coppice_machine::{Drive, Machine, Snapshot};
use coppice_protocol::{Exec, Program, Task};
use coppice_snapshot::{Base, Memory, memfd};
use coppice_vm::{
    Activity, BootSource, CallEnd, CallRequest, Capture, Captured, DeviceChange, Hypervisor,
    Launch, Loss, PendingCall, Readiness, Resume, Statistics, Then, Vm, VmStatus,
};
use parking_lot::Mutex;

use crate::faults::{Faults, Step};
use crate::guest::Guest;

#[derive(Default)]
pub struct InMemory {
    pub faults: Arc<Faults>,
    cpu: Arc<CpuModel>,
    guests: Mutex<Vec<Weak<Mutex<Guest>>>>,
    /// The host names of the guests that have been told to hang.
    hung: Arc<Mutex<HashSet<String>>>,
}

struct InMemoryVm {
    guest: Arc<Mutex<Guest>>,
    hostname: String,
    machine: Arc<Machine>,
    baseline: Option<Arc<Snapshot>>,
    /// It has had a call since then.
    has_worked: bool,
    paused: bool,
    has_lost_worker: Cell<bool>,
    faults: Arc<Faults>,
    hung: Arc<Mutex<HashSet<String>>>,
}

impl InMemory {
    pub fn count_vms(&self) -> usize {
        self.live_guests().len()
    }

    /// Whether a `hang` has reached this sandbox's guest since it was last asked.
    pub fn take_hang(&self, sandbox: SandboxId) -> bool {
        self.hung.lock().remove(&sandbox.to_string())
    }

    fn live_guests(&self) -> Vec<Arc<Mutex<Guest>>> {
        self.guests.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn start(&self, launch: &Launch, machine: Arc<Machine>, memory: Memory) -> InMemoryVm {
        let guest = Arc::new(Mutex::new(Guest::new(memory)));
        self.guests.lock().push(Arc::downgrade(&guest));
        InMemoryVm {
            guest,
            hostname: launch.resources.identity.hostname.clone(),
            machine,
            baseline: None,
            has_worked: false,
            paused: false,
            has_lost_worker: Cell::new(false),
            faults: self.faults.clone(),
            hung: self.hung.clone(),
        }
    }
}

impl Hypervisor for InMemory {
    fn cpu(&self) -> &Arc<CpuModel> {
        &self.cpu
    }

    fn shape_cpu(&self, _: &CpuTemplate, _: bool) -> Result<Arc<CpuModel>> {
        Ok(self.cpu.clone())
    }

    fn check_can_run(&self, _: &CpuModel) -> Result<()> {
        self.faults.pass(Step::CheckCpu)
    }

    fn boot(&self, launch: Launch, machine: Arc<Machine>, _: &BootSource) -> Result<Box<dyn Vm>> {
        let base = Base::seal(memfd("guest", machine.shape.memory_bytes())?)?;
        let memory = Memory::new(base, launch.pools.memory.clone())?;
        Ok(Box::new(self.start(&launch, machine, memory)))
    }

    fn resume(&self, launch: Launch, resume: Resume) -> Result<Box<dyn Vm>> {
        self.faults.pass(Step::Resume)?;
        let Resume { snapshot, paused, .. } = resume;
        let vm = self.start(&launch, snapshot.machine.clone(), snapshot.memory.clone());
        Ok(Box::new(InMemoryVm { baseline: Some(snapshot), paused, ..vm }))
    }

    fn private_bytes(&self) -> u64 {
        self.live_guests().iter().map(|guest| guest.lock().private_bytes).sum()
    }

    fn wait_for_destruction(&self) {}

    fn trim(&self) {}

    fn statistics(&self) -> Statistics {
        Statistics::default()
    }
}

fn no_devices<T>() -> Result<T> {
    Err(ErrorKind::WrongState.because("an in-memory VM has no devices"))
}

impl InMemoryVm {
    fn reach_worker(&self) -> Result<()> {
        if self.has_lost_worker.get() || self.faults.ends_worker() {
            self.has_lost_worker.set(true);
            return Err(ErrorKind::Host.because("its worker process ended"));
        }
        Ok(())
    }
}

impl Vm for InMemoryVm {
    fn status(&self) -> VmStatus {
        let stop_reason = self.guest.lock().stop_reason.clone();
        VmStatus { stop_reason, paused: self.paused, pid: None }
    }

    fn loss(&self) -> Option<Loss> {
        Some(Loss {
            reason: self.reach_worker().err()?.to_string(),
            last_state: self.baseline.clone().map(|baseline| (baseline, SystemTime::now())),
            has_worked: self.has_worked,
        })
    }

    fn is_stalled(&self) -> bool {
        false
    }

    fn unchanged_since(&self) -> Option<Arc<Snapshot>> {
        self.baseline.clone().filter(|_| !self.has_worked)
    }

    fn is_unobserved(&self) -> bool {
        self.guest.lock().is_unobserved()
    }

    fn machine(&self) -> &Arc<Machine> {
        &self.machine
    }

    fn capture(&mut self, capture: Capture) -> Result<Captured> {
        self.reach_worker()?;
        self.faults.pass(Step::Capture)?;
        let (memory, pages) = self.guest.lock().capture()?;
        self.paused |= capture.then == Then::End;
        self.has_worked = !self.is_unobserved();
        let snapshot = Arc::new(Snapshot {
            id: LayerId::random(),
            origin: self.baseline.as_ref().map(Snapshot::origin),
            machine: self.machine.clone(),
            memory,
            drives: Vec::new(),
            kvm: KvmState::default(),
            devices: coppice_devices::State::default(),
        });
        let since = self.baseline.replace(snapshot.clone()).map(|baseline| baseline.id);
        Ok(Captured { snapshot, since, pages })
    }

    fn revert(&mut self, target: &Arc<Snapshot>) -> Result<Option<Moved>> {
        self.reach_worker()?;
        if !self.baseline.as_ref().is_some_and(|baseline| baseline.is_related(target)) {
            return Ok(None);
        }
        self.guest.lock().stop_reason = Some("a restore failed half way".into());
        self.faults.pass(Step::Revert)?;
        self.baseline = Some(target.clone());
        self.has_worked = false;
        Ok(Some(Moved { pages: self.guest.lock().revert(target), blocks: 0 }))
    }

    fn set_paused(&mut self, paused: bool) -> Result<()> {
        self.reach_worker()?;
        self.paused = paused;
        Ok(())
    }

    fn verify(&mut self) -> Result<Verification> {
        self.reach_worker()?;
        no_devices()
    }

    fn readiness(&self) -> Result<Readiness> {
        self.reach_worker()?;
        self.guest.lock().check_running().map(|()| Readiness::Ready)
    }

    fn start_call(&mut self, request: CallRequest) -> Result<Box<dyn PendingCall>> {
        self.reach_worker()?;
        self.faults.pass(Step::StartCall)?;
        assert!(!self.paused, "a call came after the last capture");
        let Task::Run(Exec { program: Program::Shell(command), .. }, _) = request.task else {
            panic!("the guest runs only shell commands");
        };
        self.has_worked = true;
        let call = self.guest.lock().run(&command)?;
        if command.ends_with("hang") {
            self.hung.lock().insert(self.hostname.clone());
        }
        Ok(Box::new(call))
    }

    fn activity(&mut self) -> Result<Activity> {
        Ok(Activity::Quiet)
    }

    fn change_device(&mut self, _: DeviceChange) -> Result<()> {
        self.reach_worker()
    }

    fn balloon_report(&self) -> Result<BalloonReport> {
        no_devices()
    }

    fn drive(&self, _: &str) -> Result<Drive> {
        no_devices()
    }

    fn type_on_console(&self, _: &[u8]) -> Result<usize> {
        no_devices()
    }

    fn collect_counters(&self) {}

    fn measure(&mut self) -> Result<u64> {
        Ok(self.guest.lock().private_bytes)
    }

    fn dirty_disk_bytes(&self) -> Result<u64> {
        Ok(0)
    }

    fn release_clean_pages(&mut self, _: Duration) -> Result<()> {
        Ok(())
    }

    fn stop(self: Box<Self>, end: CallEnd) {
        self.guest.lock().end_calls(&end);
    }
}
