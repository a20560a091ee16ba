//! Ending a worker, and knowing that it has ended.
//!
//! The monitor may signal no other process. Instead a worker's stderr is a pipe, its *lifeline*, on
//! which the kernel sends it `SIGKILL` once nobody can read that. The worker cannot undo this. So it
//! ends with the monitor too, however that ends, even if it is stopped or taken over.

use std::io::{self, Write};
use std::os::fd::OwnedFd;

use coppice_api::Error;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

const F_SETSIG: libc::c_int = 10;
/// How much of what a worker wrote before its end is kept.
const LAST_WORDS: usize = 400;

/// The monitor's end.
pub struct Lifeline(Mutex<Option<OwnedFd>>);

impl Lifeline {
    /// With the worker's end.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // The least that there is, since a user's pipes have a budget.
        fcntl_setpipe_size(&ours, 1)?;
        Ok((Self(Mutex::new(Some(ours))), theirs))
    }

    /// Kills the worker. Returns what it has written to its stderr, as one line.
    pub fn cut(&self) -> String {
        let mut words = [0; LAST_WORDS];
        let read = |pipe| rustix::io::read(pipe, &mut words).ok();
        let len = self.0.lock().take().and_then(read).unwrap_or(0);
        let words = String::from_utf8_lossy(&words[..len]);
        words.replace(char::is_control, " ").trim().into()
    }
}

/// For a new worker: makes its end of the lifeline all of its standard streams.
pub fn hold(lifeline: OwnedFd) -> io::Result<()> {
    rustix::stdio::dup2_stdin(&lifeline)?;
    rustix::stdio::dup2_stdout(&lifeline)?;
    rustix::stdio::dup2_stderr(&lifeline)?;
    let settings = [
        (libc::F_SETOWN, std::process::id().cast_signed()),
        (F_SETSIG, libc::SIGKILL),
        (libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK),
    ];
    for (command, value) in settings {
        // SAFETY: each of these takes a number, and touches no memory of ours.
        if unsafe { libc::fcntl(libc::STDERR_FILENO, command, value) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// For a worker that cannot go on, and owes no answer that could say why. Nothing is dropped, so the
/// monitor hears of no guest that has stopped, and finds these words when the sockets close.
pub fn end(cause: &Error) -> ! {
    let _ = io::stderr().write_all(cause.to_string().as_bytes());
    std::process::exit(1)
}

/// Waits until a process has ended with all its threads, and its VM is destroyed.
pub fn wait_for_end(pidfd: &OwnedFd, limit: Option<&Timespec>) {
    let _ = retry_on_intr(|| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], limit));
}
