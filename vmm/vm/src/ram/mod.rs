//! A VM's RAM: mapping it, and moving only the pages that changed between it and a snapshot.

mod capture;
mod copy_helper;
mod dirty;
mod discard;
mod first_capture;
mod hot;
mod paging;
mod phases;
mod prefault;
mod revert;
mod shared;
mod slot;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use coppice_api::{Result, host};
use coppice_devices::{Ram, WriteLog};
use coppice_snapshot::{Memory, PAGE_SIZE, Page, PageNumber, Placement, Slab, union};
use kvm_ioctls::{VcpuFd, VmFd};
use rustix::fs::{FsWord, fstatfs};
use rustix::mm::MapFlags;

use crate::arch::Shadowed;
use copy_helper::CopyHelper;
use dirty::{Bitmap, DirtyLog};
use first_capture::Conversion;
use hot::Hot;
use paging::Paging;
pub use phases::{Phase, PhaseTimer, Phases};
pub use prefault::Footprint;
use revert::Job;
pub use shared::Extent;
use slot::Slots;

/// How many pages a thread reverts before it looks for more.
const BATCH: usize = 32;

/// What all of a tenant's RAMs share.
pub struct Common {
    shadow_paging: bool,
    /// The memory that each shares with no other, summed.
    private_bytes: AtomicU64,
    copy_helper: CopyHelper,
    pub paging: coppice_snapshot::Paging,
    pub phases: Phases,
}

impl Common {
    pub fn new(shadow_paging: bool) -> Result<Arc<Self>> {
        let copy_helper = CopyHelper::new()?;
        Ok(Arc::new(Self {
            shadow_paging,
            private_bytes: AtomicU64::new(0),
            copy_helper,
            paging: Default::default(),
            phases: Phases::default(),
        }))
    }

    pub fn private_bytes(&self) -> u64 {
        self.private_bytes.load(Ordering::Relaxed)
    }
}

/// The RAM of one VM. Methods that touch its contents are called only while the VM is paused.
pub struct GuestRam {
    slots: Slots,
    log: DirtyLog,
    /// What the balloon has discarded since the log was last read.
    discarded: Option<Arc<WriteLog>>,
    hot: Hot,
    /// What is mapped before the first checkpoint: a shared memfd, which then becomes the base.
    boot_file: Option<File>,
    /// How far a first checkpoint that failed has got.
    conversion: Option<Conversion>,
    /// The base, if that is a file on disk with no slab over it.
    golden: Option<Memory>,
    /// The copies that a spare has been given.
    prefaulted: Option<Footprint>,
    slab: Option<Arc<Slab>>,
    paging: Option<Paging>,
    private: Private,
    /// It has been restored since copies were last given back.
    restored: bool,
    common: Arc<Common>,
}

impl GuestRam {
    /// Reserves `bytes` of RAM with nothing behind it yet.
    pub fn new(vm: Arc<VmFd>, bytes: u64, common: Arc<Common>) -> Result<Self> {
        let slots = Slots::new(vm, bytes)?;
        let private = Private { set: Bitmap::new(slots.pages()), bytes: 0, common: common.clone() };
        let log = DirtyLog::new(&slots);
        Ok(Self {
            slots,
            log,
            discarded: None,
            hot: Hot::default(),
            boot_file: None,
            conversion: None,
            golden: None,
            prefaulted: None,
            slab: None,
            paging: None,
            private,
            restored: false,
            common,
        })
    }

    pub fn common(&self) -> &Arc<Common> {
        &self.common
    }

    /// RAM as devices and loaders see it. Their writes are logged.
    pub fn for_devices(&self) -> &Ram {
        self.slots.ram()
    }

    /// Backs new RAM with zeros. Until the first capture, which takes all, no write is logged: with
    /// a log, KVM faults for the first read of a page and again for the first write. The `busy`
    /// ranges of bytes are about to be filled, and are spared most of their faults.
    pub fn map_zeros(&mut self, busy: &[Range<u64>]) -> Result<()> {
        self.take_prefaulted(None)?;
        let file = coppice_snapshot::memfd("coppice-ram", self.slots.bytes())?;
        self.slots.map(&file, 0..self.slots.pages(), MapFlags::SHARED)?;
        self.boot_file = Some(file);
        self.slots.allow_huge_pages();
        busy.iter().for_each(|bytes| self.slots.make_huge_pages(bytes));
        self.slots.log_writes(false)
    }

