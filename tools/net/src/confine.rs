//! Giving up all but outgoing sockets and the resolver's configuration.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope,
    path_beneath_rules,
};
use libc::*;
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch, apply_filter,
};

#[rustfmt::skip]
const ALWAYS: &[c_long] = &[
    // Memory, threads and time.
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_futex, SYS_rseq, SYS_set_robust_list,
    SYS_sched_yield, SYS_sched_getaffinity, SYS_clock_gettime, SYS_getrandom, SYS_getpid, SYS_gettid,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
    SYS_exit, SYS_exit_group,
    // Sockets. None can listen.
    SYS_read, SYS_write, SYS_writev, SYS_close, SYS_poll, SYS_ppoll, SYS_eventfd2,
    SYS_bind, SYS_connect, SYS_shutdown, SYS_getsockname, SYS_getsockopt, SYS_setsockopt,
    SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_recvfrom, SYS_recvmsg,
    // The resolver's configuration.
    SYS_lseek, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_uname,
];

/// What a worker gives up beyond that.
pub struct Narrower(BpfProgram);

/// Confines this process, which has one thread, and all that descend from it.
pub fn apply() -> Result<Narrower> {
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .and_then(|()| set_no_new_privs(true))
        .context("cannot give up privileges")?;
    restrict_paths().context("cannot apply Landlock")?;
    apply_filter(&filter(true)?).context("cannot apply a seccomp filter")?;
    Ok(Narrower(filter(false)?))
}

impl Narrower {
    pub fn apply(&self) -> Result<()> {
        set_parent_process_death_signal(Some(Signal::KILL)).context("cannot follow its parent")?;
        apply_filter(&self.0).context("cannot apply a seccomp filter")
    }
}

/// Whole folders, since a rule for a file ends when another is renamed over it.
fn restrict_paths() -> Result<(), landlock::RulesetError> {
    let folder_of = |file| Some(Path::new(file).canonicalize().ok()?.parent()?.to_owned());
    let linked = [crate::host::HOSTS, "/etc/resolv.conf"].into_iter().filter_map(folder_of);
    Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V9))?
        .handle_access(AccessNet::BindTcp)?
        .scope(Scope::Signal | Scope::AbstractUnixSocket)?
        .create()?
        .add_rules(path_beneath_rules(linked.chain([PathBuf::from("/etc")]), AccessFs::ReadFile))?
        .restrict_self()
        .map(drop)
}

/// Any other call fails as if the kernel lacked it, which the C library's resolver copes with.
fn filter(forks: bool) -> Result<BpfProgram, BackendError> {
    const ALL: c_int = -1;
    const THREAD: c_int = CLONE_VM
        | CLONE_FS
        | CLONE_FILES
        | CLONE_SIGHAND
        | CLONE_THREAD
        | CLONE_SYSVSEM
        | CLONE_SETTLS
        | CLONE_PARENT_SETTID
        | CLONE_CHILD_CLEARTID;
    let mut rules: BTreeMap<_, _> = ALWAYS.iter().map(|&call| (call, Vec::new())).collect();
    // Each test is an argument, a mask and a value.
    let mut allow = |call, tests: &[(u8, c_int, c_int)]| {
        let condition = |&(argument, mask, value): &(u8, c_int, c_int)| {
            let test = SeccompCmpOp::MaskedEq(mask.cast_unsigned().into());
            let value = value.cast_unsigned().into();
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)
        };
        let rule = SeccompRule::new(tests.iter().map(condition).collect::<Result<_, _>>()?)?;
        rules.entry(call).or_default().push(rule);
        Ok::<_, BackendError>(())
    };
    allow(SYS_mmap, &[(2, PROT_EXEC, 0)])?;
    allow(SYS_mprotect, &[(2, PROT_EXEC, 0)])?;
    allow(SYS_openat, &[(2, O_ACCMODE | O_CREAT | O_TRUNC, O_RDONLY)])?;
    allow(SYS_ioctl, &[(1, ALL, FIONREAD as c_int)])?;
    allow(SYS_clone, &[(0, ALL, THREAD)])?;
    allow(SYS_socket, &[(0, ALL, AF_NETLINK), (2, ALL, NETLINK_ROUTE)])?;
    for family in [AF_INET, AF_INET6] {
        for kind in [SOCK_STREAM, SOCK_DGRAM] {
            let flags = SOCK_CLOEXEC | SOCK_NONBLOCK;
            allow(SYS_socket, &[(0, ALL, family), (1, !flags, kind), (2, ALL, 0)])?;
        }
    }
    if forks {
        allow(SYS_clone, &[(0, ALL, CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID | SIGCHLD)])?;
        allow(SYS_prctl, &[(0, ALL, PR_SET_PDEATHSIG)])?;
        allow(SYS_prctl, &[(0, ALL, PR_SET_NO_NEW_PRIVS)])?;
        allow(SYS_seccomp, &[(0, ALL, SECCOMP_SET_MODE_FILTER.cast_signed())])?;
    }
    let otherwise = SeccompAction::Errno(ENOSYS.cast_unsigned());
    SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}
