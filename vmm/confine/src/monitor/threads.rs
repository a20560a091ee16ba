//! The one place where threads are started, so that each is confined to what its job needs.
//!
//! A thread inherits its parent's filters and can only add to them. So the process gets the list of
//! `Control` once, which costs such threads nothing to start, and a thread that faces a guest adds
//! its own narrower list before it does anything else.

use std::io;
use std::sync::OnceLock;
use std::thread::{Builder, JoinHandle};

use super::lists;
use crate::error::{Error, failed};
use crate::seccomp::Program;
use crate::violation;

static NARROWER: OnceLock<[(Role, Program); 2]> = OnceLock::new();

/// There are many of these threads, and none recurses.
const VCPU_STACK_BYTES: usize = 512 << 10;

/// What a thread does, and so which system calls it may make in a confined process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Runs a guest, and its devices when it touches them. It opens no file and starts no thread.
    Vcpu,
    /// Feeds a guest's devices from the host's side, or a call from its client. It opens no file and starts no thread.
    Device,
    /// Anything else: serving requests, building VMs, reading and writing snapshots.
    Control,
}

impl Role {
    /// Starts a thread in this role. Only a `Control` thread may call it.
    pub fn spawn<T: Send + 'static>(
        self,
        name: &str,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<JoinHandle<T>> {
        let mut builder = Builder::new().name(name.into());
        if self == Self::Vcpu {
            builder = builder.stack_size(VCPU_STACK_BYTES);
        }
        builder.spawn(move || {
            self.narrow();
            job()
        })
    }

    /// No guest is served by a thread that could not be confined, so failing ends the process.
    fn narrow(self) {
        let found = NARROWER.get().into_iter().flatten().find(|(role, _)| *role == self);
        if let Some(Err(error)) = found.map(|(_, program)| program.apply()) {
            violation::exit(format_args!("a new thread is not confined: {error:?}"));
        }
    }
}

/// Filters this thread as `Control`, and every later one by its role.
pub(super) fn install_filters() -> Result<(), Error> {
    let vcpu = (Role::Vcpu, lists::for_vcpus().or_trap()?);
    let device = (Role::Device, lists::for_devices().or_trap()?);
    // The first use looks for the vDSO, by calls that no thread needs otherwise.
    let _ = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    violation::report_and_exit_on_sigsys().map_err(failed("handle SIGSYS"))?;
    lists::for_control().or_trap()?.apply()?;
    NARROWER.get_or_init(|| [vcpu, device]);
    Ok(())
}
