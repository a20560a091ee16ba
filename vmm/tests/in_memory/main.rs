//! The layers above the VM, on VMs that are plain data. These tests need no KVM.

#![allow(clippy::unwrap_used, reason = "helpers are test code too")]

mod faults;
mod guest;
mod hazards;
mod host;
mod lost_worker;
mod model;
mod vm;
mod write_behind;
