//! Between a running VM and snapshots: capture, revert and verify.

use std::sync::Arc;

use coppice_api::{ErrorKind, LayerId, Moved, Result, UntrackedBlock, Verification, host};
use coppice_machine::Snapshot;
use coppice_snapshot::{Base, Memory, PAGE_SIZE, PageNumber};
use rustix::fs::{FsWord, fstatfs};

use super::first_child::FirstChild;
use super::{Driver, Record};
use crate::equipment::Restore;
use crate::messages::{Capture, Captured, Then};
use crate::ram::Phase;

/// The most differences of each kind that a [`Verification`] lists.
const MAX_LISTED: usize = 1000;

impl Driver {
    pub(super) fn take_snapshot(&mut self, capture: Capture) -> Result<Captured> {
        let Capture { room, then } = capture;
        let Self { guest, record, .. } = self;
        record.attendant.condition().check_alive()?;
        record.machine.check_can_be_saved()?;
        let is_in_worker = guest.pid().is_some();
        let mut still = guest.pause(true)?;
        let child =
            (is_in_worker && then == Then::Fork).then(|| FirstChild::begin(record)).flatten();
        let (kvm, mut devices) = still.save()?;
        if !record.attendant.calls.lock().is_empty() {
            devices.assume_processes();
        }
        let since = match &record.baseline {
            Some(baseline) => baseline.snapshot.check().map(|()| baseline.snapshot.memory.clone()),
            None => record.first_base(is_in_worker),
        };
        let since = since?;
        let stored = still.store_dirty(&since, room)?;
        let drives = record.drives.iter().map(|lent| lent.drive.lock().seal()).collect();
        if then == Then::End {
            still.stay_paused();
        }
        // A worker protects its pages and goes on, while they are entered here.
        drop(still);

        let mut timer = record.common.phases.start();
        let pages = stored.len();
        let mut memory = since.clone();
        memory.insert(stored.into_iter());
        timer.end(Phase::Index);
        let snapshot = Arc::new(Snapshot {
            id: LayerId::random(),
            origin: record.baseline.as_ref().map(|baseline| baseline.snapshot.origin()),
            machine: record.machine.clone(),
            memory,
            drives,
            kvm,
            devices,
        });
        if let Some(child) = child {
            child.finish(&snapshot, &record.vm_pool);
        }
        let since = record.set_baseline(&snapshot);
        record.first_base = None;
        Ok(Captured { snapshot, since: since.map(|since| since.id), pages })
    }

    pub(super) fn move_to(&mut self, target: &Arc<Snapshot>) -> Result<Option<Moved>> {
        let Self { guest, record, .. } = self;
        let since = record.baseline.as_ref().map(|baseline| baseline.snapshot.clone());
        let Some(since) = since.filter(|since| since.is_related(target)) else { return Ok(None) };
        let abandoned = std::mem::take(&mut record.drives);
        let mut limits = Vec::new();
        if !Arc::ptr_eq(&record.machine, &target.machine) {
            record.machine = record.attendant.resources.limited(&target.machine)?;
            limits = record.machine.config.limits().collect();
        }
        let restore = Restore { limits, ..record.begin_timeline(target) };
        let pages = guest.revert(&since.memory, &target.memory, restore)?;
        let drives = abandoned.iter().zip(&target.drives);
        let blocks = drives.map(|(old, saved)| old.drive.lock().diff(saved).len()).sum();
        record.set_baseline(target);
        Ok(Some(Moved { pages, blocks }))
    }

    pub(super) fn compare_with_baseline(&mut self) -> Result<Verification> {
        let Self { guest, record, .. } = self;
        let since = &record.baseline.as_ref().ok_or_else(|| {
            ErrorKind::WrongState.because("the sandbox has no snapshot to be compared with")
        })?;
        let since = &since.snapshot;
        since.check()?;
        let mut still = guest.pause(false)?;
        let dirty = still.dirty()?;
        let mut pages = record.pages_in_use(&since.memory)?;
        pages.retain(|page| dirty.binary_search(page).is_err());
        let mut untracked_pages = Vec::new();
        let mut readable = Ok(());
        still.read(pages, &mut |page, contents| match since.memory.page(page) {
            Ok(old) if old == contents || untracked_pages.len() == MAX_LISTED => {}
            Ok(_) => untracked_pages.push(page.0),
            Err(error) => readable = Err(error),
        })?;
        readable?;

        let mut blocks = 0;
        let mut untracked_blocks = Vec::new();
        let saved = since.drives.iter().zip(&record.machine.config.drives);
        for (lent, (saved, config)) in record.drives.iter().zip(saved) {
            let drive = lent.drive.lock();
            blocks += drive.overlay().map_or(0, |disk| disk.bytes().div_ceil(PAGE_SIZE as u64));
            let untracked = drive.untracked(saved)?.into_iter();
            let untracked = untracked.take(MAX_LISTED - untracked_blocks.len());
            untracked_blocks.extend(
                untracked.map(|block| UntrackedBlock { drive: config.id.clone(), block: block.0 }),
            );
        }
        Ok(Verification {
            clean: untracked_pages.is_empty() && untracked_blocks.is_empty(),
            pages: record.machine.shape.pages().into(),
            blocks,
            dirty_pages: dirty.len(),
            untracked_pages,
            untracked_blocks,
        })
    }
}

impl Record {
    /// The memfd of a booted guest that has stopped writing to it, as a base.
    fn first_base(&mut self, is_in_worker: bool) -> Result<Memory> {
        for lent in &self.drives {
            lent.drive.lock().overlay().map_or(Ok(()), |disk| disk.base().accept_as_it_is())?;
        }
        if let Some(file) = &self.boot_file {
            let file = file.try_clone().map_err(host("keep the guest's memory"))?;
            let seal = if is_in_worker { Base::seal_against_others } else { Base::seal };
            self.first_base = Some(Memory::new(seal(file)?, self.pools.memory.clone())?);
            self.boot_file = None;
        }
        let missing = || ErrorKind::Host.because("the VM has no memory of its own");
        self.first_base.clone().ok_or_else(missing)
    }

    /// The pages that a paused guest can have touched.
    fn pages_in_use(&self, since: &Memory) -> Result<Vec<PageNumber>> {
        let home = fstatfs(since.base().file()).map_err(host("examine the guest's memory"))?;
        let on_tmpfs = home.f_type == libc::TMPFS_MAGIC as FsWord;
        let mut is_blank = since.blanks();
        let is_on_slab = |page| self.slab.as_ref().is_some_and(|slab| slab.covers(page));
        // On a tmpfs, where memfds are too, any access fills a hole, so one that is still there
        // proves that there was none. To look would be to allocate all of RAM.
        let is_untouched = &mut |page| on_tmpfs && is_blank(page) && !is_on_slab(page);
        let all = (0..self.machine.shape.pages()).map(PageNumber);
        Ok(all.filter(|&page| !is_untouched(page)).collect())
    }
}
