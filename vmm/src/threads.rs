//! The one place where threads are started, so that each is confined to what its job needs.

use std::io;
use std::thread::{Builder, JoinHandle};

/// There are many of these threads, and none recurses.
const VCPU_STACK_BYTES: usize = 512 << 10;

/// What a thread does, and so which system calls it may make in a confined process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Runs a guest, and its devices when it touches them. It opens no file and starts no thread.
    Vcpu,
    /// Serves a guest's devices from the host's side. It opens no file and starts no thread.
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
            crate::confine::narrow_to(self);
            job()
        })
    }
}
