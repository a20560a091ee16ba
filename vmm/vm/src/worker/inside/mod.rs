//! The life of a worker process, up to its guest's start.

mod baseline;
mod control;
mod owner;
mod prefault;
mod running;

use std::io;
use std::os::fd::{AsFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use coppice_api::{Result, host};
use coppice_confine::worker as confine;
use coppice_snapshot::{Faults, PageNumber};
use kvm_ioctls::Kvm;
use rustix::process::{PidfdFlags, Resource, Rlimit, getpid, getrlimit, pidfd_open, setrlimit};

use super::process;
use super::protocol::{Build, Built, Fittings, Preload, Purpose, Resume, ToSpare};
use super::window::Window;
use super::wire::Wire;
use crate::arch::{BootFiles, BootSource};
use crate::equipment::Endpoints;
use crate::instance::{BareVm, Instance};
use crate::ram::{self, Phase};
use baseline::Baseline;
use control::{Control, receive_command};
use owner::RemoteOwner;

/// The addresses that it may use besides its guest's RAM, a view of that RAM's base, and its image.
const OWN_ADDRESSES: u64 = 1 << 30;

/// A worker whose VM has no guest yet.
struct Spare {
    vm: BareVm,
    faults: Option<Faults>,
    owner: Arc<RemoteOwner>,
}

/// Runs a process that has just been forked, and has one thread and no other descriptors.
pub fn run([control, service, lifeline]: [OwnedFd; 3], seccomp: bool) -> io::Result<()> {
    process::hold(lifeline)?;
    rustix::thread::set_name(c"coppice-worker")?;
    // When memory runs out, the kernel is to end one sandbox and not the monitor with all of them,
    // which maps far more than it owns. A jail has no /proc for this.
    let _ = std::fs::write("/proc/self/oom_score_adj", "500");
    // SAFETY: it only sets a limit. Its few threads seldom allocate at once.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    let mut wire = Wire::new(control);
    let Build { facts, shape, purpose } = receive_command(&mut wire)?;
    // SAFETY: the descriptor has no other owner.
    let kvm = unsafe { Kvm::from_raw_fd(wire.take_file::<OwnedFd>()?.into_raw_fd()) };
    let window = Window::map(&wire.take_file()?)?;
    let pidfd = pidfd_open(getpid(), PidfdFlags::empty())?;
    let faults = (purpose == Purpose::Resume).then(Faults::new).and_then(Result::ok);
    limit_addresses(2 * shape.memory_bytes() + shape.image_slot_bytes + OWN_ADDRESSES)?;
    confine::give_up_paths().map_err(io::Error::other)?;

    let common = ram::Common::new(facts.shadow_paging).map_err(io::Error::other)?;
    let mut control = Control { wire, window, common: common.clone(), bus: None };
    let mut baseline = Baseline::new(shape.pages());
    let vm = match BareVm::new(&kvm, facts, shape, common) {
        Ok(vm) => vm,
        Err(error) => return control.answer::<()>(Err(error)),
    };
    drop(kvm);
    if seccomp {
        confine::filter_system_calls(purpose == Purpose::Boot).map_err(io::Error::other)?;
    }
    let has_faults = faults.is_some();
    let built = Built { pid: std::process::id(), regions: vm.ram.regions(), has_faults };
    let files: Vec<_> =
        [pidfd.as_fd()].into_iter().chain(faults.as_ref().map(AsFd::as_fd)).collect();
    control.answer_with_files(Ok(built), &files)?;
    drop(pidfd);

    // It outlasts a start that fails, since the monitor takes its socket's end for ours.
    let owner = Arc::new(RemoteOwner::new(Wire::new(service)));
    let spare = Spare { vm, faults, owner: owner.clone() };
    match spare.wait_for_guest(&mut control, &mut baseline)? {
        Ok(instance) => running::serve(instance, control, baseline),
        Err(error) => {
            control.answer::<()>(Err(error))?;
            // To end now would look like a crash, before the monitor has read the cause.
            control.receive()
        }
    }
}

fn limit_addresses(bytes: u64) -> io::Result<()> {
    let limit = Some(getrlimit(Resource::As).current.unwrap_or(u64::MAX).min(bytes));
    Ok(setrlimit(Resource::As, Rlimit { current: limit, maximum: limit })?)
}

impl Spare {
    /// It answers the monitor, unless the guest does not start.
    fn wait_for_guest(
        mut self,
        control: &mut Control,
        baseline: &mut Baseline,
    ) -> io::Result<Result<Instance>> {
        loop {
            match control.receive()? {
                ToSpare::Prefault(pages) => {
                    let base = control.wire.take_file()?;
                    control.window.prefault();
                    prefault::program();
                    let prefaulted = self.vm.prefault(&base, &pages);
                    control.answer(prefaulted.and_then(|()| baseline.set_base(base)))?;
                }
                ToSpare::Preload(part) => {
                    self.preload(control, baseline, &part)
                        .unwrap_or_else(|error| process::end(&error));
                }
                ToSpare::Boot(fittings, source) => return self.boot(control, fittings, source),
                ToSpare::Resume(fittings, resume) => {
                    return Ok(self.resume(control, baseline, fittings, &resume));
                }
            }
        }
    }

    fn preload(
        &mut self,
        control: &mut Control,
        baseline: &mut Baseline,
        Preload { is_prefaulted, pages, kvm }: &Preload<'_>,
    ) -> Result<()> {
        let ram = &mut self.vm.ram;
        let common = control.common.clone();
        let mut timer = common.phases.start();
        let base = control.take_base(*is_prefaulted)?;
        ram.lie_over(base.as_ref())?;
        base.map_or(Ok(()), |base| baseline.set_base(base))?;
        timer.end(Phase::Map);
        control.fill_pages(pages, ram)?;
        timer.end(Phase::Copy);
        baseline.set_own(pages.iter().copied(), true);
        self.faults = None;
        kvm.as_ref().map_or(Ok(()), |kvm| self.vm.preload_cpus(kvm))
    }

    fn boot(
        self,
        control: &mut Control,
        fittings: Fittings,
        source: BootSource,
    ) -> io::Result<Result<Instance>> {
        let wire = &mut control.wire;
        let endpoints = take_endpoints(wire, &fittings)?;
        let ram = wire.take_file()?;
        let kernel = wire.take_file()?;
        let initrd = source.initrd.as_ref().map(|_| wire.take_file()).transpose()?;
        let files = BootFiles { source, kernel, initrd };
        self.owner.note_start();
        let booted = self.vm.boot(self.owner, fittings.equipment, endpoints, ram, &files);
        if let Ok(instance) = &booted {
            control.bus = Some(instance.bus().clone());
            control.answer(Ok(()))?;
        }
        Ok(booted)
    }

    fn resume(
        self,
        control: &mut Control,
        baseline: &mut Baseline,
        fittings: Fittings,
        resume: &Resume<'_>,
    ) -> Result<Instance> {
        let Self { mut vm, faults, owner } = self;
        let common = control.common.clone();
        let mut timer = common.phases.start();
        let lacking = || host("take the monitor's descriptors");
        let endpoints = take_endpoints(&mut control.wire, &fittings).map_err(lacking())?;
        // Neither the faults nor a lazy base's descriptor outlast this.
        let faults = faults.filter(|_| resume.is_lazy);
        let base = control.take_base(resume.is_prefaulted)?;
        vm.ram.lie_over(base.as_ref())?;
        if let Some(base) = base {
            baseline.forget_base();
            match faults {
                Some(faults) => faults.watch(&vm.ram.regions())?,
                None => baseline.set_base(base)?,
            }
        }
        if let Some(runs) = &resume.slab_runs {
            vm.ram.map_slab(&control.wire.take_file().map_err(lacking())?, runs)?;
            baseline.set_own(runs.iter().cloned().flatten().map(PageNumber), true);
        }
        baseline.set_own(resume.copy.iter().copied(), true);
        timer.end(Phase::Map);

        control.fill_pages(&resume.copy, &mut vm.ram)?;
        timer.end(Phase::Copy);
        let mut instance = vm.equip(owner.clone(), &fittings.equipment, endpoints)?;
        control.bus = Some(instance.bus().clone());
        let mut paused = instance.start(&resume.restore, resume.paused)?;
        paused.restore_cpus(&resume.restore)?;
        owner.note_start();
        // Before the guest goes on, since its vCPU may take this thread's core.
        control.answer(Ok(())).map_err(host("answer the monitor"))?;
        drop(paused);
        Ok(instance)
    }
}

fn take_endpoints(wire: &mut Wire, fittings: &Fittings) -> io::Result<Endpoints> {
    let taps = fittings.taps.iter().map(|id| Ok((id.clone(), wire.take_file()?)));
    let taps = taps.collect::<io::Result<_>>()?;
    let vsock = fittings.has_listener.then(|| wire.take_file()).transpose()?;
    let image = fittings.has_image.then(|| wire.take_file()).transpose()?;
    Ok(Endpoints { taps, vsock, image })
}
