//! What this host's KVM offers, asked once.

use std::arch::x86_64::__cpuid;
use std::sync::Arc;

use coppice_confine::monitor::Role;
use coppice_machine::arch::{CpuBaseline, CpuModel, CpuTemplate};
use kvm_bindings::{
    CpuId, KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2, KVM_CAP_PMU_CAPABILITY, KVM_CAP_SMALLER_MAXPHYADDR,
    KVM_CAP_X86_TRIPLE_FAULT_EVENT, KVM_CAP_XSAVE2, KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE,
    KVM_MAX_CPUID_ENTRIES, KVM_PMU_CAP_DISABLE, kvm_enable_cap, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::capabilities::{self, extension};
use super::msrs;
use crate::kvm::{Error, failed};

/// Three pages below 4 GiB and outside RAM, which Intel's KVM needs for real mode.
const TSS_ADDRESS: usize = 0xfffb_d000;

/// `/dev/kvm`, and the CPUs that it can offer.
pub struct Host {
    pub kvm: Kvm,
    /// The CPU that guests booted here see.
    pub cpu: Arc<CpuModel>,
    /// All that a guest could see, as one that was booted earlier or under a template may.
    offered: CpuModel,
    allow_missing_features: bool,
    pub facts: Arc<Facts>,
}

/// What it takes to save and restore a VM on this host.
#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub(super) tsc_khz: u32,
    pub(super) scales_tsc: bool,
    /// Whether KVM may keep shadow copies of the guest's page tables, for lack of EPT or NPT.
    pub shadow_paging: bool,
    pub(super) msrs: Vec<u32>,
    pub(super) xsave_bytes: usize,
}

impl Host {
    pub fn open() -> Result<Self, Error> {
        let kvm = Kvm::new().map_err(Error::Open)?;
        if let Some((name, _)) = capabilities::required(&kvm).find(|(_, present)| !present) {
            return Err(Error::Lacks(name));
        }

        let vm = create_vm(&kvm)?;
        vm.create_irq_chip().map_err(failed("KVM_CREATE_IRQCHIP"))?;
        let vcpu = vm.create_vcpu(0).map_err(failed("KVM_CREATE_VCPU"))?;
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES);
        let supported = supported.map_err(failed("KVM_GET_SUPPORTED_CPUID"))?;
        let tsc_khz = vcpu.get_tsc_khz().map_err(failed("KVM_GET_TSC_KHZ"))?;
        let cpu = CpuModel::offered(supported.as_slice(), tsc_khz);
        set_cpu(&vcpu, &cpu, 0, 1)?;
        let has_pmu = extension(&kvm, KVM_CAP_PMU_CAPABILITY) == 0;
        let msrs = msrs::probe(&kvm, &vcpu, has_pmu)?;
        // Closing a VM waits for the kernel's grace periods, which start-up need not.
        let _ = Role::Control.spawn("vm-destroy", move || drop((vcpu, vm)));

