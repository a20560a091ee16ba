//! The state that a VM's vCPUs share: interrupt chips and clocks.

use coppice_machine::arch::{Chip, Clocks};
use kvm_bindings::{
    KVM_CLOCK_HOST_TSC, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE,
    kvm_clock_data, kvm_irqchip,
};
use kvm_ioctls::{VcpuFd, VmFd};

use super::host::Facts;
use super::{ioctl, msrs};
use crate::kvm::{Error, failed};

const CHIPS: [u32; 3] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];

pub(super) fn save_interrupts(vm: &VmFd) -> Result<[Chip; 3], Error> {
    let mut chips = CHIPS.map(|chip_id| Chip(kvm_irqchip { chip_id, ..Default::default() }));
    for Chip(chip) in &mut chips {
        vm.get_irqchip(chip).map_err(failed("KVM_GET_IRQCHIP"))?;
    }
    Ok(chips)
}

pub(super) fn restore_interrupts(chips: &[Chip; 3], vm: &VmFd) -> Result<(), Error> {
    chips.iter().try_for_each(|Chip(chip)| vm.set_irqchip(chip)).map_err(failed("KVM_SET_IRQCHIP"))
}

pub(super) fn save_clocks(host: &Facts, vm: &VmFd, vcpus: &[&VcpuFd]) -> Result<Clocks, Error> {
    let Reading { kvmclock_ns, host_tsc, .. } = now(host, vm, vcpus[0])?;
    let tsc = vcpus.iter().map(|vcpu| Ok(host_tsc.wrapping_add(ioctl::get_tsc_offset(vcpu)?)));
    Ok(Clocks { kvmclock_ns, tsc: tsc.collect::<Result<_, Error>>()? })
}

pub(super) fn restore_clocks(
    saved: &Clocks,
    host: &Facts,
    vm: &VmFd,
    vcpus: &[&VcpuFd],
) -> Result<(), Error> {
    if saved.tsc.len() != vcpus.len() {
        return Err(Error::Incompatible("it has clocks for another number of vCPUs".into()));
    }
    let clock = kvm_clock_data { clock: saved.kvmclock_ns, ..Default::default() };
    vm.set_clock(&clock).map_err(failed("KVM_SET_CLOCK"))?;

    // Every TSC is set against one reading of both clocks, so that they agree with each other
    // and with kvmclock however long these calls take.
    let Reading { kvmclock_ns, host_tsc, tsc_khz } = now(host, vm, vcpus[0])?;
    let passed_ns = kvmclock_ns.saturating_sub(saved.kvmclock_ns);
    let passed = (u128::from(passed_ns) * u128::from(tsc_khz) / 1_000_000) as u64;
    for (tsc, vcpu) in saved.tsc.iter().zip(vcpus) {
        ioctl::set_tsc_offset(vcpu, tsc.wrapping_add(passed).wrapping_sub(host_tsc))?;
    }
    Ok(())
}

/// The clocks at one moment.
struct Reading {
    kvmclock_ns: u64,
    /// Scaled to the guest's rate, so that a vCPU's TSC is this plus its offset.
    host_tsc: u64,
    tsc_khz: u32,
}

fn now(host: &Facts, vm: &VmFd, vcpu: &VcpuFd) -> Result<Reading, Error> {
    let unscaled = host.tsc_khz;
    let tsc_khz = match host.scales_tsc {
        true => vcpu.get_tsc_khz().map_err(failed("KVM_GET_TSC_KHZ"))?,
        false => unscaled,
    };
    let clock = vm.get_clock().map_err(failed("KVM_GET_CLOCK"))?;
    let host_tsc = if tsc_khz != unscaled {
        // Only KVM knows how the hardware rounds the ratio.
        msrs::get(vcpu, &[msrs::TSC])?[0].1.wrapping_sub(ioctl::get_tsc_offset(vcpu)?)
    } else if clock.flags & KVM_CLOCK_HOST_TSC != 0 {
        clock.host_tsc
    } else {
        // SAFETY: every x86-64 CPU has the instruction.
        unsafe { std::arch::x86_64::_rdtsc() }
    };
    Ok(Reading { kvmclock_ns: clock.clock, host_tsc, tsc_khz })
}
