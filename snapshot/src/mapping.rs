//! Files in memory, and files seen as arrays of pages.

use std::fs::File;
use std::io;
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{Error, PAGE_SIZE, Page};

/// The size of a cache line.
pub const LINE: usize = 64;
/// How many pages make a huge one.
pub const HUGE_PAGE_PAGES: u32 = 512;

/// A sparse file of `bytes` zeros in memory, whose size can never change.
pub fn memfd(name: &str, bytes: u64) -> Result<File, Error> {
    let create = || -> io::Result<File> {
        let fd = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&fd, bytes)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok(fd.into())
    };
    create().map_err(Error::Allocate)
}

/// The first pages of a file, mapped for as long as this lives.
pub struct Mapping {
    pages: NonNull<[Page]>,
}

// SAFETY: a mapping belongs to no thread, and this type only hands out raw pointers into it.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn read_only(file: &File, pages: usize) -> io::Result<Self> {
        Self::new(file, pages, ProtFlags::READ, MapFlags::PRIVATE)
    }

    /// What is written to it is written to the file.
    pub fn writable(file: &File, pages: usize) -> io::Result<Self> {
        Self::new(file, pages, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED)
    }

    /// The same, where the kernel would put anonymous memory, which Linux aligns for huge pages from 6.7.
    pub(crate) fn aligned(file: &File, pages: usize) -> io::Result<Self> {
        let this = Self::anonymous(pages)?;
        let prot = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: it replaces only our new mapping, into which nothing refers.
        unsafe { mm::mmap(this.page(0).cast(), pages * PAGE_SIZE, prot, flags, file, 0) }?;
        Ok(this)
    }

    pub(crate) fn anonymous(pages: usize) -> io::Result<Self> {
        let prot = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        Self::at(
            unsafe { mm::mmap_anonymous(ptr::null_mut(), pages * PAGE_SIZE, prot, flags) }?,
            pages,
        )
    }

    fn new(file: &File, pages: usize, prot: ProtFlags, flags: MapFlags) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        Self::at(
            unsafe { mm::mmap(ptr::null_mut(), pages * PAGE_SIZE, prot, flags, file, 0) }?,
            pages,
        )
    }

    fn at(start: *mut std::ffi::c_void, pages: usize) -> io::Result<Self> {
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { pages: NonNull::slice_from_raw_parts(start, pages) })
    }

    pub(crate) fn len(&self) -> usize {
        self.pages.len()
    }

    /// A pointer to a page of the mapping.
    pub fn page(&self, index: u32) -> *mut Page {
        assert!((index as usize) < self.len(), "page {index} is outside its mapping");
        self.pages.as_ptr().cast::<Page>().wrapping_add(index as usize)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every reference into it borrows from our owner.
        let _ = unsafe { mm::munmap(self.pages.as_ptr().cast(), self.len() * PAGE_SIZE) };
    }
}

/// Puts a huge page under a memfd at `start`, whatever the host's `shmem_enabled` says. Returns false
/// if the host has none, or the mapping is not aligned for one.
///
/// # Safety
/// A shared, writable mapping must have a huge page's length from there.
pub unsafe fn make_huge_page(start: *mut Page) -> bool {
    let len = HUGE_PAGE_PAGES as usize * PAGE_SIZE;
    // SAFETY: neither changes a byte. The kernel makes a huge page only where there is a page already.
    unsafe {
        mm::madvise(start.cast(), PAGE_SIZE, Advice::LinuxPopulateWrite).is_ok()
            && libc::madvise(start.cast(), len, libc::MADV_COLLAPSE) == 0
    }
}

/// Has the CPU translate an address and start to fetch its cache line. The second level can wait
/// for more lines at once than the first.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
    // SAFETY: a prefetch has no effect but on timing, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) };
}
