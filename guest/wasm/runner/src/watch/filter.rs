//! The seccomp filter that stops a program at the calls which [`attempt`](super::attempt) judges.

use std::io;
use std::mem::offset_of;
use std::os::fd::{FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long};
use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_USER_NOTIF, seccomp_data, sock_filter};

use super::attempt::{CHANGES, WRITING};

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// Installs it in this process, which must be unable to gain privileges. Returns its listener.
pub fn install(network: bool) -> io::Result<OwnedFd> {
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        step(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 1, 0),
        verdict(SECCOMP_RET_ALLOW),
        load(offset_of!(seccomp_data, nr)),
    ];
    let mut always: Vec<_> = CHANGES.iter().map(|change| change.call).collect();
    always.extend([libc::SYS_openat2].into_iter().chain(network.then_some(libc::SYS_connect)));
    for call in always {
        program.extend([unless(call, 1), verdict(SECCOMP_RET_USER_NOTIF)]);
    }
    // Each is a call, one of its arguments, and the bits of that which make it worth a look.
    let mut sometimes = vec![(libc::SYS_open, 1, WRITING), (libc::SYS_openat, 2, WRITING)];
    sometimes.extend(network.then_some((libc::SYS_sendto, 5, u32::MAX)));
    for (call, argument, bits) in sometimes {
        program.extend([
            unless(call, 4),
            load(offset_of!(seccomp_data, args) + 8 * argument),
            step(BPF_JMP | BPF_JSET | BPF_K, bits, 0, 1),
            verdict(SECCOMP_RET_USER_NOTIF),
            verdict(SECCOMP_RET_ALLOW),
        ]);
    }
    program.push(verdict(SECCOMP_RET_ALLOW));

    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    // A signal must not fail a call that would never have waited but for us.
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: the kernel only reads the program, and nothing else owns the new descriptor.
    unsafe {
        match libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        ) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd as i32)),
        }
    }
}

fn step(code: u32, k: u32, skip_if_true: u8, skip_if_false: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: skip_if_true, jf: skip_if_false, k }
}

fn load(offset: usize) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0)
}

/// Skips so many steps unless it is this call.
fn unless(call: c_long, steps: u8) -> sock_filter {
    step(BPF_JMP | BPF_JEQ | BPF_K, call.unsigned_abs() as u32, 0, steps)
}

fn verdict(action: u32) -> sock_filter {
    step(BPF_RET | BPF_K, action, 0, 0)
}
