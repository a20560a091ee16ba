//! One VM: KVM, RAM, vCPUs, the device bus and the call channel.
//!
//! The layers above see only two traits. A [`Hypervisor`] starts VMs, and a [`Vm`] takes messages.
//! [`Kvm`] is the hypervisor that runs guests in this process.

mod arch;
mod call;
mod cancel;
mod host_resources;
mod hypervisor;
mod instance;
mod kvm;
mod messages;
mod pool;
mod ram;
mod tap;

pub use arch::{BootSource, KvmReport};
pub use call::{CallEnd, CallRequest, CallStream, Finished, Output};
pub use cancel::{CancelToken, OnCancel};
pub use host_resources::{Event, HostResources, Identity, Observer, Uplink, random};
pub use hypervisor::{Kvm, KvmConfig};
pub use messages::*;
pub use tap::check_tap;
