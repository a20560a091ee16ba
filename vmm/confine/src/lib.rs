//! Giving up, for good, what a process never needs. A [`Filter`] limits its system calls, and
//! [`Paths`] its files. [`monitor`] and [`worker`] have those of `coppice-vmm`.

pub mod cgroup;
mod error;
mod ioctls;
pub mod monitor;
mod paths;
mod seccomp;
mod violation;
pub mod worker;

pub use error::Error;
pub use paths::{Paths, Rights};
pub use seccomp::{Argument, Filter, Program, THREAD_FLAGS};
pub use syscalls::Sysno;
