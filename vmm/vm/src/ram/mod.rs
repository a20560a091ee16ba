//! A VM's RAM: mapping it, and moving only the pages that changed between it and a snapshot.

mod capture;
mod copy_helper;
mod dirty;
mod discard;
mod first_capture;
mod hot;
mod image;
mod paging;
mod phases;
mod prefault;
mod private;
mod revert;
mod shared;
mod slot;
mod source;

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use coppice_api::{Result, host};
use coppice_devices::{Ram, WriteLog};
use coppice_snapshot::{Faults, Memory, Page, PageNumber, covers, union};
use kvm_ioctls::{VcpuFd, VmFd};
use rustix::mm::MapFlags;

use crate::arch::Shadowed;
pub use capture::{Job as CaptureJob, Shelf, Stored};
use copy_helper::CopyHelper;
pub use dirty::Bitmap;
use dirty::DirtyLog;
use hot::Hot;
pub use image::ImageSlot;
pub use paging::Paging;
pub use phases::{Phase, PhaseTotals, Phases};
pub use prefault::MOST_PREFAULTED;
use private::Private;
pub use private::Share;
use revert::Job;
pub use shared::Extent;
use slot::Slots;
pub use source::Source;

/// How many pages a thread reverts before it looks for more.
const BATCH: usize = 32;

/// What all the RAMs of a process share.
pub struct Common {
    shadow_paging: bool,
    /// The memory that each shares with no other, summed.
    pub private_bytes: Arc<AtomicU64>,
    copy_helper: CopyHelper,
    pub paging: coppice_snapshot::Paging,
    pub phases: Phases,
}

