//! What ends the process.

use std::sync::mpsc::Sender;

use anyhow::Context;
use coppice_vmm::Role;

/// Something that may end the process.
pub enum Exit {
    Requested,
    HungUp,
    /// The guest of the sandbox `default` has stopped.
    GuestStopped {
        reason: String,
        failed: bool,
    },
}

/// Blocks the signals that end us, here and so in every later thread, and waits for them in one.
pub fn forward_signals(exit: Sender<Exit>) -> anyhow::Result<()> {
    // SAFETY: the set is initialised before it is used, and all pointers are to it or null.
    let signals = unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&raw mut signals);
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
            libc::sigaddset(&raw mut signals, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const signals, std::ptr::null_mut());
        // A file over the size limit is then an error like any other.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        // The kernel then reaps our children, and in a jail the orphans that fall to us.
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        signals
    };
    let wait = move || {
        let mut signal = 0;
        // SAFETY: both pointers are to live locals.
        unsafe { libc::sigwait(&raw const signals, &raw mut signal) };
        let _ = exit.send(if signal == libc::SIGHUP { Exit::HungUp } else { Exit::Requested });
    };
    Role::Control.spawn("signals", wait).context("cannot start a thread")?;
    Ok(())
}
