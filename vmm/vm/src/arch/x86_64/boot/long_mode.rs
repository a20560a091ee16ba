//! The state that firmware would leave: long mode, an identity map, and a quiet PIC.

use coppice_api::Result;
use coppice_devices::Ram;
use kvm_bindings::{
    KVM_IRQCHIP_PIC_MASTER, KVM_MAX_CPUID_ENTRIES, kvm_dtable, kvm_irqchip, kvm_regs, kvm_segment,
    kvm_xcrs,
};
use kvm_ioctls::{VcpuFd, VmFd};
use zerocopy::IntoBytes;

use super::write;
use crate::kvm::failed;

const GDT: u64 = 0x500;
const STACK: u64 = 0x8ff0;
/// The top table, then one for the first 512 GiB, then one each for the first four.
const PAGE_TABLES: u64 = 0x9000;

const PRESENT_WRITABLE: u64 = 0b11;
const HUGE: u64 = 1 << 7;
/// Protection, the x87 type bit and paging.
const CR0: u64 = 1 | 1 << 4 | 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;

/// Has the first vCPU start at `entry`, with `argument` in RSI. The others wait for it to call them.
pub fn enter(ram: &Ram, vm: &VmFd, vcpus: &[&VcpuFd], entry: u64, argument: u64) -> Result<()> {
    // The boot protocol wants flat code and data at selectors 0x10 and 0x18.
    let descriptors: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
    write(ram, GDT, descriptors.as_bytes())?;
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let code = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };

    let table = |n: u64| PAGE_TABLES + n * 0x1000;
    write(ram, table(0), (table(1) | PRESENT_WRITABLE).as_bytes())?;
    write(ram, table(1), [2, 3, 4, 5].map(|n| table(n) | PRESENT_WRITABLE).as_bytes())?;
    let huge_pages: Vec<u64> = (0..4 * 512).map(|n| n << 21 | HUGE | PRESENT_WRITABLE).collect();
    write(ram, table(2), huge_pages.as_bytes())?;

    for (index, vcpu) in vcpus.iter().enumerate() {
        enable_vector_state(vcpu)?;
        if index > 0 {
            continue;
        }
        let mut special = vcpu.get_sregs().map_err(failed("KVM_GET_SREGS"))?;
        special.gdt = kvm_dtable { base: GDT, limit: 31, ..Default::default() };
        special.idt = kvm_dtable::default();
        special.cs = code;
        [special.ds, special.es, special.fs, special.gs, special.ss] = [data; 5];
        special.cr0 = CR0;
        special.cr3 = PAGE_TABLES;
        special.cr4 = CR4_PAE;
        special.efer = EFER_LONG_MODE;
        vcpu.set_sregs(&special).map_err(failed("KVM_SET_SREGS"))?;
        let general =
            kvm_regs { rip: entry, rsi: argument, rsp: STACK, rflags: 2, ..Default::default() };
        vcpu.set_regs(&general).map_err(failed("KVM_SET_REGS"))?;
    }

    // Low interrupt lines reach the PIC as well, which a guest that knows ACPI never sets up.
    let mut pic = kvm_irqchip { chip_id: KVM_IRQCHIP_PIC_MASTER, ..Default::default() };
    vm.get_irqchip(&mut pic).map_err(failed("KVM_GET_IRQCHIP"))?;
    pic.chip.pic.imr = 0xff;
    Ok(vm.set_irqchip(&pic).map_err(failed("KVM_SET_IRQCHIP"))?)
}

/// Starts XCR0 with all that the CPU offers, which is what Linux will ask for. Under QEMU's
/// emulation KVM never hears the guest set it, and would leave the guest without AVX.
fn enable_vector_state(vcpu: &VcpuFd) -> Result<()> {
    let cpuid = vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES).map_err(failed("KVM_GET_CPUID2"))?;
    let leaf = cpuid.as_slice().iter().find(|leaf| (leaf.function, leaf.index) == (0xd, 0));
    let mut xcrs = kvm_xcrs { nr_xcrs: 1, ..Default::default() };
    xcrs.xcrs[0].value = leaf.map_or(0, |leaf| leaf.eax.into());
    // It is only a head start, so a value that KVM will not take does not matter.
    let _ = vcpu.set_xcrs(&xcrs);
    Ok(())
}
