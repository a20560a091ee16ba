//! A KVM monitor that checkpoints, rolls back and forks whole Linux VMs, at a cost that follows
//! what changed.
//!
//! A [`Tenant`] has a tree of snapshots. A [`Sandbox`] is a cursor on that tree, which borrows a VM
//! while it runs. Every method blocks, and can be called from any number of threads.
//!
//! ```no_run
//! use coppice_vmm::{Call, Config, Image, Options, Tenant};
//!
//! let tenant = Tenant::new(Config::default())?;
//! let sandbox = tenant.create(&Image::named("default"), Options::default())?;
//! let outcome = sandbox.exec(&Call::shell("rm -rf /usr; exit 1").atomic())?;
//! assert!(outcome.rolled_back);
//! assert!(sandbox.exec(&Call::argv(["python3", "--version"]))?.success());
//! # Ok::<(), coppice_vmm::Error>(())
//! ```
//!
//! The `coppice-vmm` binary serves this library on a socket, and uses nothing that is private to it.

mod audit;
mod boot;
mod cancel;
mod confine;
mod defaults;
mod digests;
mod drive;
mod error;
mod json;
mod kvm;
mod layer_id;
mod machine;
mod network;
mod ram;
mod sandbox;
mod saved;
mod snapshot;
mod store;
mod tenant;
mod threads;
mod tools;
mod vm;
mod wait_queue;

pub use boot::BootSource;
pub use confine::Confinement;
pub use coppice_devices::{
    BalloonConfig, BalloonReport, Bucket, Counters, DeviceId, Flow, Limited, Metadata, MmdsConfig,
    MmdsCounters, RateLimit,
};
pub use coppice_protocol::{Process, Resource, Size};
pub use coppice_snapshot::{LeaseId, SandboxId, SnapshotId};
pub use coppice_uplink::{Policy as NetworkPolicy, PolicyError as NetworkPolicyError};
pub use error::{Error, ErrorKind};
pub use kvm::{CpuBaseline, CpuTemplate, KvmReport};
pub use layer_id::LayerId;
pub use machine::{DriveConfig, InterfaceConfig, MachineConfig};
pub use network::NetworkHelper;
pub use sandbox::{
    AutoSuspend, Call, CallLimits, Cell, CellError, CellResult, Checkpoint, Chunk, Fork, GuestPath,
    Language, Options, Outcome, Rollback, Sandbox, SandboxInfo, Status, Stream, Tags, Upload,
};
pub use snapshot::Moved;
pub use store::{BaseImage, BaseUse, Import, LayerInfo, Manifest};
pub use tenant::{Config, Image, ImageInfo, Lease, Limits, SnapshotInfo, Tenant};
pub use threads::Role;
pub use tools::{Dispatcher, Halt, Tier, ToolCall, ToolOutcome};
pub use vm::{Event, Observer, UntrackedBlock, Verification};
