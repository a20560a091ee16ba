//! The layers above the VM, on VMs that are plain data. These tests need no KVM.

mod faults;
mod guest;
mod hazards;
mod host;
mod model;
mod vm;