    /// Backs new RAM with `memory`. If a page of it turns out not to be readable, `fail` is told
    /// why, and must keep the guest from running on.
    pub fn map_memory(
        &mut self,
        memory: &Memory,
        placement: Placement,
        fail: impl Fn(String) + Send + 'static,
    ) -> Result<()> {
        let common = self.common.clone();
        let mut timer = common.phases.start();
        let plain = placement.slab.is_none() && !memory.base().is_in_memory();
        self.golden = plain.then(|| memory.base_alone());
        if !self.take_prefaulted(plain.then_some(memory))? {
            self.slots.map(memory.base().file(), 0..self.slots.pages(), MapFlags::PRIVATE)?;
        }
        self.paging = Paging::start(memory, &self.slots, self.common.clone(), fail)?;
        if let Some(slab) = &placement.slab {
            for run in slab.runs() {
                self.slots.map(slab.file(), run.clone(), MapFlags::PRIVATE)?;
            }
        }
        self.slab = placement.slab;
        self.restored = true;
        timer.end(Phase::Map);
        // Written without being read: a page that was never mapped is copied without the kernel
        // having to tell every VM in the process.
        let pages = self.slots.pages_mut(&placement.copy).zip(&placement.copy);
        let pairs = pages.map(|(page, &n)| Ok((page, memory.page(n)?)));
        let copy = |pairs: &mut [(&mut Page, &Page)]| {
            pairs.iter_mut().for_each(|(to, from)| to.copy_from_slice(*from));
        };
        common.copy_helper.share(&mut pairs.collect::<Result<Vec<_>>>()?, BATCH, copy, || ());
        self.private.add(&placement.copy);
        timer.end(Phase::Copy);
        Ok(())
    }

    /// The pages that the guest or a device may have written since the last capture or revert.
    fn dirty(&mut self) -> Result<Vec<PageNumber>> {
        self.log_discards();
        let dirty = self.log.read()?;
        self.private.add(&dirty);
        Ok(dirty)
    }

    /// Brings [`Self::private_bytes`] up to date. It is allowed while the VM runs.
    pub fn measure(&mut self) -> Result<()> {
        let Some(file) = &self.boot_file else { return self.dirty().map(drop) };
        let blocks = file.metadata().map_err(host("measure the guest's memory"))?.blocks();
        self.private.set_bytes(blocks * 512);
        Ok(())
    }

    /// RAM as it is now, given that it was `since` at the last capture or revert, and how many
    /// pages differ. On failure the dirty pages stay dirty.
    pub fn capture(
        &mut self,
        since: &Memory,
        room: u64,
        timer: &mut PhaseTimer<'_>,
    ) -> Result<(Memory, usize)> {
        let dirty = self.dirty()?;
        timer.end(Phase::DirtyLog);
        let jobs = dirty.iter().map(|&n| Ok(capture::Job::new(self.slots.page(n), since.page(n)?)));
        let mut jobs = jobs.collect::<Result<Vec<_>>>()?;
        let shelf = capture::Shelf::new(since.pool(), room);
        timer.end(Phase::Index);
        let protect = || self.log.clear(self.hot.pages()).inspect(|()| timer.end(Phase::Protect));
        let protected =
            self.common.copy_helper.share(&mut jobs, BATCH, |jobs| shelf.store(jobs), protect);
        shelf
            .check(dirty.len())
            .and(protected.map_err(Into::into))
            .inspect_err(|_| self.log.put_back(&dirty))?;
        timer.end(Phase::Copy);

        let mut memory = since.clone();
        let mut changed = Vec::with_capacity(dirty.len());
        let stored = dirty.iter().zip(jobs).filter_map(|(&page, job)| Some((page, job.stored?)));
        memory.insert(stored.inspect(|(page, _)| changed.push(*page)));
        let count = changed.len();
        self.hot.end_interval(changed);
        timer.end(Phase::Index);
        Ok((memory, count))
    }

