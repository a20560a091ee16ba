//! What a driver does for each of a sandbox's messages.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::{Error, ErrorKind, Moved, Result, Verification};
use coppice_devices::{BalloonReport, Counters, DeviceId};
use coppice_machine::{Drive, HostEndpoints, Machine, Snapshot, VolumeCopy};
use coppice_snapshot::{Base, PAGE_SIZE};

use super::{Baseline, Driver, Record};
use crate::attendant::{End, LentDrive};
use crate::call::{CallEnd, CallRequest};
use crate::equipment::Update;
use crate::messages::*;
use crate::pool::Used;
use crate::watch::WatchedCall;

impl Vm for Driver {
    fn status(&self) -> VmStatus {
        let condition = self.record.attendant.condition();
        VmStatus {
            stop_reason: condition.stop_reason,
            paused: condition.paused,
            pid: self.guest.pid(),
        }
    }

    fn loss(&self) -> Option<Loss> {
        let (reason, had_stopped) = self.record.attendant.loss()?;
        let baseline = self.record.baseline.as_ref().filter(|_| !had_stopped);
        Some(Loss {
            reason,
            last_state: baseline.map(|baseline| (baseline.snapshot.clone(), baseline.at)),
            has_worked: baseline.is_none_or(Baseline::has_worked),
        })
    }

    fn is_stalled(&self) -> bool {
        self.record.attendant.is_stalled() || self.line.bus.is_stalled()
    }

    fn unchanged_since(&self) -> Option<Arc<Snapshot>> {
        self.record.attendant.condition().check_running().ok()?;
        let baseline = self.record.baseline.as_ref().filter(|baseline| !baseline.has_worked())?;
        baseline.snapshot.check().ok().map(|()| baseline.snapshot.clone())
    }

    fn is_unobserved(&self) -> bool {
        let attendant = &self.record.attendant;
        let HostEndpoints { vsock_path, taps } = &attendant.resources.endpoints;
        let has_other_ways_in = vsock_path.is_some() || !taps.is_empty() || attendant.has_network();
        let is_running = attendant.condition().check_running().is_ok() && !self.is_stalled();
        is_running && !has_other_ways_in && attendant.calls.lock().is_empty()
    }

    fn machine(&self) -> &Arc<Machine> {
        &self.record.machine
    }

    fn capture(&mut self, capture: Capture) -> Result<Captured> {
        self.take_snapshot(capture)
    }

    fn revert(&mut self, target: &Arc<Snapshot>) -> Result<Option<Moved>> {
        self.move_to(target)
    }

    fn set_paused(&mut self, paused: bool) -> Result<()> {
        self.guest.set_paused(paused)
    }

    fn verify(&mut self) -> Result<Verification> {
        self.compare_with_baseline()
    }

    fn readiness(&self) -> Result<Readiness> {
        let condition = self.record.attendant.condition();
        condition.check_running()?;
        if condition.connected {
            return Ok(Readiness::Ready);
        }
        Ok(Readiness::Booting(self.line.bus.guest_time().unwrap_or_default()))
    }

    fn start_call(&mut self, request: CallRequest) -> Result<Box<dyn PendingCall>> {
        self.record.note_change();
        self.record.release.note_call();
        Ok(Box::new(WatchedCall::start(&self.line, request)?))
    }

    fn activity(&mut self) -> Result<Activity> {
        self.line.bus.activity()
    }

    fn change_device(&mut self, change: DeviceChange) -> Result<()> {
        let Self { guest, record, .. } = self;
        if matches!(
            change,
            DeviceChange::Balloon(_) | DeviceChange::Drive(..) | DeviceChange::Attach(..)
        ) {
            record.note_change();
        }
        match change {
            DeviceChange::Limit(limited, limit) => {
                let machine =
                    record.machine.changed(|it| it.limit(&limited).map(|to| *to = limit))?;
                guest.update(Update::Limit(limited.clone(), limit))?;
                record.attendant.resources.limits.lock().insert(limited, limit);
                record.machine = machine;
            }
            DeviceChange::Network(policy) => {
                let has_network = !policy.is_closed();
                record.attendant.set_policy(policy);
                let keep_the_old = |_: &_| {
                    record.attendant.set_policy(record.attendant.resources.uplink.policy());
                };
                guest.update(Update::Network(has_network)).inspect_err(keep_the_old)?;
            }
            DeviceChange::Balloon(balloon) => {
                let machine = record.machine.changed(|config| {
                    config.balloon = Some(balloon);
                    config.check_balloon()
                })?;
                guest.update(Update::Balloon(balloon))?;
                record.machine = machine;
            }
            DeviceChange::Drive(id, path) => self.replace_drive(id, &path)?,
            DeviceChange::Attach(base, volume) => self.attach_drive(base, volume)?,
            DeviceChange::CtrlAltDel => guest.update(Update::CtrlAltDel)?,
        }
        Ok(())
    }

