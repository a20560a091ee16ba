//! Giving up all but outgoing sockets, the resolver's configuration and trusted certificates.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_confine::Sysno::{self, *};
use coppice_confine::{Argument, Filter, Paths, Program, Rights, THREAD_FLAGS};
use coppice_uplink::CERTIFICATES;
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};

#[rustfmt::skip]
const ALWAYS: &[Sysno] = &[
    // Memory, threads and time.
    brk, munmap, mremap, madvise, futex, rseq, set_robust_list,
    sched_yield, sched_getaffinity, clock_gettime, getrandom, getpid, gettid,
    rt_sigaction, rt_sigprocmask, rt_sigreturn, sigaltstack, restart_syscall,
    exit, exit_group,
    // Sockets. None can listen.
    read, write, writev, close, poll, ppoll, eventfd2, epoll_create1, epoll_ctl, epoll_wait, epoll_pwait,
    bind, connect, shutdown, getsockname, getsockopt, setsockopt,
    sendto, sendmsg, sendmmsg, recvfrom, recvmsg,
    // The resolver's configuration, and trusted certificates.
    getdents64, lseek, fstat, newfstatat, statx, uname,
];

/// What a worker gives up beyond that.
pub struct Narrower(Program);

/// Confines this process, which has one thread, and all that descend from it. Any other call fails
/// as if the kernel lacked it, which the C library's resolver copes with.
pub fn apply() -> Result<Narrower> {
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .and_then(|()| set_no_new_privs(true))
        .context("cannot give up privileges")?;
    resolver_paths().apply()?;
    parent_filter().or_fail_with(libc::ENOSYS)?.apply()?;
    Ok(Narrower(worker_filter().or_fail_with(libc::ENOSYS)?))
}

impl Narrower {
    pub fn apply(&self) -> Result<()> {
        set_parent_process_death_signal(Some(Signal::KILL)).context("cannot follow its parent")?;
        Ok(self.0.apply()?)
    }
}

/// Whole folders, since a rule for a file ends when another is renamed over it.
fn resolver_paths() -> Paths {
    let folder_of = |file| Some(Path::new(file).canonicalize().ok()?.parent()?.to_owned());
    let linked = [crate::host::HOSTS, "/etc/resolv.conf", "/etc/ssl/ca-bundle.pem"]
        .into_iter()
        .filter_map(folder_of);
    let folders = linked.chain([PathBuf::from("/etc")]).filter(|folder| folder.exists());
    let certificates = std::env::var_os(CERTIFICATES).map(PathBuf::from).filter(|it| it.exists());
    let folders = folders.chain(certificates);
    Paths { grants: folders.map(|folder| (folder, Rights::ReadFiles)).collect(), connects: true }
}

fn worker_filter() -> Filter {
    let mut filter = Filter::default();
    filter.allow(ALWAYS);
    filter.allow_if(mmap, &[Argument::lacks(2, libc::PROT_EXEC)]);
    filter.allow_if(mprotect, &[Argument::lacks(2, libc::PROT_EXEC)]);
    filter.allow_if(openat, &[Argument::lacks(2, libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC)]);
    filter.allow_values(ioctl, 1, &[libc::FIONREAD as i32]);
    filter.allow_values(clone, 0, &[THREAD_FLAGS]);
    filter.allow_values(fcntl, 1, &[libc::F_DUPFD_CLOEXEC, libc::F_GETFD, libc::F_GETFL]);
    let stream =
        Argument::masked(1, !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK), libc::SOCK_STREAM);
    filter.allow_if(socketpair, &[Argument::is(0, libc::AF_UNIX), stream]);
    let routes = [Argument::is(0, libc::AF_NETLINK), Argument::is(2, libc::NETLINK_ROUTE)];
    filter.allow_if(socket, &routes);
    for (family, icmp) in
        [(libc::AF_INET, libc::IPPROTO_ICMP), (libc::AF_INET6, libc::IPPROTO_ICMPV6)]
    {
        for (kind, protocol) in
            [(libc::SOCK_STREAM, 0), (libc::SOCK_DGRAM, 0), (libc::SOCK_DGRAM, icmp)]
        {
            let kind = Argument::masked(1, !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK), kind);
            filter.allow_if(socket, &[Argument::is(0, family), kind, Argument::is(2, protocol)]);
        }
    }
    filter
}

/// It forks the workers, which then confine themselves.
fn parent_filter() -> Filter {
    const FORK: i32 = libc::CLONE_CHILD_SETTID | libc::CLONE_CHILD_CLEARTID | libc::SIGCHLD;
    let mut filter = worker_filter();
    filter.allow_values(clone, 0, &[FORK]);
    filter.allow_values(prctl, 0, &[libc::PR_SET_PDEATHSIG, libc::PR_SET_NO_NEW_PRIVS]);
    filter.allow_values(seccomp, 0, &[libc::SECCOMP_SET_MODE_FILTER.cast_signed()]);
    filter
}
