//! The state of one vCPU.

use coppice_machine::arch::Registers;
use kvm_bindings::{kvm_mp_state, kvm_sregs};
use kvm_ioctls::VcpuFd;

use super::host::Facts;
use super::{ioctl, msrs};
use crate::kvm::{Error, failed};

/// A bit of CR3 that any value may have either way.
const CR3_WRITE_THROUGH: u64 = 1 << 3;

pub(super) fn save(host: &Facts, vcpu: &VcpuFd) -> Result<Registers, Error> {
    Ok(Registers {
        // First, since it acts on a pending INIT or SIPI, which changes all the rest.
        mp_state: vcpu.get_mp_state().map_err(failed("KVM_GET_MP_STATE"))?.mp_state,
        general: vcpu.get_regs().map_err(failed("KVM_GET_REGS"))?,
        special: vcpu.get_sregs().map_err(failed("KVM_GET_SREGS"))?,
        xsave: ioctl::get_xsave(host, vcpu)?,
        xcrs: vcpu.get_xcrs().map_err(failed("KVM_GET_XCRS"))?,
        debug: vcpu.get_debug_regs().map_err(failed("KVM_GET_DEBUGREGS"))?,
        // The deadline before the APIC: a timer that fires in between is then saved twice
        // rather than not at all.
        msrs: msrs::get(vcpu, &host.msrs)?,
        lapic: vcpu.get_lapic().map_err(failed("KVM_GET_LAPIC"))?,
        events: vcpu.get_vcpu_events().map_err(failed("KVM_GET_VCPU_EVENTS"))?,
    })
}

pub(super) fn restore(saved: &Registers, host: &Facts, vcpu: &VcpuFd) -> Result<(), Error> {
    // No call drops a SIPI or an SMI that the abandoned timeline sent, but these take them in.
    vcpu.get_mp_state().map_err(failed("KVM_GET_MP_STATE"))?;
    vcpu.get_vcpu_events().map_err(failed("KVM_GET_VCPU_EVENTS"))?;

    // Page tables have changed behind KVM's back, and it flushes the TLB only when a control
    // register changes.
    let other = kvm_sregs { cr3: saved.special.cr3 ^ CR3_WRITE_THROUGH, ..saved.special };
    vcpu.set_sregs(&other).map_err(failed("KVM_SET_SREGS"))?;
    vcpu.set_sregs(&saved.special).map_err(failed("KVM_SET_SREGS"))?;
    vcpu.set_regs(&saved.general).map_err(failed("KVM_SET_REGS"))?;
    vcpu.set_xcrs(&saved.xcrs).map_err(failed("KVM_SET_XCRS"))?;
    ioctl::set_xsave(host, vcpu, &saved.xsave)?;
    vcpu.set_debug_regs(&saved.debug).map_err(failed("KVM_SET_DEBUGREGS"))?;

    // The APIC needs its base from the special registers, and the deadline needs the APIC.
    vcpu.set_lapic(&saved.lapic).map_err(failed("KVM_SET_LAPIC"))?;
    // Writing a register can have effects, so only those that differ are written. The deadline
    // always is, since that is what arms the timer.
    let present = msrs::get(vcpu, &host.msrs)?;
    let mut stale = saved.msrs.clone();
    stale.retain(|msr| msr.0 == msrs::TSC_DEADLINE || present.binary_search(msr).is_err());
    // One that only the snapshot's host had is no loss, unless the guest has used it.
    stale.retain(|(index, value)| *value != 0 || host.msrs.binary_search(index).is_ok());
    msrs::set(vcpu, &stale)?;

    // Last, since setting the registers drops a pending exception and can unhalt the vCPU.
    vcpu.set_vcpu_events(&saved.events).map_err(failed("KVM_SET_VCPU_EVENTS"))?;
    vcpu.set_mp_state(kvm_mp_state { mp_state: saved.mp_state }).map_err(failed("KVM_SET_MP_STATE"))
}