        // KVM offers a smaller address width whenever it runs without EPT or NPT.
        let vmx = __cpuid(1).ecx >> 5 & 1;
        let svm = __cpuid(0x8000_0001).ecx >> 2 & 1;
        let shadow_paging = vmx | svm == 0 || extension(&kvm, KVM_CAP_SMALLER_MAXPHYADDR) != 0;
        let xsave_bytes = extension(&kvm, KVM_CAP_XSAVE2).max(size_of::<kvm_xsave>());
        let scales_tsc = kvm.check_extension(Cap::TscControl);
        Ok(Self {
            kvm,
            cpu: Arc::new(cpu.within(CpuBaseline::Host).map_err(Error::Baseline)?),
            offered: cpu,
            allow_missing_features: false,
            facts: Arc::new(Facts { tsc_khz, scales_tsc, shadow_paging, msrs, xsave_bytes }),
        })
    }

    /// The same host, with its operator's choices.
    pub fn with(self, baseline: CpuBaseline, allow_missing_features: bool) -> Result<Self, Error> {
        let cpu = self.offered.within(baseline).map_err(Error::Baseline)?;
        Ok(Self { cpu: Arc::new(cpu), allow_missing_features, ..self })
    }

    /// Fails, naming what is missing, unless a guest that was booted on `cpu` can go on here.
    pub fn check_can_run(&self, cpu: &CpuModel) -> Result<(), Error> {
        cpu.check_vendor(&self.offered).map_err(Error::Incompatible)?;
        if !self.facts.scales_tsc {
            cpu.check_tsc_rate(&self.offered).map_err(Error::Incompatible)?;
        }
        match cpu.check_features(&self.offered) {
            Err(why) if !self.allow_missing_features => Err(Error::Incompatible(format!(
                "{why}; if its guest can do without them, see --allow-missing-cpu-features"
            ))),
            _ => Ok(()),
        }
    }

    /// The CPU for a guest that is booted under `template`, with two threads a core if `smt`.
    pub fn shape_cpu(&self, template: &CpuTemplate, smt: bool) -> Result<Arc<CpuModel>, Error> {
        let mut needed = template.kvm_capabilities.iter().filter(|capability| capability.needed);
        if let Some(lacked) = needed.find(|cap| extension(&self.kvm, cap.number) == 0) {
            return Err(Error::Template(format!("KVM lacks capability {}", lacked.number)));
        }
        let masked = self.cpu.with_masks(&template.cpuid_modifiers, &self.offered);
        let mut cpu = masked.map_err(Error::Template)?;
        cpu.smt = smt;
        if !template.msr_modifiers.is_empty() {
            // What a register starts as, and what it takes, depends on the CPUID.
            let trial = create_vcpus(&create_vm(&self.kvm)?, &cpu, 1)?;
            for mask in &template.msr_modifiers {
                let index = mask.addr.0;
                let refusal = || Error::Template(format!("KVM rejects its MSR {index:#x}"));
                self.facts.msrs.binary_search(&index).map_err(|_| refusal())?;
                let value = (index, mask.bitmap.apply(msrs::get(&trial[0], &[index])?[0].1));
                msrs::set(&trial[0], &[value]).map_err(|_| refusal())?;
                cpu.msrs.push(value);
            }
        }
        Ok(Arc::new(cpu))
    }
}

/// Gives a VM its interrupt chips and vCPUs.
pub fn create_vcpus(vm: &VmFd, cpu: &CpuModel, count: u8) -> Result<Vec<VcpuFd>, Error> {
    vm.create_irq_chip().map_err(failed("KVM_CREATE_IRQCHIP"))?;
    let create = |index: u8| {
        let vcpu = vm.create_vcpu(index.into()).map_err(failed("KVM_CREATE_VCPU"))?;
        if vm.check_extension(Cap::TscControl) {
            vcpu.set_tsc_khz(cpu.tsc_khz()).map_err(failed("KVM_SET_TSC_KHZ"))?;
        }
        set_cpu(&vcpu, cpu, index, count).map(|()| vcpu)
    };
    (0..count).map(create).collect()
}

/// Makes `vcpu` number `index` of the `count` in one package.
fn set_cpu(vcpu: &VcpuFd, cpu: &CpuModel, index: u8, count: u8) -> Result<(), Error> {
    let cpuid = CpuId::from_entries(&cpu.leaves(index, count))
        .map_err(|_| Error::Incompatible("it has too many CPUID leaves".into()))?;
    vcpu.set_cpuid2(&cpuid).map_err(failed("KVM_SET_CPUID2"))?;
    msrs::set(vcpu, &[&msrs::INITIAL[..], &cpu.msrs].concat())
}

/// An empty VM. Its memory should be added next: that is slow once it has interrupt chips.
pub fn create_vm(kvm: &Kvm) -> Result<VmFd, Error> {
    let vm = loop {
        match kvm.create_vm() {
            // Any signal interrupts it, while it takes the locks of all our mappings.
            Err(error) if error.errno() == libc::EINTR => {}
            result => break result.map_err(failed("KVM_CREATE_VM"))?,
        }
    };
    vm.set_tss_address(TSS_ADDRESS).map_err(failed("KVM_SET_TSS_ADDR"))?;
    let wanted = [
        // Reading the dirty log leaves it as it is, so that a failed checkpoint loses nothing.
        (KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2, KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE),
        // A pending triple fault is part of the state, so that a rollback cancels it.
        (KVM_CAP_X86_TRIPLE_FAULT_EVENT, 1),
        (KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE),
    ];
    for (cap, argument) in wanted.into_iter().filter(|(cap, _)| extension(kvm, *cap) != 0) {
        let request =
            kvm_enable_cap { cap, args: [argument.into(), 0, 0, 0], ..Default::default() };
        vm.enable_cap(&request).map_err(failed("KVM_ENABLE_CAP"))?;
    }
    Ok(vm)
}
