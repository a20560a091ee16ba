//! The last words of a process that made a forbidden system call.
//!
//! The kernel has already refused the call, so nothing rests on this code but the message. It runs
//! in a signal handler: it takes no lock and allocates nothing.

use std::fmt::Arguments;
use std::io::{self, Cursor, Write};

use libc::{c_int, c_void};
use syscalls::Sysno;

/// Firecracker's exit code for the same.
const BAD_SYSCALL: c_int = 148;
/// The `si_code` of a `SIGSYS` that a filter raised.
const FROM_SECCOMP: c_int = 1;

pub fn report_and_exit_on_sigsys() -> io::Result<()> {
    // SAFETY: zeros are a valid `sigaction` and an empty set, all pointers are to live locals or
    // null, and the handler is async-signal-safe.
    let failed = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_sigsys as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        // Whoever started us may have left it blocked.
        let mut sigsys = std::mem::zeroed();
        libc::sigaddset(&raw mut sigsys, libc::SIGSYS);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const sigsys, std::ptr::null_mut());
        libc::sigaction(libc::SIGSYS, &raw const action, std::ptr::null_mut()) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

extern "C" fn on_sigsys(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: with `SA_SIGINFO`, the kernel passes these two, which outlive the handler.
    let (info, context) = unsafe { (&*info, &*context.cast::<libc::ucontext_t>()) };
    if info.si_code != FROM_SECCOMP {
        exit(format_args!("received SIGSYS"));
    }
    let [number, first, second, third] =
        [libc::REG_RAX, libc::REG_RDI, libc::REG_RSI, libc::REG_RDX]
            .map(|register| context.uc_mcontext.gregs[register.unsigned_abs() as usize]);
    let call = usize::try_from(number).ok().and_then(Sysno::new);
    let call = call.map_or("unknown", |call| call.name());

    let mut thread = [0_u8; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, thread.as_mut_ptr()) };
    let thread = str::from_utf8(&thread).unwrap_or_default().trim_end_matches('\0');
    exit(format_args!(
        "the thread {thread:?} made the forbidden system call {number}, \
         {call}({first:#x}, {second:#x}, {third:#x}, ...)"
    ));
}

/// Ends the process at once, with one line on stderr.
pub fn exit(why: Arguments<'_>) -> ! {
    let mut line = Cursor::new([0; 256]);
    let _ = writeln!(line, "coppice-vmm: {why}; shutting down");
    // SAFETY: the cursor's position is within its buffer, and both calls are async-signal-safe.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), line.position() as usize);
        libc::_exit(BAD_SYSCALL)
    }
}
