//! The state that KVM keeps for a VM outside guest RAM. The fields' names are the file format.

use kvm_bindings::{
    kvm_debugregs, kvm_irqchip, kvm_lapic_state, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs,
};
use serde::{Deserialize, Serialize};

/// All that KVM knows of a VM.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct KvmState {
    /// Each vCPU's.
    pub vcpus: Vec<Registers>,
    /// The two PICs, and then the IOAPIC.
    pub interrupts: [Chip; 3],
    /// The guest's time.
    pub clocks: Clocks,
}

/// The state of one vCPU.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each field is the structure of KVM's that its type names")]
pub struct Registers {
    pub mp_state: u32,
    #[serde(with = "exact")]
    pub general: kvm_regs,
    #[serde(with = "exact")]
    pub special: kvm_sregs,
    #[serde(with = "serde_bytes")]
    pub xsave: Vec<u8>,
    #[serde(with = "exact")]
    pub xcrs: kvm_xcrs,
    #[serde(with = "exact")]
    pub debug: kvm_debugregs,
    pub msrs: Vec<(u32, u64)>,
    #[serde(with = "exact")]
    pub lapic: kvm_lapic_state,
    #[serde(with = "exact")]
    pub events: kvm_vcpu_events,
}

/// An interrupt chip.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Chip(#[serde(with = "exact")] pub kvm_irqchip);

/// kvmclock and each vCPU's TSC at one instant. A restored guest goes on from these readings, so
/// its monotonic time never jumps; init sets the wall clock.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Clocks {
    /// kvmclock.
    pub kvmclock_ns: u64,
    /// Each vCPU's TSC.
    pub tsc: Vec<u64>,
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
