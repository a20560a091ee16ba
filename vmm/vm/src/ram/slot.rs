//! Where RAM lies, for the guest and in our address space.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use coppice_api::{ErrorKind, Result, host};
use coppice_devices::{Ram, WriteLog};
use coppice_snapshot::{HUGE_PAGE_PAGES, HoleGuard, PAGE_SIZE, Page, PageNumber, make_huge_page};
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestAddress, GuestRegionMmap, MmapRegion};

use crate::arch::layout::{HIGH_START, LOW_END};
use crate::kvm;

/// A slot that exists only for a moment, at an address that nothing uses.
const DECOY_SLOT: u32 = 2;
const DECOY_ADDRESS: u64 = 0xf000_0000;
pub const IMAGE_SLOT: u32 = 3;

/// One stretch of RAM, as KVM has it.
#[derive(Clone)]
pub struct Slot {
    pub number: u32,
    pub pages: Range<u32>,
    pub region: Arc<MmapRegion<WriteLog>>,
}

/// The one or two slots of a VM. Their addresses never change; what is mapped there does.
pub struct Slots {
    /// First, so that they are dropped while the addresses are still ours.
    _holes: Vec<HoleGuard>,
    pub vm: Arc<VmFd>,
    slots: Vec<Slot>,
    ram: Ram,
}

impl Slots {
    pub fn new(vm: Arc<VmFd>, bytes: u64) -> Result<Self> {
        let mut slots = Vec::new();
        let mut regions = Vec::new();
        let low = bytes.min(LOW_END);
        for (number, (address, offsets)) in (0..).zip([(0, 0..low), (HIGH_START, low..bytes)]) {
            let size = (offsets.end - offsets.start) as usize;
            if size == 0 {
                continue;
            }
            let region = reserve(size, WriteLog::new(size), libc::PROT_NONE)?;
            register(&vm, number, address, &region, size, KVM_MEM_LOG_DIRTY_PAGES)?;
            regions.extend(GuestRegionMmap::with_arc(region.clone(), GuestAddress(address)));
            let [start, end] = [offsets.start, offsets.end].map(|n| (n / PAGE_SIZE as u64) as u32);
            slots.push(Slot { number, pages: start..end, region });
        }
        let ram = Ram::from_regions(regions).map_err(|error| ErrorKind::Host.because(error))?;
        let guard = |slot: &Slot| {
            let start = slot.region.as_ptr().addr();
            HoleGuard::new(start..start + slot.region.size())
        };
        Ok(Self { _holes: slots.iter().map(guard).collect(), vm, slots, ram })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter()
    }

    pub fn ram(&self) -> &Ram {
        &self.ram
    }

    pub fn pages(&self) -> u32 {
        self.slots.last().map_or(0, |slot| slot.pages.end)
    }

    pub fn bytes(&self) -> u64 {
        PageNumber(self.pages()).offset()
    }

    /// Sets whether KVM logs the guest's writes, as it does at first.
    pub fn log_writes(&self, log: bool) -> Result<()> {
        let flags = if log { KVM_MEM_LOG_DIRTY_PAGES } else { 0 };
        self.iter().zip([0, HIGH_START]).try_for_each(|(Slot { number, region, .. }, address)| {
            register(&self.vm, *number, address, region, region.size(), flags)
        })
    }

    /// Maps these pages of `file` as the same pages of RAM.
    pub fn map(&mut self, file: &File, pages: Range<u32>, sharing: MapFlags) -> Result<()> {
        let prot = ProtFlags::READ | ProtFlags::WRITE;
        let flags = sharing | MapFlags::FIXED | MapFlags::NORESERVE;
        for (start, len, first) in self.stretches(pages) {
            // SAFETY: the range lies in a region of ours, and `&mut self` rules out any reference
            // into it. Devices hold only pointers, which stay valid.
            unsafe { mm::mmap(start.cast(), len, prot, flags, file, first.offset()) }
                .map_err(host("map the guest's RAM"))?;
        }
        Ok(())
    }

    /// Replaces whatever is mapped with zeros of our own.
    pub fn unmap(&mut self) -> Result<()> {
        let prot = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        for (start, len, _) in self.stretches(0..self.pages()) {
            // SAFETY: as in `map`.
            unsafe { mm::mmap_anonymous(start.cast(), len, prot, flags) }
                .map_err(host("unmap the guest's RAM"))?;
        }
        Ok(())
    }

    /// Gives the VM its own copy of these pages, as writing to them would.
    pub fn make_copies(&mut self, pages: Range<u32>) -> Result<()> {
        self.advise(pages, Advice::LinuxPopulateWrite).map_err(host("copy the guest's RAM"))
    }

    /// A memfd gets them only if the host's `shmem_enabled` is `advise` or more.
    pub fn allow_huge_pages(&mut self) {
        // It fails on a kernel that has none.
        let _ = self.advise(0..self.pages(), Advice::LinuxHugepage);
    }

