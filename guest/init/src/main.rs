//! PID 1 of a Coppice guest: it mounts the root, reaps orphans and runs the monitor's calls.
//!
//! It is one thread around one `poll`. Once booted it needs no file, so nothing that a call does to
//! the files can stop it.

// Rust's own entry point aborts if there is no console and no /dev/null, as in a bare initramfs,
// and changes signal dispositions that calls would inherit.
#![cfg_attr(not(test), no_main)]

mod boot;
mod build;
mod call;
mod cgroup;
mod channel;
mod child;
mod client;
mod clock;
mod disk;
mod entropy;
mod etc;
mod exchange;
mod files;
mod identity;
mod interpreter;
mod log;
mod network;
mod page_cache;
mod pipes;
mod port;
mod server;
mod service;
mod strays;
mod sys;
mod tasks;
mod terminal;
mod trust;
mod volume;

use std::fmt::Display;
use std::io::{self, Write};

use coppice_protocol::{ESCAPED_FILES, NO_SUCH_FILE, unescape};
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
    let args: Option<Vec<_>> = args.iter().map(|arg| arg.to_str()).collect();
    let outcome = match args.unwrap_or_default().as_slice() {
        ["files", words @ ..] => files::run(words.iter().map(|word| word.as_bytes().into())),
        [ESCAPED_FILES, words @ ..] => files::run(words.iter().map(|word| unescape(word))),
        ["connect", port] => return port::connect(port),
        ["listening", port] => return port::await_listener(port),
        ["build", words @ ..] => build::run(words),
        ["disk", "grow"] => disk::grow(),
        ["disk", "discard"] => disk::discard(),
        ["disk", "seal"] => disk::seal(),
        ["volume", "mount", index, path, mode] => volume::mount(index, path, mode),
        ["volume", "flush", index] => volume::flush(index),
        ["trust"] => trust::run(),
        ["interpreter", language] => interpreter::serve(language),
        ["driver", language] => interpreter::become_driver(language),
        _ => {
            complain(
                "not PID 1, so the only commands are `files …`, `connect PORT`, `listening PORT`, \
                 `build …`, `disk …`, `volume …`, `trust`, `interpreter LANGUAGE` and `driver LANGUAGE`; \
                 `service`, `warm` and `cell` work only as a call's own argv",
            );
            return 2;
        }
    };
    let Err(error) = outcome else { return 0 };
    complain(format_args!("{error:#}"));
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::NotFound) => NO_SUCH_FILE,
        _ => 1,
    }
}

/// Writes to stderr, which for PID 1 is the console. Unlike `eprintln!` it survives a failure.
fn complain(message: impl Display) {
    let _ = io::stderr().write_all(format!("coppice-init: {message}\n").as_bytes());
}
