//! The system calls of each role. A violation's message names the call and its arguments: add it
//! to the narrowest list that needs it.

use syscalls::Sysno::{self, *};

use super::ioctls::*;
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
        ioctls(&[KVM_IRQ_LINE, TUNSETOFFLOAD]),
    ]
}

fn vcpu() -> Vec<Allow> {
    vec![ioctls(&[KVM_RUN])]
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
        // Making a VM.
        ioctls(&[
            KVM_CHECK_EXTENSION, KVM_GET_MSR_INDEX_LIST, KVM_GET_SUPPORTED_CPUID,
            KVM_GET_VCPU_MMAP_SIZE, KVM_CREATE_VM, KVM_CREATE_VCPU, KVM_CREATE_IRQCHIP,
            KVM_ENABLE_CAP, KVM_SET_USER_MEMORY_REGION, KVM_SET_TSS_ADDR, KVM_PRE_FAULT_MEMORY,
            KVM_GET_CPUID2, KVM_SET_CPUID2, KVM_GET_TSC_KHZ, KVM_SET_TSC_KHZ,
            KVM_IRQFD, KVM_IOEVENTFD,
        ]),
        // Saving and restoring one.
        ioctls(&[
            KVM_GET_DIRTY_LOG, KVM_CLEAR_DIRTY_LOG, KVM_KVMCLOCK_CTRL,
            KVM_GET_REGS, KVM_SET_REGS, KVM_GET_SREGS, KVM_SET_SREGS,
            KVM_GET_MSRS, KVM_SET_MSRS, KVM_GET_LAPIC, KVM_SET_LAPIC,
            KVM_GET_MP_STATE, KVM_SET_MP_STATE, KVM_GET_VCPU_EVENTS, KVM_SET_VCPU_EVENTS,
            KVM_GET_DEBUGREGS, KVM_SET_DEBUGREGS, KVM_GET_XCRS, KVM_SET_XCRS,
            KVM_GET_XSAVE, KVM_GET_XSAVE2, KVM_SET_XSAVE,
            KVM_GET_IRQCHIP, KVM_SET_IRQCHIP, KVM_GET_CLOCK, KVM_SET_CLOCK,
            KVM_GET_DEVICE_ATTR, KVM_SET_DEVICE_ATTR,
        ]),
        ioctls(&[
            USERFAULTFD_IOC_NEW, UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER,
            UFFDIO_COPY, UFFDIO_ZEROPAGE, UFFDIO_WAKE,
        ]),
        ioctls(&[TUNSETIFF, TUNSETVNETHDRSZ]),
        ioctls(&[TCGETS, TCSETS, TCGETS2, TCSETS2, TIOCGPGRP, FIONBIO]),
    ]
}

const PR_GET_AUXV: i32 = 0x4155_5856;

fn ioctls(requests: &[u16]) -> Allow {
    let one_of = requests.iter().copied().map(u32::from).collect();
    Allow::When { call: ioctl, argument: 1, mask: 0xffff, one_of }
}

fn when(call: Sysno, argument: u8, values: &[i32]) -> Allow {
    let one_of = values.iter().map(|value| value.cast_unsigned()).collect();
    Allow::When { call, argument, mask: u32::MAX, one_of }
}

fn without(call: Sysno, argument: u8, flags: i32) -> Allow {
    Allow::When { call, argument, mask: flags.cast_unsigned(), one_of: vec![0] }
}
