//! x86-64: what its KVM offers, how it boots, and the state that it keeps outside guest RAM.

mod boot;
mod capabilities;
mod chips;
mod host;
mod ioctl;
pub mod layout;
mod msrs;
mod registers;
mod report;
mod shadow;
#[cfg(test)]
mod speculation;

use coppice_machine::arch::KvmState;
use kvm_ioctls::{VcpuFd, VmFd};

use crate::kvm::Error;
pub use boot::{BootFiles, BootSource, load};
pub use host::{Facts, Host, create_vcpus, create_vm};
pub use report::KvmReport;
pub use shadow::Shadowed;

/// Reads the state of a VM whose vCPUs are all outside `KVM_RUN`, with no exit half done.
pub fn save(host: &Facts, vm: &VmFd, vcpus: &[&VcpuFd]) -> Result<KvmState, Error> {
    Ok(KvmState {
        vcpus: vcpus.iter().map(|vcpu| registers::save(host, vcpu)).collect::<Result<_, _>>()?,
        interrupts: chips::save_interrupts(vm)?,
        clocks: chips::save_clocks(host, vm, vcpus)?,
    })
}

/// Writes it to such a VM, whose RAM has been restored already, since KVM writes there too.
pub fn restore(state: &KvmState, host: &Facts, vm: &VmFd, vcpus: &[&VcpuFd]) -> Result<(), Error> {
    if state.vcpus.len() != vcpus.len() {
        return Err(Error::Incompatible("it has state for another number of vCPUs".into()));
    }
    // Timers are armed against the TSC, so the clocks go before the local APICs.
    chips::restore_clocks(&state.clocks, host, vm, vcpus)?;
    for (saved, vcpu) in state.vcpus.iter().zip(vcpus) {
        registers::restore(saved, host, vcpu)?;
    }
    // The IOAPIC delivers what it has pending, so it goes after them.
    chips::restore_interrupts(&state.interrupts, vm)
}
