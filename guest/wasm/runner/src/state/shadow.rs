//! The committed bytes of one linear memory, in a file that each call maps privately.
//!
//! So the kernel does the tracking, of the host's writes too: a page that was written is one that
//! is no longer the file's, and unmapping reverts them all.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use wasmtime::{Memory, Result, Store};

use crate::host::Host;

const PAGE: usize = 4096;

pub struct Shadow {
    file: File,
    size: usize,
}

impl Shadow {
    /// Gives a new instance's memory our size and contents. It must not be from the pool, which
    /// would hand our mapping on.
    pub fn lay_under(&self, store: &mut Store<Host>, memory: Memory) -> Result<()> {
        let missing = (self.size - memory.data_size(&*store)) as u64 / memory.page_size(&*store);
        memory.grow(&mut *store, missing)?;
        let bytes = memory.data_mut(store);
        if !bytes.is_empty() {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: these whole pages are borrowed exclusively, and stay as accessible as they
            // were, so to Wasmtime this is a write. It never moves them, and at the end unmaps them.
            unsafe { mmap(bytes.as_mut_ptr().cast(), bytes.len(), access, flags, &self.file, 0) }?;
        }
        Ok(())
    }

    /// Brings `old`, which lies under `bytes`, up to date. Also returns the pages written.
    pub fn commit(old: Option<Self>, bytes: &[u8]) -> Result<(Self, u64)> {
        let (file, runs) = match old.and_then(|old| Some((old.file, written(bytes).ok()?))) {
            Some(changes) => changes,
            // The first commit, or any on Linux before 6.7, looks at every page.
            None => (memfd_create("shadow", MemfdFlags::CLOEXEC)?.into(), nonzero(bytes)),
        };
        file.set_len(bytes.len() as u64)?;
        let mut pages = 0;
        for run in runs {
            pages += (run.len() / PAGE) as u64;
            file.write_all_at(&bytes[run.clone()], run.start as u64)?;
        }
        Ok((Self { file, size: bytes.len() }, pages))
    }
}

/// Frees the pages of a memory that is done with. Unmapping would too, but would keep other calls
/// from mapping theirs until it had finished.
pub fn release(bytes: &mut [u8]) {
    for piece in bytes.chunks_mut(16 << 20) {
        // SAFETY: these whole pages are borrowed exclusively, and this only changes their contents.
        let _ = unsafe { madvise(piece.as_mut_ptr().cast(), piece.len(), Advice::LinuxDontNeed) };
    }
}

fn nonzero(bytes: &[u8]) -> Vec<Range<usize>> {
    let pages = (0..).step_by(PAGE).zip(bytes.chunks(PAGE));
    pages.filter(|(_, page)| *page != [0; PAGE]).map(|(at, _)| at..at + PAGE).collect()
}

/// The kernel's `pm_scan_arg`.
#[repr(C)]
#[derive(Default)]
struct Scan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    regions: u64,
    capacity: u64,
    max_pages: u64,
    inverted: u64,
    all_of: u64,
    any_of: u64,
    reported: u64,
}

/// The runs of pages that are this process's own. Only page tables that exist are walked.
fn written(bytes: &[u8]) -> io::Result<Vec<Range<usize>>> {
    const PAGEMAP_SCAN: libc::Ioctl = libc::_IOWR::<Scan>(b'f' as u32, 16);
    const FILE: u64 = 1 << 2;
    const PRESENT: u64 = 1 << 3;
    const SWAPPED: u64 = 1 << 4;
    const ZERO: u64 = 1 << 5;

    let pagemap = File::open("/proc/self/pagemap")?;
    let base = bytes.as_ptr().addr() as u64;
    // Each is a `page_region`: start, end and categories.
    let mut regions = [[0u64; 3]; 256];
    let mut scan = Scan {
        size: size_of::<Scan>() as u64,
        start: base,
        end: base + bytes.len() as u64,
        capacity: regions.len() as u64,
        inverted: FILE | ZERO,
        all_of: FILE | ZERO,
        any_of: PRESENT | SWAPPED,
        ..Scan::default()
    };
    let mut runs = Vec::new();
    while scan.start < scan.end {
        scan.regions = regions.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: the kernel writes only to `scan`, and to `regions` within the given capacity.
        let found = unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN, &raw mut scan) };
        let found = usize::try_from(found).map_err(|_| io::Error::last_os_error())?;
        let run = |[start, end, _]: &[u64; 3]| (start - base) as usize..(end - base) as usize;
        runs.extend(regions[..found].iter().map(run));
        scan.start = scan.walk_end;
    }
    Ok(runs)
}