    /// Makes RAM equal `target`, given that it was `since` at the last capture or revert. Returns
    /// how many pages had to change. On failure RAM is neither.
    pub fn revert(
        &mut self,
        since: &Memory,
        target: &Memory,
        vcpus: &[&VcpuFd],
        timer: &mut PhaseTimer<'_>,
    ) -> Result<usize> {
        let dirty = self.dirty()?;
        let read = |address| self.slots.page_at(address).map(|page| (page, self.slots.page(page)));
        let shadowed =
            self.common.shadow_paging.then(|| Shadowed::find(&read, vcpus)).transpose()?;
        timer.end(Phase::DirtyLog);
        let stale = union(since.diff(target), &dirty);
        let pages = self.slots.pages_mut(&stale).zip(&stale);
        let jobs = pages.map(|(page, &n)| {
            let in_file = target.visit_far(n).then(|| (target.base().file(), n.offset()));
            Ok(Job { page, wanted: target.page(n)?, in_file, changed: false })
        });
        let mut jobs = jobs.collect::<Result<Vec<_>>>()?;
        timer.end(Phase::Index);
        self.common.copy_helper.share(&mut jobs, BATCH, revert::pages, || {
            self.log.clear(self.hot.pages()).inspect(|()| timer.end(Phase::Protect))
        })?;
        let changed = stale.iter().zip(jobs).filter(|(_, job)| job.changed);
        let changed: Vec<_> = changed.map(|(&page, _)| page).collect();
        if shadowed.is_some_and(|shadowed| shadowed.include_any(&changed)) {
            self.slots.drop_shadow_tables()?;
        }
        self.private.add(&changed);
        self.restored = true;
        let count = changed.len();
        self.hot.end_interval(changed);
        timer.end(Phase::Copy);
        Ok(count)
    }

    /// Every page that differs from `since` without being dirty, and how many are dirty.
    pub fn untracked(&mut self, since: &Memory) -> Result<(Vec<PageNumber>, usize)> {
        let dirty = self.dirty()?;
        let mut untracked = Vec::new();
        let mut is_blank = since.blanks();
        let home = fstatfs(since.base().file()).map_err(host("examine the guest's memory"))?;
        let on_tmpfs = home.f_type == libc::TMPFS_MAGIC as FsWord;
        for page in (0..self.slots.pages()).map(PageNumber) {
            // On a tmpfs, where memfds are too, any access fills a hole, so one that is still there
            // proves that there was none. To look would be to allocate all of RAM.
            if on_tmpfs && is_blank(page) && !self.is_on_slab(page) {
                continue;
            }
            if since.page(page)? != self.slots.page(page) && dirty.binary_search(&page).is_err() {
                untracked.push(page);
            }
        }
        Ok((untracked, dirty.len()))
    }

    fn is_on_slab(&self, page: PageNumber) -> bool {
        self.slab.as_ref().is_some_and(|slab| slab.covers(page))
    }

    pub fn may_have_copies_to_give(&self) -> bool {
        self.restored
    }

    /// Drops the private copies of clean pages that equal the base, as rollbacks leave them.
    pub fn give_back(&mut self, since: &Memory) -> Result<()> {
        self.restored = false;
        let dirty = self.dirty()?;
        let mut idle = self.private.set.pages();
        // Dropping a copy shows what is mapped under it, so that must be the snapshot's page.
        idle.retain(|&page| {
            since.is_base(page)
                && !self.is_on_slab(page)
                && (dirty.binary_search(&page).is_err()
                    || since.page(page).is_ok_and(|old| old == self.slots.page(page)))
        });
        for run in idle.chunk_by(|a, b| a.0 + 1 == b.0) {
            self.slots.drop_copies(run[0].0..run[0].0 + run.len() as u32)?;
        }
        self.private.remove(&idle);
        Ok(())
    }

    /// The bytes that this VM shares with no other, as of the last look at what is dirty.
    pub fn private_bytes(&self) -> u64 {
        self.private.bytes
    }
}

impl Drop for GuestRam {
    fn drop(&mut self) {
        // KVM may still be waiting on a page. With no pager, that would put zeros in the base that
        // other VMs share, so if the base cannot be unmapped the pager stays.
        if self.paging.is_some() && self.slots.unmap().is_err() {
            std::mem::forget(self.paging.take());
        }
    }
}

/// The pages that a VM has its own copy of, for the tenant's memory budget.
struct Private {
    set: Bitmap,
    bytes: u64,
    common: Arc<Common>,
}

impl Private {
    fn add(&mut self, pages: &[PageNumber]) {
        let added = pages.iter().filter(|&&page| self.set.set(page, true)).count();
        self.set_bytes(self.bytes + (added * PAGE_SIZE) as u64);
    }

    fn remove(&mut self, pages: &[PageNumber]) {
        let removed = pages.iter().filter(|&&page| self.set.set(page, false)).count();
        self.set_bytes(self.bytes - (removed * PAGE_SIZE) as u64);
    }

    fn set_bytes(&mut self, bytes: u64) {
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        self.common.private_bytes.fetch_add(change, Ordering::Relaxed);
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        self.set_bytes(0);
    }
}
