//! PID 1 of a Coppice guest: it mounts the root, reaps orphans and runs the monitor's calls.
//!
//! It is one thread around one `poll`. Once booted it never touches the disk, so nothing that a
//! call does to the files can stop it.

// Rust's own entry point aborts if there is no console and no /dev/null, as in a bare initramfs,
// and changes signal dispositions that calls would inherit.
#![cfg_attr(not(test), no_main)]

mod accounts;
mod boot;
mod call;
mod cgroup;
mod channel;
mod child;
mod client;
mod clock;
mod entropy;
mod files;
mod identity;
mod pipes;
mod server;
mod service;
mod sys;
mod tasks;
mod terminal;

use std::fmt::Display;
use std::io::Write;

use rustix::system::{RebootCommand, reboot};

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn main() -> std::ffi::c_int {
    if rustix::process::getpid().is_init() {
        let Err(error) = boot::set_up().and_then(|()| server::Server::connect()?.run());
        complain(format_args!("{error:#}; powering off"));
        rustix::fs::sync();
        // Should this fail, the kernel panics at our exit, which also ends the guest.
        let _ = reboot(RebootCommand::PowerOff);
        return 1;
    }
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match args.as_slice() {
        [command, action] if command == "files" && action == "list" => files::list(),
        [command, action] if command == "files" && action == "hash" => files::hash(),
        _ => {
            complain("not PID 1, so the only commands are `files list` and `files hash`");
            return 2;
        }
    };
    if let Err(error) = &outcome {
        complain(format_args!("{error:#}"));
    }
    outcome.is_err().into()
}

/// Writes to stderr, which for PID 1 is the console. Unlike `eprintln!` it survives a failure.
fn complain(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("coppice-init: {message}\n").as_bytes());
}
