//! Surviving a touch of a mapped file's hole on a full tmpfs.
//!
//! A tmpfs fills a hole even for a read, and sends `SIGBUS` if it has no room. A hole reads as
//! zeros, so the handler maps a private page of them there, and the access goes on. The same spares
//! the process if the file is cut short, which [`Base::check`](crate::Base::check) then reports.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::PAGE_SIZE;

/// The end of each guarded range, by its start.
static GUARDED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
/// What was to happen on `SIGBUS` before our handler came.
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// While this lives, a page of its range that the file cannot supply becomes zeros.
pub struct HoleGuard {
    start: usize,
}

impl HoleGuard {
    /// The addresses must hold only private mappings of the caller's, until this is dropped.
    pub fn new(addresses: Range<usize>) -> Self {
        PREVIOUS.get_or_init(install_handler);
        guarded().insert(addresses.start, addresses.end);
        Self { start: addresses.start }
    }
}

impl Drop for HoleGuard {
    fn drop(&mut self) {
        guarded().remove(&self.start);
    }
}

fn guarded() -> MutexGuard<'static, BTreeMap<usize, usize>> {
    GUARDED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn install_handler() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that the flag says.
    unsafe {
        let mut ours: libc::sigaction = std::mem::zeroed();
        let mut previous = std::mem::zeroed();
        ours.sa_sigaction = on_bus_error as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGBUS, &raw const ours, &raw mut previous);
        previous
    }
}

/// It can take the lock, since no thread touches a mapped file while it holds that.
extern "C" fn on_bus_error(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid structure, and any bits will do for an address.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr()) };
    let is_ours =
        |address| guarded().range(..=address).next_back().is_some_and(|(_, &end)| address < end);
    if code == libc::BUS_ADRERR && is_ours(address.addr()) {
        let page = address.map_addr(|address| address / PAGE_SIZE * PAGE_SIZE);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the page is the guard's, and has no contents that this could replace.
        if unsafe { mmap_anonymous(page, PAGE_SIZE, access, flags) }.is_ok() {
            return;
        }
    }
    if let Some(previous) = PREVIOUS.get() {
        // SAFETY: it was the action before. The access is tried again, and meets that.
        unsafe { libc::sigaction(libc::SIGBUS, previous, std::ptr::null_mut()) };
    }
}
