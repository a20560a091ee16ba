//! KVM itself: what this host offers, and the state that it keeps for a VM outside guest RAM.

mod baseline;
mod capabilities;
mod chips;
mod cpuid;
mod host;
pub mod ioctl;
mod msrs;
mod registers;
mod report;
#[cfg(test)]
mod speculation;
mod template;

use kvm_ioctls::{VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

pub use baseline::CpuBaseline;
use chips::{Clocks, Interrupts};
pub use cpuid::CpuModel;
pub use host::Host;
use registers::Registers;
pub use report::KvmReport;
pub use template::CpuTemplate;

/// Why KVM could not be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open /dev/kvm: {0}; `coppice doctor` says how to get it")]
    Open(kvm_ioctls::Error),
    #[error("this host's KVM lacks {0}; Coppice needs Linux 5.16 or later")]
    Lacks(&'static str),
    #[error("{call} failed: {cause}")]
    Call { call: &'static str, cause: kvm_ioctls::Error },
    #[error("KVM rejects the model-specific register {0:#x}")]
    Msr(u32),
    #[error("the snapshot does not fit this host: {0}")]
    Incompatible(String),
    #[error("this host's CPU lacks {0}, which the baseline has")]
    Baseline(&'static str),
    #[error("the CPU template does not fit this host: {0}")]
    Template(String),
}

/// For `map_err`: names the call that failed.
pub fn failed(call: &'static str) -> impl FnOnce(kvm_ioctls::Error) -> Error {
    move |cause| Error::Call { call, cause }
}

/// All that KVM knows of a VM.
#[derive(Serialize, Deserialize)]
pub struct State {
    vcpus: Vec<Registers>,
    interrupts: Interrupts,
    clocks: Clocks,
}

impl State {
    /// Reads the state of a VM whose vCPUs are all outside `KVM_RUN`, with no exit half done.
    pub fn save(host: &Host, vm: &VmFd, vcpus: &[&VcpuFd]) -> Result<Self, Error> {
        Ok(Self {
            vcpus: vcpus
                .iter()
                .map(|vcpu| Registers::save(host, vcpu))
                .collect::<Result<_, _>>()?,
            interrupts: Interrupts::save(vm)?,
            clocks: Clocks::save(host, vm, vcpus)?,
        })
    }

    /// Writes it to such a VM, whose RAM has been restored already, since KVM writes there too.
    pub fn restore(&self, host: &Host, vm: &VmFd, vcpus: &[&VcpuFd]) -> Result<(), Error> {
        if self.vcpus.len() != vcpus.len() {
            return Err(Error::Incompatible("it has state for another number of vCPUs".into()));
        }
        // Timers are armed against the TSC, so the clocks go before the local APICs.
        self.clocks.restore(host, vm, vcpus)?;
        for (registers, vcpu) in self.vcpus.iter().zip(vcpus) {
            registers.restore(host, vcpu)?;
        }
        // The IOAPIC delivers what it has pending, so it goes after them.
        self.interrupts.restore(vm)
    }
}

/// Stores one of KVM's structures as its bytes. Unlike kvm-bindings' own serde support, which pads
/// or cuts silently, this refuses any other length.
mod exact {
    use serde::de::Error as _;
    use serde::{Deserialize, Deserializer, Serializer};
    use zerocopy::{FromBytes, Immutable, IntoBytes};

    pub fn serialize<T: IntoBytes + Immutable, S: Serializer>(
        value: &T,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(value.as_bytes())
    }

    pub fn deserialize<'de, T: FromBytes, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
        let bytes = serde_bytes::ByteBuf::deserialize(from)?;
        T::read_from_bytes(&bytes)
            .map_err(|_| D::Error::invalid_length(bytes.len(), &std::any::type_name::<T>()))
    }
}
