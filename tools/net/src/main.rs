//! The way out of a monitor's sandboxes: it turns their packets into ordinary sockets of the host,
//! as far as each one's policy allows.
//!
//! The monitor starts it with the control socket as stdin. This first process sees no packet. It
//! forks a worker for each link, so that a guest can crash, stall or fill only its own.

mod confine;
mod gate;
mod guest;
mod host;
mod resolver;
mod secrets;
mod session;
mod tcp;
mod udp;

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use coppice_uplink::link::Links;
use rustix::net::{SocketType, sockopt};

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "coppice-net: {error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let control = take_control_socket()?;
    let narrower = confine::apply()?;
    host::use_only_dns();
    while let Some(links) = Links::accept(&control).context("cannot hear the monitor")? {
        // SAFETY: this process has one thread, so the child inherits no lock that is held.
        match unsafe { libc::fork() } {
            0 => {
                drop(control);
                narrower.apply()?;
                return session::serve(Box::leak(links.into())).context("cannot serve a sandbox");
            }
            // The link closes, which the monitor reports as a denial.
            -1 => {
                let error = io::Error::last_os_error();
                let _ = writeln!(io::stderr(), "coppice-net: cannot start a worker: {error}");
            }
            _ => {}
        }
    }
    Ok(())
}

/// Moves the socket off stdin, so that a worker can close it, and lets go of all else inherited.
fn take_control_socket() -> Result<OwnedFd> {
    ensure!(
        sockopt::socket_type(io::stdin()) == Ok(SocketType::SEQPACKET),
        "this is started by coppice-vmm, which looks for it in its own folder"
    );
    std::env::set_current_dir("/")?;
    // SAFETY: nothing here owns a descriptor yet, and no handler is installed. With `SIGCHLD`
    // ignored, the kernel reaps the workers.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
    }
    let control = io::stdin().as_fd().try_clone_to_owned()?;
    // SAFETY: nothing reads stdin. Stdout is no loss: the monitor gives us none.
    ensure!(unsafe { libc::dup2(1, 0) } == 0, "cannot replace stdin");
    Ok(control)
}
