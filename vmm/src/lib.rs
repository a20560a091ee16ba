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
//! The `coppice-vmm` binary serves this library on a socket. Trouble that no caller is waiting to
//! hear of is logged through [`tracing`].

mod audit;
mod budget;
mod catalog;
mod config;
mod diff;
mod durability;
mod handle;
mod holders;
mod images;
mod leases;
mod metrics;
mod network;
mod run_slots;
mod sandbox;
mod secrets;
mod table;
mod tags;
mod tenant;
mod tools;
mod volumes;
mod wait_queue;

pub use config::{Config, Limits};
pub use coppice_api::{
    AuditEntry, BaseImage, BaseUse, CallLimits, CellError, CellResult, Change, ChangeKind,
    Checkpoint, Display, Error, ErrorKind, FileInfo, FileKind, FolderMount, Halt, ImageInfo,
    Language, LayerId, LayerInfo, LeaseId, Manifest, Moved, OnExpiry, Rollback, SandboxId,
    SandboxInfo, SecretInfo, SecretRequest, SnapshotId, SnapshotInfo, Status, StoreCheck,
    StoreDamage, StoreUsage, Tier, UntrackedBlock, UpdateRequest, Verification, VolumeInfo,
    VolumeMount,
};
pub use coppice_confine::monitor::{Confinement, Role};
pub use coppice_devices::{
    BalloonConfig, BalloonReport, Bucket, Counters, DeviceId, Flow, Limited, Metadata, MmdsConfig,
    MmdsCounters, RateLimit,
};
pub use coppice_machine::arch::{CpuBaseline, CpuTemplate};
pub use coppice_machine::{DriveConfig, InterfaceConfig, MachineConfig};
pub use coppice_protocol::{Process, Resource, Selection, Size};
pub use coppice_snapshot::format::Supplier;
pub use coppice_store::AutoSuspend;
pub use coppice_uplink::{
    Policy as NetworkPolicy, PolicyError as NetworkPolicyError, Proxy, ProxyError,
};
pub use coppice_vm::{
    BootSource, CancelToken, Event, Hypervisor, KvmReport, Observer, Spawner, check_tap,
};
pub use diff::Comparison;
pub use durability::Import;
pub use handle::{
    Cell, CellOutput, CellStream, Chunk, Fork, GuestPath, Logs, Sandbox, Stream, Upload,
};
pub use images::Image;
pub use network::NetworkHelper;
pub use sandbox::{Call, CheckpointOptions, Options, Outcome, RollbackOptions};
pub use tags::Tags;
pub use tenant::{Lease, Tenant};
pub use tools::{Dispatcher, ToolCall, ToolOutcome};
