//! A guest can only defend itself against speculation with the controls that it is shown.

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_msr_entry};
use kvm_ioctls::Kvm;

use super::{Host, create_vcpus, create_vm, msrs};

const SPEC_CTRL: u32 = 0x48;
const ARCH_CAPABILITIES: u32 = 0x10a;

/// The bits that announce a control, or say that the CPU does not need it.
fn controls(cpuid: &CpuId) -> [u32; 4] {
    let leaf = |function, index| {
        let found = cpuid.as_slice().iter().find(|e| (e.function, e.index) == (function, index));
        found.copied().unwrap_or_default()
    };
    let bits = |list: &[u32]| list.iter().map(|bit| 1_u32 << bit).sum::<u32>();
    [
        // SRBDS_CTRL, MD_CLEAR, IBRS and IBPB, STIBP, L1D_FLUSH, ARCH_CAPABILITIES, SSBD
        leaf(7, 0).edx & bits(&[9, 10, 26, 27, 28, 29, 31]),
        // PSFD, IPRED_CTRL, RRSBA_CTRL, DDPD_U, BHI_CTRL, MCDT_NO
        leaf(7, 2).edx & bits(&[0, 1, 2, 3, 4, 5]),
        // AMD's IBPB, IBRS, STIBP, STIBP always on, SSBD, VIRT_SSBD, SSB_NO, PSFD, IBPB_RET
        leaf(0x8000_0008, 0).ebx & bits(&[12, 14, 15, 17, 24, 25, 26, 28, 30]),
        // AMD's serialising LFENCE, automatic IBRS, SBPB, IBPB_BRTYPE, SRSO_NO
        leaf(0x8000_0021, 0).eax & bits(&[2, 8, 27, 28, 29]),
    ]
}

#[test]
fn every_speculation_control_that_kvm_offers_reaches_the_guest_and_is_saved() {
    let kvm = Kvm::new().unwrap();
    let host = Host::open().unwrap();
    let vm = create_vm(&host.kvm).unwrap();
    let offered = controls(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).unwrap());
    println!("KVM offers {offered:x?}");
    for vcpu in create_vcpus(&vm, &host.cpu, 2).unwrap() {
        assert_eq!(controls(&vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES).unwrap()), offered);
        if offered[0] & 1 << 29 != 0 {
            let entry = kvm_msr_entry { index: ARCH_CAPABILITIES, ..Default::default() };
            let mut hosts = Msrs::from_entries(&[entry]).unwrap();
            assert_eq!(kvm.get_msrs(&mut hosts).unwrap(), 1);
            let guests = msrs::get(&vcpu, &[ARCH_CAPABILITIES]).unwrap()[0].1;
            assert_eq!(guests, hosts.as_slice()[0].data);
        }
    }
    // Or a rollback would leave the guest with its mitigations as another timeline set them.
    if kvm.get_msr_index_list().unwrap().as_slice().contains(&SPEC_CTRL)
        && offered[0] & 1 << 26 != 0
    {
        assert!(host.facts.msrs.contains(&SPEC_CTRL));
    }
}
