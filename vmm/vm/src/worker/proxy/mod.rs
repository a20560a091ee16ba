//! A worker, as its driver sees it.

mod guest;
mod still;

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use coppice_api::{ErrorKind, Result, host};
use coppice_confine::monitor::Role;
use coppice_machine::Shape;
use coppice_snapshot::{Base, Faults, Memory, PageNumber};
use rustix::event::Timespec;
use rustix::net::SocketType;

use super::process::{Lifeline, wait_for_end};
use super::protocol::{Build, Built, Fittings, Preload, Purpose, Resume, ToGuest, ToSpare};
use super::remote::{Remote, TICK};
use super::service;
use super::spawner::Spawner;
use super::window::Window;
use super::wire::{self, Wire};
use crate::arch::{BootFiles, BootSource, Host};
use crate::call::MAX_BACKLOG;
use crate::equipment::Endpoints;
use crate::guest::{Guest, Outfit, Part, Retired, Spare, Start};
use crate::ram::{self, Paging};

/// Far longer than a process takes to end, unless it waits for a disk.
const END_LIMIT: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

/// Dropping it kills the process, and waits for its end.
pub struct Worker {
    remote: Arc<Remote>,
    pid: u32,
    pidfd: OwnedFd,
    regions: Vec<(usize, Range<u32>)>,
    /// Those of its process, until it is known whether they are needed.
    faults: Option<Faults>,
    paging: Option<Paging>,
}

impl Worker {
    /// Has a process made, and waits until that has built its VM.
    pub fn spawn(
        spawner: &Spawner,
        host_kvm: &Host,
        common: &Arc<ram::Common>,
        shape: &Shape,
        purpose: Purpose,
        time_scale: u32,
    ) -> Result<Self> {
        let window_file = Window::file()?;
        let connect = || {
            let window = Window::map(&window_file)?;
            let (control, their_control) = wire::pair(SocketType::STREAM)?;
            let (service, their_service) = wire::pair(SocketType::STREAM)?;
            let (lifeline, their_lifeline) = Lifeline::new()?;
            let wire = Wire::ticking(control, TICK)?;
            spawner.start_worker([their_control, their_service, their_lifeline])?;
            let remote =
                Remote::new(wire, window, lifeline, common.clone(), shape.pages(), time_scale);
            io::Result::Ok((Arc::new(remote), service))
        };
        let (remote, service) = connect().map_err(host("start a worker"))?;

        // SAFETY: `host_kvm` keeps it open.
        let kvm = unsafe { BorrowedFd::borrow_raw(host_kvm.kvm.as_raw_fd()) };
        let build = Build { facts: host_kvm.facts.clone(), shape: shape.clone(), purpose };
        let mut turn = remote.turn()?;
        let Built { pid, regions, has_faults } = turn.ask(&build, &[kvm, window_file.as_fd()])?;
        let wire = &mut turn.control.wire;
        let pidfd = wire.take_file().map_err(host("take a worker's descriptor"))?;
        let faults = has_faults.then(|| wire.take_file()).transpose();
        let faults = faults.map_err(host("take a worker's descriptor"))?;
        // Its devices' state may hold all the input that its guest has not read.
        wire.distrust(MAX_BACKLOG + (16 << 20) + 5 * shape.pages() as usize);
        drop(turn);

        let this = Self { remote: remote.clone(), pid, pidfd, regions, faults, paging: None };
        let serve = move || service::serve(service, &remote);
        Role::Device.spawn("worker-service", serve).map_err(host("start a thread"))?;
        Ok(this)
    }

    /// Returns what the worker is to be told, and the descriptors that go with that.
    fn fit(&self, outfit: Outfit) -> Result<(Fittings, Vec<OwnedFd>)> {
        let Outfit { attendant, mut equipment, endpoints } = outfit;
        let Endpoints { taps, vsock, image } = endpoints;
        self.remote.attendant.get_or_init(|| attendant);
        for drive in &mut equipment.config.drives {
            if drive.vhost_user {
                return Err(ErrorKind::BadRequest.because(format_args!(
                    "the vhost-user drive {:?} needs a sandbox that runs in the monitor's process",
                    drive.id
                )));
            }
            drive.path = PathBuf::new();
        }
        let has_listener = vsock.is_some();
        let has_image = image.is_some();
        let (taps, mut files): (_, Vec<_>) = taps.into_iter().unzip();
        files.extend(vsock.map(OwnedFd::from));
        files.extend(image.map(OwnedFd::from));
        Ok((Fittings { equipment, taps, has_listener, has_image }, files))
    }

