//! The monitor's side of a running VM. It keeps the snapshots and the drives, and gives the VM only
//! the pages and the state that it needs.

mod first_child;
mod messages;
mod release;
mod snapshots;
mod socket;

use std::borrow::Cow;
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use coppice_api::{ErrorKind, Result, host};
use coppice_machine::{Drive, Machine, Pools, Snapshot};
use coppice_snapshot::{Disk, Memory, Placement, Slab, memfd};

use crate::arch::BootSource;
use crate::attendant::{Attendant, LentDrive};
use crate::equipment::{Endpoints, Equipment, Restore};
use crate::guest::{Guest, Outfit, Spare, Start};
use crate::instance::PAUSE_LIMIT;
use crate::messages::{Launch, Resume};
use crate::pool::{Unused, VmPool};
use crate::ram;
use crate::watch::Line;
use release::Release;
use socket::HostSocket;

pub struct Driver {
    guest: Box<dyn Guest>,
    line: Arc<Line>,
    record: Record,
}

/// All that the monitor knows of a VM.
pub struct Record {
    attendant: Arc<Attendant>,
    /// With every change so far.
    machine: Arc<Machine>,
    drives: Vec<Arc<LentDrive>>,
    /// What it was at its last capture or revert, and so what "dirty" is measured from.
    baseline: Option<Baseline>,
    /// What it was booted in, until that is sealed as `first_base`, until that has a snapshot.
    boot_file: Option<File>,
    first_base: Option<Memory>,
    /// Its base, if that is a file on disk with no slab over it.
    golden: Option<Memory>,
    slab: Option<Arc<Slab>>,
    release: Release,
    socket: Option<HostSocket>,
    pools: Pools,
    vm_pool: Arc<VmPool>,
    common: Arc<ram::Common>,
    time_scale: u32,
}

struct Baseline {
    snapshot: Arc<Snapshot>,
    at: SystemTime,
    /// A call has been under way since, or a device has been changed.
    has_changed: bool,
}

impl Baseline {
    /// Whether the guest may have done something for its user since.
    fn has_worked(&self) -> bool {
        self.has_changed || !self.snapshot.devices.is_idle()
    }
}

impl Record {
    pub fn new(
        launch: &Launch,
        machine: &Arc<Machine>,
        vm_pool: Arc<VmPool>,
        common: Arc<ram::Common>,
        time_scale: u32,
    ) -> Result<Self> {
        Ok(Self {
            attendant: Attendant::new(launch.resources.clone(), &machine.config),
            machine: launch.resources.limited(machine)?,
            drives: Vec::new(),
            baseline: None,
            boot_file: None,
            first_base: None,
            golden: None,
            slab: None,
            release: Release::default(),
            socket: None,
            pools: launch.pools.clone(),
            vm_pool,
            common,
            time_scale,
        })
    }

    pub fn attendant(&self) -> Arc<Attendant> {
        self.attendant.clone()
    }

    /// Starts a kernel.
    pub fn boot(mut self, spare: Box<dyn Spare>, source: &BootSource) -> Result<Driver> {
        let open = |drive| Drive::open(drive, &self.pools.disk);
        self.lend(self.machine.config.own_drives().map(open).collect::<Result<_>>()?);
        let files = source.open()?;
        let ram = memfd("coppice-ram", self.machine.shape.memory_bytes())?;
        self.boot_file = Some(ram.try_clone().map_err(host("share the guest's RAM"))?);
        let guest = spare.boot(self.outfit()?, ram, files)?;
        Ok(self.drive(guest))
    }

    /// Goes on from a snapshot.
    pub fn resume(mut self, spare: Unused, resume: &Resume) -> Result<Driver> {
        let Resume { snapshot, placement, paused } = resume;
        let memory = &snapshot.memory;
        let is_plain = placement.slab.is_none() && !memory.base().is_in_memory();
        self.golden = is_plain.then(|| memory.base_alone());
        self.slab.clone_from(&placement.slab);
        if let Some(waiters) = memory.waiters() {
            self.attendant.page_waiters.get_or_init(|| waiters);
        }
        let is_prefaulted = spare.is_loaded
            || is_plain && spare.prefaulted.is_some_and(|it| it.shares_base(memory));
        let nothing = Placement { slab: None, copy: Vec::new() };
        let placement = if spare.is_loaded { &nothing } else { placement };
        let mut restore = self.begin_timeline(snapshot);
        restore.kvm.take_if(|_| spare.is_loaded);
        let start = Start { memory, placement, is_prefaulted, restore, paused: *paused };
        let guest = spare.vm.resume(self.outfit()?, start)?;
        self.set_baseline(snapshot);
        Ok(self.drive(guest))
    }

    fn drive(self, guest: Box<dyn Guest>) -> Driver {
        let line = Arc::new(Line { bus: guest.bus(), attendant: self.attendant.clone() });
        Driver { guest, line, record: self }
    }

    fn outfit(&mut self) -> Result<Outfit> {
        let resources = &self.attendant.resources;
        let bound = resources.endpoints.vsock_path.as_deref().map(HostSocket::bind);
        let (socket, vsock) = bound.transpose()?.unzip();
        self.socket = socket;
        Ok(Outfit {
            attendant: self.attendant.clone(),
            equipment: Equipment {
                config: self.machine.config.clone(),
                identity: resources.identity.clone(),
                disks: self.drives.iter().map(|drive| drive.info).collect(),
                has_network: self.attendant.has_network(),
                time_scale: self.time_scale,
            },
            endpoints: Endpoints { taps: resources.taps()?, vsock, image: self.shared_image()? },
        })
    }

    fn shared_image(&self) -> Result<Option<File>> {
        let bytes = self.machine.config.shared_image_bytes;
        let Some(root) = self.drives.first().filter(|_| bytes > 0) else { return Ok(None) };
        let root = root.drive.lock();
        let base = root.overlay().map(Disk::base).filter(|base| base.bytes() >= bytes);
        let base = base.ok_or_else(|| {
            ErrorKind::BadRequest.because("the machine shares more of its image than that has")
        })?;
        base.file().try_clone().map(Some).map_err(host("share the guest's image"))
    }

    /// Ends the calls under way, and lends the snapshot's drives under new ids. So nothing that the
    /// guest does until it is paused can reach them.
    fn begin_timeline<'a>(&mut self, snapshot: &'a Snapshot) -> Restore<'a> {
        self.lend(snapshot.drives.clone());
        self.release.note_restore();
        Restore {
            timeline: self.attendant.end_timeline(),
            kvm: Some(Cow::Borrowed(&snapshot.kvm)),
            devices: Cow::Borrowed(&snapshot.devices),
            disks: self.drives.iter().map(|drive| drive.info).collect(),
            limits: Vec::new(),
        }
    }

    fn lend(&mut self, drives: Vec<Drive>) {
        let drives = drives.into_iter().zip(self.machine.config.own_drives());
        let lend = |(drive, config)| self.attendant.disks.lend(drive, config);
        self.drives = drives.map(lend).collect();
    }

    /// Returns the one before.
    fn set_baseline(&mut self, snapshot: &Arc<Snapshot>) -> Option<Arc<Snapshot>> {
        let at = SystemTime::now();
        let new = Baseline { snapshot: snapshot.clone(), at, has_changed: false };
        self.baseline.replace(new).map(|old| old.snapshot)
    }

    fn note_change(&mut self) {
        self.baseline.iter_mut().for_each(|baseline| baseline.has_changed = true);
    }

    fn patience(&self) -> Duration {
        PAUSE_LIMIT.saturating_mul(self.time_scale)
    }
}
