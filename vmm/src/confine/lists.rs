//! The system calls of each role. A violation's message names the call and its arguments: add it
//! to the narrowest list that needs it.

use syscalls::Sysno::{self, *};

use crate::threads::Role;

pub enum Allow {
    Always(&'static [Sysno]),
    /// When the low half of this argument, masked, has one of these values.
    When {
        call: Sysno,
        argument: u8,
        mask: u32,
        one_of: Vec<u32>,
    },
}

/// A call that fails with an error instead of ending the process, since the C library or Rust's
/// tries it on its own and copes.
pub struct Decline {
    pub call: Sysno,
    /// An argument, and its value.
    pub only_if: Option<(usize, i32)>,
    pub errno: i32,
}

pub fn allowed(role: Role) -> Vec<Allow> {
    let own = match role {
        Role::Vcpu => vcpu(),
        Role::Device => device(),
        // The others descend from it, so it needs all that they do.
        Role::Control => [vcpu(), device(), control()].into_iter().flatten().collect(),
    };
    [own, emulation(), runtime()].into_iter().flatten().collect()
}

pub fn declined(role: Role) -> &'static [Decline] {
    const READING: i32 = libc::O_RDONLY | libc::O_CLOEXEC;
    match role {
        // A filter cannot see its flags, which are in memory. `clone` is tried next.
        Role::Control => &[Decline { call: clone3, only_if: None, errno: libc::ENOSYS }],
        // The allocator looks at /proc and /sys when a heap grows or shrinks, and a backtrace at
        // the program's file.
        Role::Vcpu | Role::Device => &[
            Decline { call: openat, only_if: Some((2, READING)), errno: libc::EACCES },
            Decline { call: readlink, only_if: None, errno: libc::EACCES },
            Decline { call: getcwd, only_if: None, errno: libc::EACCES },
        ],
    }
}

/// What any Rust thread needs to allocate, wait, log, end and abort.
#[rustfmt::skip]
fn runtime() -> Vec<Allow> {
    vec![
        Allow::Always(&[
            brk, munmap, mremap, madvise,
            futex, sched_yield, sched_getaffinity, clock_gettime, clock_nanosleep,
            read, write, close, getrandom, getpid, gettid,
            rt_sigprocmask, rt_sigreturn, sigaltstack, restart_syscall, exit, exit_group,
        ]),
        without(mmap, 2, libc::PROT_EXEC),
        without(mprotect, 2, libc::PROT_EXEC),
        when(tgkill, 0, &[std::process::id().cast_signed()]),
        when(rt_sigaction, 0, &[libc::SIGABRT, libc::SIGSEGV, libc::SIGBUS]),
        when(prctl, 0, &[libc::PR_GET_NAME, PR_GET_AUXV]),
    ]
}

/// What devices need, on whichever thread drives them.
#[rustfmt::skip]
fn emulation() -> Vec<Allow> {
    vec![
        Allow::Always(&[
            // Drives, and the pools that hold their overlays.
            pread64, pwrite64, fdatasync, fsync, fallocate, ftruncate, memfd_create, fstat, statx,
            // TAPs, vsock and vhost-user.
            readv, writev, accept4, connect, sendto, recvfrom, sendmsg, recvmsg, shutdown,
            epoll_ctl, eventfd2, timerfd_settime,
        ]),
        when(socket, 0, &[libc::AF_UNIX]),
        // A link to coppice-net.
        when(socketpair, 0, &[libc::AF_UNIX]),
        when(setsockopt, 2, &[libc::SO_SNDBUF]),
        when(fcntl, 1, &[libc::F_ADD_SEALS, libc::F_GETFD]),
        ioctls(KVM, &[0x61]), // IRQ_LINE
        ioctls(TUN, &[0xd0]), // SETOFFLOAD
    ]
}

fn vcpu() -> Vec<Allow> {
    vec![ioctls(KVM, &[0x80])] // RUN
}

fn device() -> Vec<Allow> {
    vec![Allow::Always(&[epoll_wait, epoll_pwait, poll, ppoll])]
}

