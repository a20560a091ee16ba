//! The calls for x86-64 that `kvm-ioctls` lacks.

use kvm_bindings::{KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, KVMIO, kvm_device_attr, kvm_xsave};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::{ioctl_with_mut_ptr, ioctl_with_ptr, ioctl_with_ref};

use super::host::Facts;
use crate::kvm::{Error, check};

mod number {
    use vmm_sys_util::{ioctl_ior_nr, ioctl_iow_nr};

    use super::*;

    ioctl_ior_nr!(KVM_GET_XSAVE, KVMIO, 0xa4, kvm_xsave);
    ioctl_iow_nr!(KVM_SET_XSAVE, KVMIO, 0xa5, kvm_xsave);
    ioctl_ior_nr!(KVM_GET_XSAVE2, KVMIO, 0xcf, kvm_xsave);
    ioctl_iow_nr!(KVM_SET_DEVICE_ATTR, KVMIO, 0xe1, kvm_device_attr);
    ioctl_iow_nr!(KVM_GET_DEVICE_ATTR, KVMIO, 0xe2, kvm_device_attr);
}

fn tsc_offset_attribute(address: usize) -> kvm_device_attr {
    let attr = KVM_VCPU_TSC_OFFSET.into();
    kvm_device_attr { group: KVM_VCPU_TSC_CTRL, attr, addr: address as u64, flags: 0 }
}

/// What the vCPU adds to the host's TSC.
pub fn get_tsc_offset(vcpu: &VcpuFd) -> Result<u64, Error> {
    let mut offset = 0_u64;
    let attribute = tsc_offset_attribute((&raw mut offset).expose_provenance());
    // SAFETY: KVM writes one `u64`, to `offset`.
    let result = unsafe { ioctl_with_ref(vcpu, number::KVM_GET_DEVICE_ATTR(), &attribute) };
    check("reading KVM_VCPU_TSC_OFFSET", result).map(|()| offset)
}

/// Sets it. Unlike a write of the TSC itself, this is never taken as a request to synchronise.
pub fn set_tsc_offset(vcpu: &VcpuFd, offset: u64) -> Result<(), Error> {
    let attribute = tsc_offset_attribute((&raw const offset).expose_provenance());
    // SAFETY: KVM reads one `u64`, from `offset`.
    let result = unsafe { ioctl_with_ref(vcpu, number::KVM_SET_DEVICE_ATTR(), &attribute) };
    check("setting KVM_VCPU_TSC_OFFSET", result)
}

/// The floating-point and vector registers, at whatever size this host's CPU needs.
pub fn get_xsave(host: &Facts, vcpu: &VcpuFd) -> Result<Vec<u8>, Error> {
    let mut area = vec![0; host.xsave_bytes];
    let large = area.len() > size_of::<kvm_xsave>();
    let request = if large { number::KVM_GET_XSAVE2() } else { number::KVM_GET_XSAVE() };
    // SAFETY: the area has the size that KVM asked for.
    check("KVM_GET_XSAVE", unsafe { ioctl_with_mut_ptr(vcpu, request, area.as_mut_ptr()) })?;
    Ok(area)
}

/// Sets them. An area from another CPU may differ in size, by features that the guest did not have.
pub fn set_xsave(host: &Facts, vcpu: &VcpuFd, area: &[u8]) -> Result<(), Error> {
    if area.iter().skip(host.xsave_bytes).any(|&byte| byte != 0) {
        let saved = area.len();
        let ours = host.xsave_bytes;
        return Err(Error::Incompatible(format!("its XSAVE area has {saved} bytes, not {ours}")));
    }
    let mut area = area.to_vec();
    area.resize(host.xsave_bytes, 0);
    // SAFETY: the area has the size that KVM asked for.
    check("KVM_SET_XSAVE", unsafe { ioctl_with_ptr(vcpu, number::KVM_SET_XSAVE(), area.as_ptr()) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::{Host, create_vcpus, create_vm};

    #[test]
    fn a_larger_xsave_area_is_taken_only_if_its_excess_is_unused() {
        let host = Host::open().unwrap();
        let vm = create_vm(&host.kvm).unwrap();
        let vcpu = &create_vcpus(&vm, &host.cpu, 1).unwrap()[0];
        let mut area = get_xsave(&host.facts, vcpu).unwrap();
        area.extend([0; 4096]);
        set_xsave(&host.facts, vcpu, &area).unwrap();
        area.push(1);
        assert!(matches!(set_xsave(&host.facts, vcpu, &area), Err(Error::Incompatible(_))));
    }
}
