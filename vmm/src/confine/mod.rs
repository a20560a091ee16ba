//! Giving up, for good, what a monitor never needs: most system calls, and most of the host.

mod lists;
mod paths;
mod seccomp;
mod violation;

use std::path::PathBuf;

use crate::error::{Result, host};
pub(crate) use seccomp::narrow_to;

/// What a process may still do once it is confined. `docs/security.md` has the whole of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Confinement {
    /// Whether each thread is held to the system calls of its [`Role`](crate::Role). Any other
    /// ends the process with status 148. On by default.
    pub seccomp: bool,
    /// Files and folders that may be read. If this and `writable` are empty, any may be read and
    /// written, as far as their owners and modes allow.
    pub readable: Vec<PathBuf>,
    /// Files and folders that may be read and written.
    pub writable: Vec<PathBuf>,
}

impl Default for Confinement {
    fn default() -> Self {
        Self { seccomp: true, readable: Vec::new(), writable: Vec::new() }
    }
}

impl Confinement {
    /// Confines the calling thread, and every thread that descends from it from now on. Call it
    /// before starting any, and only in a program that does nothing but serve a tenant.
    ///
    /// With `seccomp`, this takes the signal `SIGSYS`.
    pub fn apply(&self) -> Result<()> {
        rustix::thread::set_no_new_privs(true).map_err(host("give up gaining privileges"))?;
        paths::restrict(&self.readable, &self.writable)?;
        if self.seccomp {
            seccomp::install()?;
        }
        Ok(())
    }
}
