//! The parts of KVM's API that the monitor cannot do without.

use kvm_ioctls::Kvm;

/// Pairs each constant of `kvm_bindings` with its name.
macro_rules! named {
    ($($name:ident),* $(,)?) => { &[$((kvm_bindings::$name, stringify!($name))),*] };
}

const REQUIRED: &[(u32, &str)] = named![
    // Building a VM.
    KVM_CAP_USER_MEMORY,
    KVM_CAP_SET_TSS_ADDR,
    KVM_CAP_IRQCHIP,
    KVM_CAP_EXT_CPUID,
    KVM_CAP_TSC_DEADLINE_TIMER,
    // Pausing it, and finding the pages that it wrote.
    KVM_CAP_IMMEDIATE_EXIT,
    KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2,
    // Saving and restoring its state.
    KVM_CAP_MP_STATE,
    KVM_CAP_VCPU_EVENTS,
    KVM_CAP_DEBUGREGS,
    KVM_CAP_XSAVE,
    KVM_CAP_XCRS,
    KVM_CAP_ADJUST_CLOCK,
    KVM_CAP_GET_TSC_KHZ,
    KVM_CAP_VCPU_ATTRIBUTES,
];

/// What KVM answers when asked for a capability: zero if it lacks it.
pub(super) fn extension(kvm: &Kvm, capability: u32) -> usize {
    kvm.check_extension_raw(capability.into()).try_into().unwrap_or(0)
}

/// The name of each required capability, and whether this KVM has it.
pub(super) fn required(kvm: &Kvm) -> impl Iterator<Item = (&'static str, bool)> {
    REQUIRED.iter().map(|&(capability, name)| (name, extension(kvm, capability) != 0))
}
