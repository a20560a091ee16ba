//! One VM: KVM, RAM, vCPUs, the device bus and the call channel.
//!
//! The layers above see only two traits. A [`Hypervisor`] starts VMs, and a [`Vm`] takes messages.
//! [`Kvm`] is the hypervisor that runs real guests, in this process or each in a worker of its own.
//!
//! ```text
//!   driver      snapshots ─► pages and state            attendant   calls, disks, console, network
//!      │ guest::Guest, guest::Bus                           ▲ owner::Owner
//!      ▼ directly (local), or through sockets (worker)      │
//!   instance    RAM, vCPUs and devices. It holds no snapshot, and opens nothing.
//! ```

mod arch;
mod attendant;
mod call;
mod cancel;
mod driver;
mod equipment;
mod guest;
mod host_resources;
mod hypervisor;
mod instance;
mod journal;
mod kvm;
mod local;
mod messages;
mod owner;
mod pool;
mod ram;
mod tap;
mod watch;
mod worker;

pub use arch::{BootSource, KvmReport};
pub use call::{CallEnd, CallRequest, CallStream, Finished, Output, init_too_old};
pub use cancel::{CancelToken, OnCancel};
pub use host_resources::{Event, HostResources, Identity, Observer, Uplink, random};
pub use hypervisor::{Kvm, KvmConfig};
pub use journal::{Journal, LogTail};
pub use messages::*;
pub use tap::check_tap;
pub use worker::{Spawner, WORKER_BYTES};
