//! The requests that the filters name. Each is the low 16 bits, its type and number, and so matches
//! whatever the size of its argument.

pub const KVM_CREATE_VM: u16 = 0xae01;
pub const KVM_GET_MSR_INDEX_LIST: u16 = 0xae02;
pub const KVM_CHECK_EXTENSION: u16 = 0xae03;
pub const KVM_GET_VCPU_MMAP_SIZE: u16 = 0xae04;
pub const KVM_GET_SUPPORTED_CPUID: u16 = 0xae05;
pub const KVM_CREATE_VCPU: u16 = 0xae41;
pub const KVM_GET_DIRTY_LOG: u16 = 0xae42;
pub const KVM_SET_USER_MEMORY_REGION: u16 = 0xae46;
pub const KVM_SET_TSS_ADDR: u16 = 0xae47;
pub const KVM_CREATE_IRQCHIP: u16 = 0xae60;
pub const KVM_IRQ_LINE: u16 = 0xae61;
pub const KVM_GET_IRQCHIP: u16 = 0xae62;
pub const KVM_SET_IRQCHIP: u16 = 0xae63;
pub const KVM_IRQFD: u16 = 0xae76;
pub const KVM_IOEVENTFD: u16 = 0xae79;
pub const KVM_SET_CLOCK: u16 = 0xae7b;
pub const KVM_GET_CLOCK: u16 = 0xae7c;
pub const KVM_RUN: u16 = 0xae80;
pub const KVM_GET_REGS: u16 = 0xae81;
pub const KVM_SET_REGS: u16 = 0xae82;
pub const KVM_GET_SREGS: u16 = 0xae83;
pub const KVM_SET_SREGS: u16 = 0xae84;
pub const KVM_GET_MSRS: u16 = 0xae88;
pub const KVM_SET_MSRS: u16 = 0xae89;
pub const KVM_GET_LAPIC: u16 = 0xae8e;
pub const KVM_SET_LAPIC: u16 = 0xae8f;
pub const KVM_SET_CPUID2: u16 = 0xae90;
pub const KVM_GET_CPUID2: u16 = 0xae91;
pub const KVM_GET_MP_STATE: u16 = 0xae98;
pub const KVM_SET_MP_STATE: u16 = 0xae99;
pub const KVM_GET_VCPU_EVENTS: u16 = 0xae9f;
pub const KVM_SET_VCPU_EVENTS: u16 = 0xaea0;
pub const KVM_GET_DEBUGREGS: u16 = 0xaea1;
pub const KVM_SET_DEBUGREGS: u16 = 0xaea2;
pub const KVM_SET_TSC_KHZ: u16 = 0xaea2;
pub const KVM_ENABLE_CAP: u16 = 0xaea3;
pub const KVM_GET_TSC_KHZ: u16 = 0xaea3;
pub const KVM_GET_XSAVE: u16 = 0xaea4;
pub const KVM_SET_XSAVE: u16 = 0xaea5;
pub const KVM_GET_XCRS: u16 = 0xaea6;
pub const KVM_SET_XCRS: u16 = 0xaea7;
pub const KVM_KVMCLOCK_CTRL: u16 = 0xaead;
pub const KVM_CLEAR_DIRTY_LOG: u16 = 0xaec0;
pub const KVM_GET_XSAVE2: u16 = 0xaecf;
pub const KVM_PRE_FAULT_MEMORY: u16 = 0xaed5;
pub const KVM_SET_DEVICE_ATTR: u16 = 0xaee1;
pub const KVM_GET_DEVICE_ATTR: u16 = 0xaee2;

pub const USERFAULTFD_IOC_NEW: u16 = 0xaa00;
pub const UFFDIO_REGISTER: u16 = 0xaa00;
pub const UFFDIO_UNREGISTER: u16 = 0xaa01;
pub const UFFDIO_WAKE: u16 = 0xaa02;
pub const UFFDIO_COPY: u16 = 0xaa03;
pub const UFFDIO_ZEROPAGE: u16 = 0xaa04;
pub const UFFDIO_API: u16 = 0xaa3f;

pub const TUNSETIFF: u16 = 0x54ca;
pub const TUNSETOFFLOAD: u16 = 0x54d0;
pub const TUNSETVNETHDRSZ: u16 = 0x54d8;

pub const TCGETS: u16 = 0x5401;
pub const TCSETS: u16 = 0x5402;
pub const TIOCGPGRP: u16 = 0x540f;
pub const FIONBIO: u16 = 0x5421;
pub const TCGETS2: u16 = 0x542a;
pub const TCSETS2: u16 = 0x542b;

/// All that saving and restoring a VM takes.
#[rustfmt::skip]
pub const SAVE_AND_RESTORE: &[u16] = &[
    KVM_GET_DIRTY_LOG, KVM_CLEAR_DIRTY_LOG, KVM_KVMCLOCK_CTRL,
    KVM_GET_REGS, KVM_SET_REGS, KVM_GET_SREGS, KVM_SET_SREGS,
    KVM_GET_MSRS, KVM_SET_MSRS, KVM_GET_LAPIC, KVM_SET_LAPIC,
    KVM_GET_MP_STATE, KVM_SET_MP_STATE, KVM_GET_VCPU_EVENTS, KVM_SET_VCPU_EVENTS,
    KVM_GET_DEBUGREGS, KVM_SET_DEBUGREGS, KVM_GET_XCRS, KVM_SET_XCRS,
    KVM_GET_XSAVE, KVM_GET_XSAVE2, KVM_SET_XSAVE,
    KVM_GET_IRQCHIP, KVM_SET_IRQCHIP, KVM_GET_CLOCK, KVM_SET_CLOCK,
    KVM_GET_DEVICE_ATTR, KVM_SET_DEVICE_ATTR,
];
