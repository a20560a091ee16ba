//! The monitor's program: one tenant, served on a Unix socket. It parses requests, calls
//! `coppice_vmm`, and nothing more.

mod api;
mod confinement;
mod connections;
mod exit;
mod flags;
mod hangups;
mod heap;
pub mod http;
mod line_writer;
mod log;
mod run;
mod socket;
mod suppliers;
mod terminal;

pub use heap::CountedHeap;
pub use run::main;

/// The sandbox that Firecracker's routes address.
const DEFAULT: &str = "default";
