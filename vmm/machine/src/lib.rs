//! A machine's configuration and saved state, as data. Nothing here runs a guest, so the store and
//! every kind of VM can share these types.

pub mod arch;
mod config;
mod defaults;
mod digests;
mod drive;
mod machine;
mod saved;
mod snapshot;

pub use config::{DriveConfig, InterfaceConfig, MAX_SHARED_BYTES, MachineConfig, VolumeCopy};
pub use defaults::{Defaults, check_cwd, check_env};
pub use digests::{Digests, is_digest};
pub use drive::Drive;
pub use machine::{Machine, Shape};
pub use saved::{HostEndpoints, Loader, StateFile};
pub use snapshot::{Pools, Snapshot};
