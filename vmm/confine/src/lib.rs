//! Giving up, for good, what a process never needs. A [`Filter`] limits its system calls, and
//! [`Paths`] its files. [`monitor`] has those of `coppice-vmm`.

mod error;
pub mod monitor;
mod paths;
mod seccomp;

pub use error::Error;
pub use paths::{Paths, Rights};
pub use seccomp::{Argument, Filter, Program, THREAD_FLAGS};
pub use syscalls::Sysno;
