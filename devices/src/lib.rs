//! The devices of a Coppice machine: serial, keyboard, power, VMGenID, and virtio block, net,
//! vsock, rng and balloon.
//!
//! There is no KVM, thread or lock in here. A request is served, and its interrupt raised, within
//! one call: that which announces it, or answers its doorbell. So nothing is ever in flight: whoever
//! holds the [`Devices`] while the vCPUs are stopped can save or restore them.
//!
//! Guest RAM is written only through `vm-memory` and one small module, which both keep the
//! [`WriteLog`]. So that has every page that KVM's own log misses.

#![deny(unsafe_code)]

mod bus;
mod counters;
mod error;
mod keyboard;
pub mod layout;
mod limiter;
mod mmds;
mod random;
mod serial;
#[cfg(test)]
mod tests;
mod virtio;
mod watch;
mod write_log;

pub use bus::{Config, Devices, Power, State};
pub use counters::{Counters, DeviceId, Flow};
pub use error::{Error, Fault};
pub use limiter::{Bucket, Limited, RateLimit};
pub use mmds::{Metadata, Mmds, MmdsConfig, MmdsCounters};
pub use virtio::balloon::{BalloonConfig, BalloonReport, Discard};
pub use virtio::block::{Disk, Drive};
pub use virtio::net::{Interface, Link, Offloads, Responder};
pub use virtio::remote::{Backend, RemoteDrive, Ring};
pub use virtio::uplink::UplinkConfig;
pub use virtio::vsock::host::{Dial, dial_beside};
pub use write_log::WriteLog;

/// Guest RAM, with a log of the pages that the host writes.
pub type Ram = vm_memory::GuestMemoryMmap<WriteLog>;

/// Raises an edge on the given GSI.
pub type Interrupt = std::sync::Arc<dyn Fn(u32) + Send + Sync>;