    /// Puts huge pages under these bytes whatever that says, if the host has any and has
    /// aligned the region for them, as Linux does from 6.7.
    pub fn make_huge_pages(&mut self, bytes: &Range<u64>) {
        const HUGE: u64 = HUGE_PAGE_PAGES as u64 * PAGE_SIZE as u64;
        (bytes.start / HUGE..bytes.end / HUGE).all(|index| {
            let first = index as u32 * HUGE_PAGE_PAGES;
            let stretch = self.stretches(first..first + HUGE_PAGE_PAGES).next();
            // SAFETY: the range lies in a region of ours.
            stretch.is_some_and(|(start, ..)| unsafe { make_huge_page(start) })
        });
    }

    /// Lets these pages fall back to the file that is mapped under them.
    pub fn drop_copies(&mut self, pages: Range<u32>) -> Result<()> {
        self.advise(pages, Advice::LinuxDontNeed).map_err(host("give back the guest's RAM"))
    }

    fn advise(&mut self, pages: Range<u32>, advice: Advice) -> rustix::io::Result<()> {
        // SAFETY: as in `map`.
        let each =
            |(start, len, _): (*mut Page, _, _)| unsafe { mm::madvise(start.cast(), len, advice) };
        self.stretches(pages).try_for_each(each)
    }

    /// Where the guest has these pages.
    pub fn guest_ranges(&self, pages: Range<u32>) -> impl Iterator<Item = Range<u64>> {
        self.stretches(pages).map(|(_, len, first)| {
            let hole = if first.offset() < LOW_END { 0 } else { HIGH_START - LOW_END };
            first.offset() + hole..first.offset() + hole + len as u64
        })
    }

    /// A page of a paused VM.
    pub fn page(&self, page: PageNumber) -> &Page {
        // SAFETY: the page is mapped, and nothing writes it: every caller works for a `Paused`, or
        // on a VM that has yet to run or has retired.
        unsafe { &*self.address(page) }
    }

    /// Some ascending pages of a paused VM. Writes through these are not logged.
    pub fn pages_mut(&mut self, pages: &[PageNumber]) -> impl Iterator<Item = &mut Page> {
        assert!(pages.is_sorted_by(|a, b| a < b), "a page is listed twice");
        // SAFETY: as in `page`; and no two are the same.
        pages.iter().map(|&page| unsafe { &mut *self.address(page) })
    }

    /// The page at a guest's physical address, if that is RAM.
    pub fn page_at(&self, address: u64) -> Option<PageNumber> {
        let offset = match address {
            ..LOW_END => address,
            LOW_END..HIGH_START => return None,
            HIGH_START.. => address - HIGH_START + LOW_END,
        };
        (offset < self.bytes()).then_some(PageNumber((offset / PAGE_SIZE as u64) as u32))
    }

    /// Makes KVM forget its shadow page tables, which it does only when a slot is deleted.
    pub fn drop_shadow_tables(&self) -> Result<()> {
        let region = &self.slots[0].region;
        register(&self.vm, DECOY_SLOT, DECOY_ADDRESS, region, PAGE_SIZE, KVM_MEM_READONLY)?;
        register(&self.vm, DECOY_SLOT, DECOY_ADDRESS, region, 0, KVM_MEM_READONLY)
    }

    fn address(&self, page: PageNumber) -> *mut Page {
        let slot = &self.slots[usize::from(page.0 >= self.slots[0].pages.end)];
        assert!(slot.pages.contains(&page.0), "page {} is outside RAM", page.0);
        slot.region.as_ptr().cast::<Page>().wrapping_add((page.0 - slot.pages.start) as usize)
    }

    /// The address, length and first page of the part of `pages` in each slot.
    fn stretches(&self, pages: Range<u32>) -> impl Iterator<Item = (*mut Page, usize, PageNumber)> {
        let parts = self
            .iter()
            .map(move |slot| pages.start.max(slot.pages.start)..pages.end.min(slot.pages.end));
        parts.filter(|part| !part.is_empty()).map(|part| {
            let first = PageNumber(part.start);
            (self.address(first), part.len() * PAGE_SIZE, first)
        })
    }
}

/// Addresses with nothing behind them yet.
pub fn reserve(size: usize, log: WriteLog, prot: i32) -> Result<Arc<MmapRegion<WriteLog>>> {
    MmapRegionBuilder::new_with_bitmap(size, log)
        .with_mmap_prot(prot)
        .with_mmap_flags(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE)
        .build()
        .map(Arc::new)
        .map_err(host("reserve addresses for the guest's memory"))
}

pub fn register(
    vm: &VmFd,
    slot: u32,
    guest_phys_addr: u64,
    region: &MmapRegion<WriteLog>,
    size: usize,
    flags: u32,
) -> Result<()> {
    let memory_size = size as u64;
    let userspace_addr = region.as_ptr() as u64;
    let slot =
        kvm_userspace_memory_region { slot, flags, guest_phys_addr, memory_size, userspace_addr };
    // SAFETY: the range lies in the region, which outlives the vCPUs: see the order in `BareVm`.
    Ok(unsafe { vm.set_user_memory_region(slot) }
        .map_err(kvm::failed("KVM_SET_USER_MEMORY_REGION"))?)
}
