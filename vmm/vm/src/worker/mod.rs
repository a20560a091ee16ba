//! Workers: a confined process for each VM, so that a guest which takes over its devices gains nothing.
//!
//! ```text
//!   monitor                                     worker
//!   proxy    ── control socket: commands ─────► inside: the main thread
//!            ◄─ window: pages, either way ────►
//!   service  ◄─ service socket: disks, notices ─ inside::owner: whichever thread drives a device
//!   process  ── lifeline: closing it kills ───►
//! ```
//!
//! A worker maps its guest's base, and a slab of one of its ancestors. Every other page is copied
//! through the window when it is needed, so the worker never holds a snapshot, a drive or a path.

mod inside;
mod process;
mod protocol;
mod proxy;
mod remote;
mod service;
mod spawner;
mod window;
mod wire;

pub use protocol::Purpose;
pub use proxy::Worker;
pub use remote::WORKER_BYTES;
pub use spawner::Spawner;
