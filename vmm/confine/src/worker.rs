//! What a worker gives up: every path, every other process, and all but the use of the descriptors
//! that it has been given. Its threads share their memory, so one list serves for all.

use syscalls::Sysno::*;

use crate::error::{Error, failed};
use crate::ioctls::*;
use crate::paths::Paths;
use crate::seccomp::{Argument, Filter, THREAD_FLAGS};
use crate::violation;

/// Must come before the first thread.
pub fn give_up_paths() -> Result<(), Error> {
    rustix::thread::set_no_new_privs(true).map_err(failed("give up gaining privileges"))?;
    Paths::default().apply().map(drop)
}

/// Comes once its VM is built, and before that has a guest. A worker that `boots` reads a kernel.
pub fn filter_system_calls(boots: bool) -> Result<(), Error> {
    let mut filter = Filter::default();
    runtime(&mut filter);
    vm(&mut filter);
    devices(&mut filter);
    if boots {
        filter.allow(&[lseek, fstat]);
        // For no other: a huge page would fill the holes of a lazy base, which siblings share.
        filter.allow_values(madvise, 2, &[libc::MADV_HUGEPAGE, libc::MADV_COLLAPSE]);
    }
    // The first use looks for the vDSO, by calls that no thread needs otherwise.
    let _ = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    violation::report_and_exit_on_sigsys().map_err(failed("handle SIGSYS"))?;
    filter.or_trap()?.apply_to_all_threads()
}

#[rustfmt::skip]
fn runtime(filter: &mut Filter) {
    filter.allow(&[
        brk, munmap, futex, sched_yield, sched_getaffinity, clock_gettime, clock_nanosleep,
        read, write, close, getrandom, getpid, gettid, rseq, set_robust_list,
        rt_sigprocmask, rt_sigreturn, sigaltstack, restart_syscall, exit, exit_group,
    ]);
    filter.allow_if(mmap, &[Argument::lacks(2, libc::PROT_EXEC)]);
    filter.allow_if(mprotect, &[Argument::lacks(2, libc::PROT_EXEC)]);
    filter.allow_values(madvise, 2, &[
        libc::MADV_DONTNEED, libc::MADV_REMOVE, libc::MADV_POPULATE_READ, libc::MADV_POPULATE_WRITE, libc::MADV_NOHUGEPAGE,
    ]);
    filter.allow_values(clone, 0, &[THREAD_FLAGS]);
    filter.allow_values(tgkill, 0, &[std::process::id().cast_signed()]);
    filter.allow_values(rt_sigaction, 0, &[libc::SIGABRT, libc::SIGSEGV, libc::SIGBUS]);
    filter.allow_values(prctl, 0, &[libc::PR_GET_NAME, libc::PR_SET_NAME]);
    filter.decline(clone3, None, libc::ENOSYS);
    // The allocator looks at /proc when a heap shrinks, and copes with a refusal.
    filter.decline(openat, None, libc::EACCES);
    // A moved mapping of a lazy base would no longer be watched. The allocator copies instead.
    filter.decline(mremap, None, libc::ENOMEM);
    // Through this descriptor the monitor kills it.
    filter.decline(close, Some((0, libc::STDERR_FILENO)), libc::EPERM);
}

#[rustfmt::skip]
fn vm(filter: &mut Filter) {
    filter.allow(&[pread64]);
    filter.allow_ioctls(SAVE_AND_RESTORE);
    filter.allow_ioctls(&[
        KVM_RUN, KVM_IRQ_LINE, KVM_IOEVENTFD, KVM_SET_USER_MEMORY_REGION, KVM_PRE_FAULT_MEMORY,
        KVM_GET_CPUID2, KVM_GET_TSC_KHZ, UFFDIO_REGISTER,
    ]);
}

#[rustfmt::skip]
fn devices(filter: &mut Filter) {
    filter.allow(&[
        readv, writev, accept4, sendto, recvfrom, sendmsg, recvmsg, shutdown, ppoll,
        epoll_create1, epoll_ctl, epoll_wait, epoll_pwait, eventfd2, timerfd_create, timerfd_settime,
    ]);
    filter.allow_values(fcntl, 1, &[libc::F_GETFD, libc::F_DUPFD_CLOEXEC]);
    filter.allow_ioctls(&[TUNSETOFFLOAD, FIONBIO]);
}