impl Common {
    pub fn new(shadow_paging: bool) -> Result<Arc<Self>> {
        let copy_helper = CopyHelper::new()?;
        Ok(Arc::new(Self {
            shadow_paging,
            private_bytes: Arc::default(),
            copy_helper,
            paging: Default::default(),
            phases: Phases::default(),
        }))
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
    /// How many slots a first checkpoint that failed has mapped privately.
    private_slots: usize,
    /// The copies that a spare has been given.
    prefaulted: Option<Vec<PageNumber>>,
    /// Where a slab is mapped over the base.
    slab_runs: Vec<Range<u32>>,
    paging: Option<Paging>,
    private: Private,
    common: Arc<Common>,
}

impl GuestRam {
    /// Reserves `bytes` of RAM with nothing behind it yet.
    pub fn new(vm: Arc<VmFd>, bytes: u64, common: Arc<Common>) -> Result<Self> {
        let slots = Slots::new(vm, bytes)?;
        let share = Share::of(common.private_bytes.clone());
        let private = Private { set: Bitmap::new(slots.pages()), share };
        let log = DirtyLog::new(&slots);
        Ok(Self {
            slots,
            log,
            discarded: None,
            hot: Hot::default(),
            boot_file: None,
            private_slots: 0,
            prefaulted: None,
            slab_runs: Vec::new(),
            paging: None,
            private,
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

    /// The address at which each range of pages lies.
    pub fn regions(&self) -> Vec<(usize, Range<u32>)> {
        self.slots.iter().map(|slot| (slot.region.as_ptr().addr(), slot.pages.clone())).collect()
    }

    /// Backs new RAM with an empty memfd. Until the first capture, which takes all, no write is logged: with
    /// a log, KVM faults for the first read of a page and again for the first write. The `busy`
    /// ranges of bytes are about to be filled, and are spared most of their faults.
    pub fn map_zeros(&mut self, file: File, busy: &[Range<u64>]) -> Result<()> {
        self.slots.map(&file, 0..self.slots.pages(), MapFlags::SHARED)?;
        self.boot_file = Some(file);
        self.slots.allow_huge_pages();
        busy.iter().for_each(|bytes| self.slots.make_huge_pages(bytes));
        self.slots.log_writes(false)
    }

    /// Backs new RAM with a snapshot's base, in place of anything that a spare was given. With no
    /// `base`, it keeps the one on which it is prefaulted.
    pub fn lie_over(&mut self, base: Option<&File>) -> Result<()> {
        let Some(file) = base else {
            self.private.add(&self.prefaulted.take().unwrap_or_default());
            return Ok(());
        };
        if self.prefaulted.take().is_some() || self.private_bytes() > 0 {
            self.private.remove(&self.private.set.pages());
            // KVM logs a page that it maps writable.
            self.log.read().and_then(|_| self.log.clear([].into_iter()))?;
        }
        self.slots.map(file, 0..self.slots.pages(), MapFlags::PRIVATE)
    }

    /// Serves the faults on the lazy base of `memory`, before any slab is mapped over it. If a page
    /// turns out not to be readable, `fail` is told why, and must keep the guest from running on.
    pub fn page_in(
        &mut self,
        memory: &Memory,
        fail: impl Fn(String) + Send + 'static,
    ) -> Result<()> {
        let faults = Faults::new()?;
        faults.watch(&self.regions())?;
        let common = self.common.clone();
        self.paging = Some(Paging::start(memory, faults, self.regions(), common, fail)?);
        Ok(())
    }

    pub fn map_slab(&mut self, file: &File, runs: &[Range<u32>]) -> Result<()> {
        self.slab_runs = runs.into();
        runs.iter().try_for_each(|run| self.slots.map(file, run.clone(), MapFlags::PRIVATE))
    }

    /// Ascending pages of new RAM, to be written without being read: a page that was never mapped
    /// is copied without the kernel having to tell every VM in the process.
    pub fn pages_to_fill(&mut self, pages: &[PageNumber]) -> impl Iterator<Item = &mut Page> {
        self.private.add(pages);
        self.slots.pages_mut(pages)
    }

    /// Fills those from `memory`.
    pub fn fill(&mut self, pages: &[PageNumber], memory: &Memory) -> Result<()> {
        let common = self.common.clone();
        let pairs = self.pages_to_fill(pages).zip(pages).map(|(to, &n)| Ok((to, memory.page(n)?)));
        let copy = |pairs: &mut [(&mut Page, &Page)]| {
            pairs.iter_mut().for_each(|(to, from)| to.copy_from_slice(*from));
        };
        common.copy_helper.share(&mut pairs.collect::<Result<Vec<_>>>()?, BATCH, copy, || ());
        Ok(())
    }

    pub fn page(&self, page: PageNumber) -> &Page {
        self.slots.page(page)
    }

    /// The pages that the guest or a device may have written since the last capture or revert.
    pub fn dirty(&mut self) -> Result<Vec<PageNumber>> {
        self.log_discards();
        let dirty = self.log.read()?;
        self.private.add(&dirty);
        Ok(dirty)
    }

    /// Brings [`Self::private_bytes`] up to date. It is allowed while the VM runs.
    pub fn measure(&mut self) -> Result<()> {
        let Some(file) = &self.boot_file else { return self.dirty().map(drop) };
        let file = rustix::fs::fstat(file).map_err(host("measure the guest's memory"))?;
        self.private.share.set(file.st_blocks.cast_unsigned() * 512);
        Ok(())
    }

    /// Stores the pages in which RAM differs from `since`, its last capture or revert. On failure the
    /// dirty pages stay dirty.
    pub fn capture<'a>(&mut self, since: &'a Memory, room: u64) -> Result<Stored<'a>> {
        let common = self.common.clone();
        let timer = &mut common.phases.start();
        let dirty = self.dirty()?;
        timer.end(Phase::DirtyLog);
        let jobs = dirty.iter().map(|&n| Ok(capture::Job::new(self.slots.page(n), since.page(n)?)));
        let mut jobs = jobs.collect::<Result<Vec<_>>>()?;
        let shelf = capture::Shelf::new(since.pool(), room);
        timer.end(Phase::Index);
        let protect = || self.log.clear(self.hot.pages()).inspect(|_| timer.end(Phase::Protect));
        let protected =
            self.common.copy_helper.share(&mut jobs, BATCH, |jobs| shelf.store(jobs), protect);
        let writable = shelf
            .check(dirty.len())
            .and(protected.map_err(Into::into))
            .inspect_err(|_| self.log.put_back(&dirty))?;
        timer.end(Phase::Copy);

        let stored = dirty.iter().zip(jobs).filter_map(|(&page, job)| Some((page, job.stored?)));
        let stored: Vec<_> = stored.collect();
        self.hot.end_interval(&dirty, stored.iter().map(|(page, _)| *page).collect(), writable);
        Ok(stored)
    }

    /// Ends a capture that was made elsewhere, of all that is [dirty](Self::dirty).
    pub fn mark_captured(&mut self, dirty: &[PageNumber], changed: Vec<PageNumber>) {
        let mut timer = self.common.phases.start();
        // If this fails the pages merely stay dirty.
        let writable = self.log.clear(self.hot.pages()).unwrap_or_default();
        self.hot.end_interval(dirty, changed, writable);
        timer.end(Phase::Protect);
    }

    /// Makes RAM equal `target`, given the pages in which that differs from the last capture or
    /// revert. Returns how many pages had to change. On failure RAM is neither.
    pub fn revert(
        &mut self,
        differing: Vec<PageNumber>,
        target: &impl Source,
        vcpus: &[&VcpuFd],
    ) -> Result<usize> {
        let common = self.common.clone();
        let timer = &mut common.phases.start();
        let dirty = self.dirty()?;
        let read = |address| self.slots.page_at(address).map(|page| (page, self.slots.page(page)));
        let shadowed =
            self.common.shadow_paging.then(|| Shadowed::find(&read, vcpus)).transpose()?;
        timer.end(Phase::DirtyLog);

        let stale = union(differing, &dirty);
        let mut near = Vec::with_capacity(stale.len());
        let mut far = Vec::new();
        for (page, &number) in self.slots.pages_mut(&stale).zip(&stale) {
            match target.find(number)? {
                Some(wanted) => {
                    let in_file = target.quicker_file(number);
                    near.push(Job { in_file, ..Job::new(number, page, wanted) });
                }
                None => far.push((number, page)),
            }
        }
        timer.end(Phase::Index);

        let numbers: Vec<_> = far.iter().map(|(number, _)| *number).collect();
        let mut far = far.into_iter();
        let mut changed = Vec::new();
        let mut writable = Vec::new();
        let protect = || self.log.clear(self.hot.pages()).inspect(|_| timer.end(Phase::Protect));
        let revert_near = || {
            writable = common.copy_helper.share(&mut near, BATCH, revert::pages, protect)?;
            Ok(())
        };
        target.fetch(&numbers, revert_near, |contents| {
            let pairs = contents.iter().zip(far.by_ref());
            let jobs = pairs.map(|(wanted, (number, page))| Job::new(number, page, wanted));
            let mut jobs: Vec<_> = jobs.collect();
            revert::pages(&mut jobs);
            changed.extend(revert::changed(&jobs));
        })?;
        let changed = union(revert::changed(&near).collect(), &changed);
        if shadowed.is_some_and(|shadowed| shadowed.include_any(&changed)) {
            self.slots.drop_shadow_tables()?;
        }
        self.private.add(&changed);
        let count = changed.len();
        self.hot.end_interval(&dirty, changed, writable);
        timer.end(Phase::Copy);
        Ok(count)
    }

    /// Drops the private copies of clean pages that equal the base, as rollbacks leave them.
    pub fn give_back(&mut self, since: &impl Source) -> Result<()> {
        let dirty = self.dirty()?;
        let mut idle = self.private.set.pages();
        // Dropping a copy shows what is mapped under it, so that must be the snapshot's page.
        idle.retain(|&page| {
            since.is_base(page)
                && !covers(&self.slab_runs, page)
                && (dirty.binary_search(&page).is_err()
                    || since.find(page).is_ok_and(|old| old == Some(self.slots.page(page))))
        });
        for run in idle.chunk_by(|a, b| a.0 + 1 == b.0) {
            self.slots.drop_copies(run[0].0..run[0].0 + run.len() as u32)?;
        }
        self.private.remove(&idle);
        Ok(())
    }

    /// The bytes that this VM shares with no other, as of the last look at what is dirty.
    pub fn private_bytes(&self) -> u64 {
        self.private.share.bytes()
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
