//! The system calls that rustix does not wrap.

use std::ffi::{CStr, CString, c_int};
use std::io::{Error, Result};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::Pid;

fn check<T: Into<i64> + Copy>(result: T) -> Result<T> {
    if result.into() < 0 {
        return Err(Error::last_os_error());
    }
    Ok(result)
}

/// Forks straight into a cgroup, which is quicker than moving there and leaves no gap. Returns
/// `None` in the child.
pub fn fork_into(cgroup: BorrowedFd) -> Result<Option<Pid>> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    // SAFETY: the structure is all integers, and zero is the default of each.
    let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
    args.flags = CLONE_INTO_CGROUP;
    args.exit_signal = libc::SIGCHLD.unsigned_abs().into();
    args.cgroup = cgroup.as_raw_fd().unsigned_abs().into();
    // SAFETY: without CLONE_VM this is a fork. Init has one thread, so the child inherits no held
    // lock, and it uses none of the pthread functions that rely on libc's record of its thread id.
    let pid = check(unsafe { libc::syscall(libc::SYS_clone3, &args, size_of_val(&args)) })?;
    Ok(Pid::from_raw(pid as i32))
}

/// Replaces this process, or says why not.
pub fn execve(path: &CStr, argv: &[CString], env: &[CString]) -> Error {
    let pointers = |list: &[CString]| -> Vec<_> {
        let items = list.iter().map(|item| item.as_ptr());
        items.chain([ptr::null()]).collect()
    };
    let argv = pointers(argv);
    let env = pointers(env);
    // SAFETY: both lists end in a null, and their strings outlive the call.
    unsafe { libc::execve(path.as_ptr(), argv.as_ptr(), env.as_ptr()) };
    Error::last_os_error()
}

/// Kills every process but init and this one.
pub fn kill_all() {
    // SAFETY: `kill` has no preconditions. It fails only if there is nobody to kill.
    unsafe { libc::kill(-1, libc::SIGKILL) };
}

/// Ends a forked child without running any of init's destructors.
pub fn exit(code: c_int) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Closes every descriptor above stderr except `keep`.
///
/// # Safety
///
/// The owners of those descriptors must never use or drop them afterwards.
pub unsafe fn close_all_but(keep: BorrowedFd) {
    let keep = keep.as_raw_fd().unsigned_abs();
    for (first, last) in [(3, keep.saturating_sub(1)), (keep + 1, u32::MAX)] {
        // SAFETY: the caller has given these up. An empty range is refused, harmlessly.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
    }
}

/// Blocks exactly these signals.
pub fn block_only(signals: &[c_int]) -> Result<libc::sigset_t> {
    // SAFETY: zeros are an empty set, which the calls only fill in and read.
    unsafe {
        let mut set = std::mem::zeroed();
        for &signal in signals {
            check(libc::sigaddset(&mut set, signal))?;
        }
        check(libc::sigprocmask(libc::SIG_SETMASK, &set, ptr::null_mut()))?;
        Ok(set)
    }
}

/// A descriptor that becomes readable when a child ends.
pub fn child_signals() -> Result<OwnedFd> {
    let set = block_only(&[libc::SIGCHLD])?;
    // SAFETY: the set is valid, and nothing else owns the new descriptor.
    unsafe {
        let fd = libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
        Ok(OwnedFd::from_raw_fd(check(fd)?))
    }
}

/// Gives this process the largest share of the CPU, and its children the normal one.
pub fn take_priority() -> Result<()> {
    let policy = libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the parameter is valid, and only read.
    check(unsafe {
        libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 })
    })?;
    Ok(rustix::process::setpriority_process(None, -20)?)
}

/// Makes the allocator hand large buffers back to the kernel. By default it learns to keep them.
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this only sets a threshold.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

/// Brings up the loopback interface.
pub fn loopback_up() -> Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: zeros are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
    request.ifr_ifru.ifru_flags = libc::IFF_UP as i16;
    // SAFETY: this ioctl reads one `ifreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) }).map(drop)
}

/// Grows the ext4 file system that holds `file` to so many blocks.
pub fn resize_ext4(file: BorrowedFd, blocks: u64) -> Result<()> {
    const EXT4_IOC_RESIZE_FS: u32 = 0x4008_6610;
    // SAFETY: this ioctl reads one `u64`.
    check(unsafe { libc::ioctl(file.as_raw_fd(), EXT4_IOC_RESIZE_FS as _, &blocks) }).map(drop)
}

/// Writes out the file system that `file` is on, and holds up all further writes to it.
pub fn freeze_file_system(file: BorrowedFd) -> Result<()> {
    const FIFREEZE: u32 = 0xc004_5877;
    // SAFETY: this ioctl ignores its argument.
    check(unsafe { libc::ioctl(file.as_raw_fd(), FIFREEZE as _, 0) }).map(drop)
}

/// Opens a vsock stream to the host.
pub fn connect_to_host(port: u32) -> Result<OwnedFd> {
    const CONNECT_TIMEOUT: c_int = 6;
    let flags = SocketFlags::CLOEXEC;
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, flags, None)?;
    // The default of two seconds can pass while the guest is paused.
    let patience = libc::timeval { tv_sec: 86_400, tv_usec: 0 };
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: libc::VMADDR_CID_HOST,
        svm_zero: [0; 4],
    };
    let fd = socket.as_raw_fd();
    // SAFETY: each call reads one structure, of the size given.
    unsafe {
        let value = (&raw const patience).cast();
        let len = size_of_val(&patience) as _;
        check(libc::setsockopt(fd, libc::AF_VSOCK, CONNECT_TIMEOUT, value, len))?;
        check(libc::connect(fd, (&raw const address).cast(), size_of_val(&address) as _))?;
    }
    Ok(socket)
}

/// Mixes `bytes` into the kernel's pool, at full credit, and rekeys its generator from the pool.
pub fn reseed<const N: usize>(random: BorrowedFd, bytes: [u8; N]) -> Result<()> {
    const RNDADDENTROPY: u32 = 0x4008_5203;
    const RNDRESEEDCRNG: u32 = 0x5207;
    #[repr(C)]
    struct Entropy<const N: usize> {
        bits: u32,
        len: u32,
        bytes: [u8; N],
    }
    let entropy = Entropy { bits: N as u32 * 8, len: N as u32, bytes };
    // SAFETY: the first ioctl reads the header and `len` bytes after it; the second, nothing.
    unsafe {
        check(libc::ioctl(random.as_raw_fd(), RNDADDENTROPY as _, &entropy))?;
        check(libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG as _, 0)).map(drop)
    }
}
