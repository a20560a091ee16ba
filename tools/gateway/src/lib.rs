//! The gateway: it maps a key to a tenant, and offers the safe operations of that tenant's monitor.
//!
//! ```text
//!   listener ─► connection ─► router ─┬─ v1 ──────────┐
//!                                     ├─ mcp ─────────┤
//!                                     ├─ e2b ─────────┼─► tenant ─► monitor
//!                                     └─ ports ─► guest ┘
//! ```
//!
//! Its only state is the files of its keys, and the builds of templates that are under way, with their
//! uploads. Whatever it knows of a sandbox or a template is in that one's labels.

mod address;
pub mod body;
mod builds;
mod config;
mod connection;
mod e2b;
mod gateway;
mod guest;
pub mod key_commands;
mod keys;
mod labels;
mod launch;
mod lease;
pub mod listener;
mod local;
mod mcp;
mod metrics;
pub mod monitor;
mod ports;
pub mod proxy;
mod router;
mod tenant;
mod uploads;
mod v1;
mod visit;
mod volume_locks;

pub use config::{Allowance, Config, DEFAULT_TENANT, tenant_name};
pub use keys::Keys;
pub use launch::{Launcher, Monitors, coppice_program};
pub use local::{Jailing, LocalMonitors};
pub use router::{fault, segments};