    fn page_in(&mut self, memory: &Memory) -> Result<()> {
        let faults = self
            .faults
            .take()
            .ok_or_else(|| ErrorKind::Host.because("a worker has no userfaultfd"))?;
        let remote = self.remote.clone();
        let common = remote.common.clone();
        let fail = move |why| remote.stop(why);
        self.paging = Some(Paging::start(memory, faults, self.regions.clone(), common, fail)?);
        Ok(())
    }
}

impl Spare for Worker {
    fn prefault(&mut self, base: &Base, pages: &[PageNumber]) -> Result<()> {
        let mut turn = self.remote.turn()?;
        turn.control.window.prefault();
        turn.ask(&ToSpare::Prefault(pages.into()), &[base.file().as_fd()])
    }

    fn preload(&mut self, Part { memory, pages, is_prefaulted, kvm }: Part<'_>) -> Result<()> {
        let preload = Preload { is_prefaulted, pages: pages.into(), kvm: kvm.map(Cow::Borrowed) };
        let base = (!is_prefaulted).then(|| memory.base().file().as_fd());
        let mut turn = self.remote.turn()?;
        turn.tell(&ToSpare::Preload(preload.into()), base.as_slice())?;
        turn.give_pages(pages, memory)
    }

    fn boot(
        mut self: Box<Self>,
        outfit: Outfit,
        ram: File,
        BootFiles { source, kernel, initrd }: BootFiles,
    ) -> Result<Box<dyn Guest>> {
        self.faults = None;
        let (fittings, mut files) = self.fit(outfit)?;
        files.extend([ram, kernel].into_iter().chain(initrd).map(OwnedFd::from));
        let as_text = |path: PathBuf| PathBuf::from(path.to_string_lossy().into_owned());
        let source = BootSource {
            kernel: as_text(source.kernel),
            initrd: source.initrd.map(as_text),
            command_line: source.command_line,
        };
        let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
        self.remote.turn()?.ask::<()>(&ToSpare::Boot(fittings, source), &files)?;
        Ok(self)
    }

    fn resume(mut self: Box<Self>, outfit: Outfit, start: Start<'_>) -> Result<Box<dyn Guest>> {
        let Start { memory, placement, is_prefaulted, restore, paused } = start;
        let (fittings, own_files) = self.fit(outfit)?;
        if memory.is_lazy() {
            self.page_in(memory)?;
        }
        let slab = placement.slab.as_deref();
        let mut files: Vec<_> = own_files.iter().map(AsFd::as_fd).collect();
        files.extend((!is_prefaulted).then(|| memory.base().file().as_fd()));
        files.extend(slab.map(|slab| slab.file().as_fd()));
        let resume = Resume {
            is_prefaulted,
            is_lazy: memory.is_lazy(),
            slab_runs: slab.map(|slab| slab.runs().into()),
            copy: (&placement.copy).into(),
            restore,
            paused,
        };
        let mut turn = self.remote.turn()?;
        turn.tell(&ToSpare::Resume(fittings, resume.into()), &files)?;
        turn.give_pages(&placement.copy, memory)?;
        // Its guest would otherwise start on this core, and keep the answer waiting.
        turn.control.wire.linger();
        turn.answer::<()>(None)?;
        drop(turn);
        // Whoever closes it last waits a while, which must not be the worker before its guest runs.
        self.faults = None;
        Ok(self)
    }
}

impl Retired for Worker {
    fn footprint(&mut self, _: &Base) -> Option<Vec<PageNumber>> {
        let pages = self.remote.ask_briefly::<Option<Vec<_>>>(&ToGuest::Footprint).ok()??;
        self.remote.check_pages(&pages).ok().map(|()| pages)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.remote.lifeline.cut();
        // KVM may still be waiting on a page. With no pager, that would put zeros in the base that
        // other VMs share, so the pager stays for as long as the process does.
        wait_for_end(&self.pidfd, self.paging.is_none().then_some(&END_LIMIT));
        self.remote.share.lock().set(0);
    }
}
