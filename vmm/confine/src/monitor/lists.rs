//! The system calls of each role. A violation's message names the call and its arguments: add it
//! to the narrowest list that needs it.

use syscalls::Sysno::*;

use crate::ioctls::*;
use crate::seccomp::{Argument, Filter, THREAD_FLAGS};

const PR_GET_AUXV: i32 = 0x4155_5856;

pub fn for_vcpus() -> Filter {
    narrow(&[vcpu, emulation, runtime])
}

pub fn for_devices() -> Filter {
    narrow(&[device, emulation, runtime])
}

/// The other threads descend from these, so they need all that those do.
pub fn for_control() -> Filter {
    let mut filter = of(&[vcpu, device, control, emulation, runtime]);
    // A filter cannot see its flags, which are in memory. `clone` is tried next.
    filter.decline(clone3, None, libc::ENOSYS);
    filter
}

fn narrow(lists: &[fn(&mut Filter)]) -> Filter {
    let mut filter = of(lists);
    // The allocator looks at /proc and /sys when a heap grows or shrinks, and a backtrace at the
    // program's file. Both cope with a refusal.
    filter.decline(openat, Some((2, libc::O_RDONLY | libc::O_CLOEXEC)), libc::EACCES);
    filter.decline(readlink, None, libc::EACCES);
    filter.decline(getcwd, None, libc::EACCES);
    filter
}

fn of(lists: &[fn(&mut Filter)]) -> Filter {
    let mut filter = Filter::default();
    lists.iter().for_each(|add| add(&mut filter));
    filter
}

/// What any Rust thread needs to allocate, wait, log, end and abort.
#[rustfmt::skip]
fn runtime(filter: &mut Filter) {
    filter.allow(&[
        brk, munmap, mremap, madvise,
        futex, sched_yield, sched_getaffinity, clock_gettime, clock_nanosleep,
        read, write, close, getrandom, getpid, gettid,
        rt_sigprocmask, rt_sigreturn, sigaltstack, restart_syscall, exit, exit_group,
    ]);
    filter.allow_if(mmap, &[Argument::lacks(2, libc::PROT_EXEC)]);
    filter.allow_if(mprotect, &[Argument::lacks(2, libc::PROT_EXEC)]);
    filter.allow_values(tgkill, 0, &[std::process::id().cast_signed()]);
    filter.allow_values(rt_sigaction, 0, &[libc::SIGABRT, libc::SIGSEGV, libc::SIGBUS]);
    filter.allow_values(prctl, 0, &[libc::PR_GET_NAME, PR_GET_AUXV]);
}

/// What devices need, on whichever thread drives them.
#[rustfmt::skip]
fn emulation(filter: &mut Filter) {
    filter.allow(&[
        // Drives, and the pools that hold their overlays.
        pread64, pwrite64, fdatasync, fsync, fallocate, ftruncate, memfd_create, fstat, statx,
        // TAPs, vsock and vhost-user.
        readv, writev, accept4, connect, sendto, recvfrom, sendmsg, recvmsg, shutdown,
        epoll_ctl, eventfd2, timerfd_settime,
    ]);
    filter.allow_values(socket, 0, &[libc::AF_UNIX]);
    // A link to coppice-net, or a new one of that.
    filter.allow_values(socketpair, 0, &[libc::AF_UNIX]);
    filter.allow_values(setsockopt, 2, &[libc::SO_SNDBUF]);
    filter.allow_values(fcntl, 1, &[libc::F_ADD_SEALS, libc::F_GETFD]);
    filter.allow_ioctls(&[KVM_IRQ_LINE, TUNSETOFFLOAD]);
}

fn vcpu(filter: &mut Filter) {
    filter.allow_ioctls(&[KVM_RUN]);
}

fn device(filter: &mut Filter) {
    filter.allow(&[epoll_wait, epoll_pwait, poll, ppoll]);
}

#[rustfmt::skip]
fn control(filter: &mut Filter) {
    filter.allow(&[
        // Files that clients name, snapshots and the store.
        open, openat, lseek, preadv, pwritev, copy_file_range, fadvise64, flock, chmod, fchmod,
        stat, lstat, newfstatat, fstatfs, access, faccessat, faccessat2, readlink, readlinkat,
        getcwd, getdents64, syncfs, sync_file_range,
        mkdir, mkdirat, rmdir, rename, renameat, renameat2, link, linkat, unlink, unlinkat,
        // Sockets and events.
        bind, listen, getsockopt, setsockopt, epoll_create1, timerfd_create, pipe2,
        // Guests' memory.
        userfaultfd, mincore,
        // The process and its threads.
        rseq, set_robust_list, seccomp, rt_sigaction, rt_sigtimedwait,
        sysinfo, getrusage, getpgrp, getpgid,
    ]);
    filter.allow_values(clone, 0, &[THREAD_FLAGS]);
    filter.allow_values(prctl, 0, &[libc::PR_SET_NAME, libc::PR_SET_NO_NEW_PRIVS]);
    filter.allow_values(prlimit64, 0, &[0]);
    filter.allow_values(fcntl, 1, &[
        libc::F_SETFD, libc::F_GETFL, libc::F_SETFL, libc::F_DUPFD_CLOEXEC, libc::F_GET_SEALS,
        libc::F_SETPIPE_SZ,
    ]);
    // Making a VM.
    filter.allow_ioctls(&[
        KVM_CHECK_EXTENSION, KVM_GET_MSR_INDEX_LIST, KVM_GET_SUPPORTED_CPUID,
        KVM_GET_VCPU_MMAP_SIZE, KVM_CREATE_VM, KVM_CREATE_VCPU, KVM_CREATE_IRQCHIP,
        KVM_ENABLE_CAP, KVM_SET_USER_MEMORY_REGION, KVM_SET_TSS_ADDR, KVM_PRE_FAULT_MEMORY,
        KVM_GET_CPUID2, KVM_SET_CPUID2, KVM_GET_TSC_KHZ, KVM_SET_TSC_KHZ,
        KVM_IRQFD, KVM_IOEVENTFD,
    ]);
    filter.allow_ioctls(SAVE_AND_RESTORE);
    filter.allow_ioctls(&[
        USERFAULTFD_IOC_NEW, UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER,
        UFFDIO_COPY, UFFDIO_ZEROPAGE, UFFDIO_WAKE,
    ]);
    filter.allow_ioctls(&[TUNSETIFF, TUNSETVNETHDRSZ]);
    filter.allow_ioctls(&[TCGETS, TCSETS, TCGETS2, TCSETS2, TIOCGPGRP, FIONBIO]);
}