    fn balloon_report(&self) -> Result<BalloonReport> {
        self.line.bus.balloon_report()
    }

    fn drive(&self, id: &str) -> Result<Drive> {
        self.record.attendant.condition().check_alive()?;
        self.record.present(&self.record.drives[self.record.drive_index(id)?])
    }

    fn type_on_console(&self, bytes: &[u8]) -> Result<usize> {
        Ok(self.line.bus.console_input(bytes)?.min(bytes.len()))
    }

    fn collect_counters(&self) {
        // If this fails, they are left for next time.
        self.record.count(self.line.bus.take_counters().unwrap_or_default());
    }

    fn measure(&mut self) -> Result<u64> {
        self.guest.measure()
    }

    fn dirty_disk_bytes(&self) -> Result<u64> {
        let record = &self.record;
        let saved = record.baseline.iter().flat_map(|baseline| &baseline.snapshot.drives);
        let blocks = |(lent, saved): (&Arc<_>, _)| Ok(record.present(lent)?.diff(saved).len());
        let blocks: Result<usize> = record.drives.iter().zip(saved).map(blocks).sum();
        Ok((blocks? * PAGE_SIZE) as u64)
    }

    fn release_clean_pages(&mut self, idle: Duration) -> Result<()> {
        if !self.record.release.is_due(idle) || self.is_stalled() {
            return Ok(());
        }
        self.record.release.note_done();
        let Some(baseline) = &self.record.baseline else { return Ok(()) };
        self.guest.release_clean_pages(&baseline.snapshot.memory)
    }

    fn stop(self: Box<Self>, end: CallEnd) {
        let Self { guest, mut record, .. } = *self;
        record.attendant.finish(End::Stopped("its VM is gone".into()), &end);
        // The next VM needs the path, even if this one is stuck.
        record.socket = None;
        guest.retire(Box::new(move |vm, counters| {
            record.attendant.hang_up();
            record.count(counters);
            let shape = record.machine.shape.clone();
            let Record { golden, slab, vm_pool, .. } = record;
            vm_pool.destroy_later(Used { vm, shape, golden, _slab: slab });
        }));
    }
}

impl Driver {
    fn attach_drive(&mut self, base: Base, volume: Option<VolumeCopy>) -> Result<()> {
        let Self { guest, record, .. } = self;
        let mut config = record.machine.config.clone();
        let drive = config.attach_drive(base.path().into(), volume)?;
        let lent = record.attendant.disks.lend(Drive::over(base, drive, &record.pools.disk), drive);
        guest.update(Update::Disk(drive.id.clone(), lent.info))?;
        record.drives.push(lent);
        record.machine = record.machine.with(config);
        Ok(())
    }

    fn replace_drive(&mut self, id: String, path: &Path) -> Result<()> {
        let Self { guest, record, .. } = self;
        let mut config = record.machine.config.clone();
        let drive = config.drive(&id)?;
        drive.path = path.into();
        let index = record.drive_index(&id)?;
        if index == 0 && record.machine.config.shared_image_bytes > 0 {
            return Err(ErrorKind::BadRequest.because(format_args!(
                "the drive {id:?} is an image's root, whose file the guest reads in place"
            )));
        }
        let lent = record.attendant.disks.lend(Drive::open(drive, &record.pools.disk)?, drive);
        guest.update(Update::Disk(id, lent.info))?;
        record.drives[index] = lent;
        record.machine = record.machine.with(config);
        Ok(())
    }
}

impl Record {
    fn drive_index(&self, id: &str) -> Result<usize> {
        let index = self.machine.config.own_drives().position(|drive| drive.id == id);
        let missing = coppice_devices::Error::Missing(DeviceId::Drive(id.into()));
        index.ok_or_else(|| ErrorKind::NotFound.because(missing))
    }

    /// A drive as it is at this moment.
    fn present(&self, lent: &LentDrive) -> Result<Drive> {
        let drive = lent.drive.try_lock_for(self.patience()).map(|drive| drive.clone());
        drive.ok_or_else(waiting_for_disk)
    }

    fn count(&self, counters: Vec<(DeviceId, Counters)>) {
        let mut totals = self.attendant.resources.counters.lock();
        for (device, counters) in counters {
            if self.machine.config.has(&device) {
                *totals.entry(device).or_default() += counters;
            }
        }
    }
}

fn waiting_for_disk() -> Error {
    ErrorKind::Host.because("the VM is waiting for a disk; it goes on when that answers")
}