#[rustfmt::skip]
fn control() -> Vec<Allow> {
    const THREAD: i32 = libc::CLONE_VM | libc::CLONE_FS | libc::CLONE_FILES | libc::CLONE_SIGHAND
        | libc::CLONE_THREAD | libc::CLONE_SYSVSEM | libc::CLONE_SETTLS
        | libc::CLONE_PARENT_SETTID | libc::CLONE_CHILD_CLEARTID;
    vec![
        Allow::Always(&[
            // Files that clients name, snapshots and the store.
            open, openat, lseek, preadv, pwritev, copy_file_range, fadvise64, flock, chmod, fchmod,
            stat, lstat, newfstatat, fstatfs, access, faccessat, faccessat2, readlink, readlinkat,
            getcwd, getdents64, syncfs,
            mkdir, mkdirat, rmdir, rename, renameat, renameat2, link, linkat, unlink, unlinkat,
            // Sockets and events.
            bind, listen, getsockopt, setsockopt, epoll_create1, timerfd_create,
            // Guests' memory.
            userfaultfd, mincore,
            // The process and its threads.
            rseq, set_robust_list, seccomp, rt_sigaction, rt_sigtimedwait,
            sysinfo, getrusage, getpgrp, getpgid,
        ]),
        when(clone, 0, &[THREAD]),
        when(prctl, 0, &[libc::PR_SET_NAME, libc::PR_SET_NO_NEW_PRIVS]),
        when(prlimit64, 0, &[0]),
        when(fcntl, 1, &[
            libc::F_SETFD, libc::F_GETFL, libc::F_SETFL, libc::F_DUPFD_CLOEXEC, libc::F_GET_SEALS,
        ]),
        ioctls(KVM, &[
            0x42, 0xc0,             // GET_DIRTY_LOG, CLEAR_DIRTY_LOG
            0x81, 0x82, 0x83, 0x84, // GET and SET: REGS, SREGS
            0x88, 0x89, 0x8e, 0x8f, // GET and SET: MSRS, LAPIC
            0x98, 0x99, 0x9f, 0xa0, // GET and SET: MP_STATE, VCPU_EVENTS
            0xa1, 0xa2, 0xa6, 0xa7, // GET and SET: DEBUGREGS, XCRS
            0xa4, 0xa5, 0xcf,       // GET_XSAVE, SET_XSAVE, GET_XSAVE2
            0x62, 0x63, 0x7c, 0x7b, // GET and SET: IRQCHIP, CLOCK
            0xe2, 0xe1,             // GET and SET: DEVICE_ATTR
            0x01, 0x41, 0x60,       // CREATE: VM, VCPU, IRQCHIP
            0x46, 0x47, 0x90,       // SET: USER_MEMORY_REGION, TSS_ADDR, CPUID2
            0x91,                   // GET_CPUID2
            0xa3,                   // ENABLE_CAP and GET_TSC_KHZ
            0x76, 0x79,             // IRQFD, IOEVENTFD
            0xad, 0xd5,             // KVMCLOCK_CTRL, PRE_FAULT_MEMORY
            0x02, 0x03, 0x04, 0x05, // GET_MSR_INDEX_LIST, CHECK_EXTENSION, GET_VCPU_MMAP_SIZE,
                                    // GET_SUPPORTED_CPUID
        ]),
        // NEW and REGISTER, UNREGISTER, WAKE, COPY, ZEROPAGE, API
        ioctls(USERFAULTFD, &[0x00, 0x01, 0x02, 0x03, 0x04, 0x3f]),
        // SETIFF, SETVNETHDRSZ
        ioctls(TUN, &[0xca, 0xd8]),
        // TCGETS, TCSETS, TCGETS2, TCSETS2, TIOCGPGRP, FIONBIO
        ioctls(TERMINAL, &[0x01, 0x02, 0x2a, 0x2b, 0x0f, 0x21]),
    ]
}

const PR_GET_AUXV: i32 = 0x4155_5856;
const KVM: u8 = 0xae;
const USERFAULTFD: u8 = 0xaa;
const TUN: u8 = b'T';
const TERMINAL: u8 = b'T';

/// Requests by type and number, whatever the size of their argument.
fn ioctls(kind: u8, numbers: &[u8]) -> Allow {
    let one_of = numbers.iter().map(|&number| u16::from_be_bytes([kind, number]).into()).collect();
    Allow::When { call: ioctl, argument: 1, mask: 0xffff, one_of }
}

fn when(call: Sysno, argument: u8, values: &[i32]) -> Allow {
    let one_of = values.iter().map(|value| value.cast_unsigned()).collect();
    Allow::When { call, argument, mask: u32::MAX, one_of }
}

fn without(call: Sysno, argument: u8, flags: i32) -> Allow {
    Allow::When { call, argument, mask: flags.cast_unsigned(), one_of: vec![0] }
}
