//! Looking into a process of the monitor's, and making it do things.

use std::fs;

use libc::{c_long, pid_t};

use crate::support::*;

/// The ids and names of a process's own threads. KVM adds some that never leave the kernel.
pub fn threads(pid: u32) -> Vec<(pid_t, String)> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let named = tasks.filter_map(|task| {
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        Some((task.file_name().to_str()?.parse().ok()?, name.trim().to_owned()))
    });
    named.filter(|(_, name)| !name.starts_with("kvm-")).collect()
}

pub fn status(thread: pid_t, field: &str) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{thread}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(":\t")?.parse().ok())
}

/// As a debugger would, turns the wait that a thread sleeps in into another system call.
pub fn make_call(pid: u32, name: &str, call: c_long, [first, second, third]: [i32; 3]) {
    const RESTART: i64 = -512;
    let (thread, _) = threads(pid).into_iter().find(|(_, found)| found == name).expect(name);
    eventually(|| {
        // SAFETY: the thread is our descendant's, and the only pointers are to live locals.
        unsafe {
            let mut registers: libc::user_regs_struct = std::mem::zeroed();
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, thread, 0_usize, 0_usize), 0);
            libc::ptrace(libc::PTRACE_INTERRUPT, thread, 0_usize, 0_usize);
            libc::waitpid(thread, &mut 0, libc::__WALL);
            libc::ptrace(libc::PTRACE_GETREGS, thread, 0_usize, &raw mut registers);
            let waits =
                [libc::SYS_futex, libc::SYS_epoll_wait, libc::SYS_accept4, libc::SYS_recvfrom];
            let waiting = waits.contains(&registers.orig_rax.cast_signed());
            if waiting {
                registers.rax = RESTART.cast_unsigned();
                registers.orig_rax = call.cast_unsigned();
                [registers.rdi, registers.rsi, registers.rdx] =
                    [first, second, third].map(|value| i64::from(value).cast_unsigned());
                libc::ptrace(libc::PTRACE_SETREGS, thread, 0_usize, &raw const registers);
            }
            libc::ptrace(libc::PTRACE_DETACH, thread, 0_usize, 0_usize);
            waiting.then_some(()).ok_or_else(|| format!("{name} is not waiting"))
        }
    });
}
