//! The calls that kvm-ioctls lacks, or offers only with an allocation.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use kvm_bindings::{
    KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, KVMIO, kvm_clear_dirty_log, kvm_device_attr,
    kvm_dirty_log, kvm_ioeventfd, kvm_ioeventfd_flag_nr_datamatch, kvm_pre_fault_memory, kvm_xsave,
};
use kvm_ioctls::{VcpuFd, VmFd};
use vmm_sys_util::ioctl::{ioctl_with_mut_ptr, ioctl_with_ptr, ioctl_with_ref};

use super::{Error, Host};

mod number {
    use vmm_sys_util::{ioctl_ior_nr, ioctl_iow_nr, ioctl_iowr_nr};

    use super::*;

    ioctl_iow_nr!(KVM_GET_DIRTY_LOG, KVMIO, 0x42, kvm_dirty_log);
    ioctl_iow_nr!(KVM_IOEVENTFD, KVMIO, 0x79, kvm_ioeventfd);
    ioctl_ior_nr!(KVM_GET_XSAVE, KVMIO, 0xa4, kvm_xsave);
    ioctl_iow_nr!(KVM_SET_XSAVE, KVMIO, 0xa5, kvm_xsave);
    ioctl_iowr_nr!(KVM_CLEAR_DIRTY_LOG, KVMIO, 0xc0, kvm_clear_dirty_log);
    ioctl_ior_nr!(KVM_GET_XSAVE2, KVMIO, 0xcf, kvm_xsave);
    ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);
    ioctl_iow_nr!(KVM_SET_DEVICE_ATTR, KVMIO, 0xe1, kvm_device_attr);
    ioctl_iow_nr!(KVM_GET_DEVICE_ATTR, KVMIO, 0xe2, kvm_device_attr);
}

fn check(call: &'static str, result: i32) -> Result<(), Error> {
    match result {
        0.. => Ok(()),
        _ => Err(Error::Call { call, cause: kvm_ioctls::Error::last() }),
    }
}

/// Copies a slot's dirty log, without clearing it.
///
/// # Safety
/// `bitmap` must have a bit for each page of the slot.
pub unsafe fn get_dirty_log(vm: &VmFd, slot: u32, bitmap: &mut [u64]) -> Result<(), Error> {
    let mut log = kvm_dirty_log { slot, ..Default::default() };
    log.__bindgen_anon_1.dirty_bitmap = bitmap.as_mut_ptr().cast();
    // SAFETY: the caller vouches that what KVM writes fits in the bitmap.
    check("KVM_GET_DIRTY_LOG", unsafe { ioctl_with_ref(vm, number::KVM_GET_DIRTY_LOG(), &log) })
}

/// Marks clean, and write-protects, the pages set in `bitmap`, which starts at this word of the
/// slot's log.
pub fn clear_dirty_log(vm: &VmFd, slot: u32, word: usize, bitmap: &[u64]) -> Result<(), Error> {
    let (first_page, num_pages) = (word as u64 * 64, bitmap.len() as u32 * 64);
    let mut log = kvm_clear_dirty_log { slot, first_page, num_pages, ..Default::default() };
    log.__bindgen_anon_1.dirty_bitmap = bitmap.as_ptr().cast_mut().cast();
    // SAFETY: KVM only reads, and only `num_pages` bits.
    check("KVM_CLEAR_DIRTY_LOG", unsafe { ioctl_with_ref(vm, number::KVM_CLEAR_DIRTY_LOG(), &log) })
}

/// Has KVM map as much as it cares to of this guest memory, ahead of the guest's faults.
pub fn pre_fault(vcpu: &VcpuFd, Range { start, end }: Range<u64>) -> Result<(), Error> {
    let mut range = kvm_pre_fault_memory { gpa: start, size: end - start, ..Default::default() };
    // SAFETY: KVM reads and writes only `range`.
    let result =
        unsafe { ioctl_with_mut_ptr(vcpu, number::KVM_PRE_FAULT_MEMORY(), &raw mut range) };
    check("KVM_PRE_FAULT_MEMORY", result)
}

/// Has a write of `value` to `addr` signal an eventfd, without a return from `KVM_RUN`.
pub fn ioeventfd(vm: &VmFd, eventfd: BorrowedFd<'_>, addr: u64, value: u32) -> io::Result<()> {
    let (fd, flags, datamatch) =
        (eventfd.as_raw_fd(), 1 << kvm_ioeventfd_flag_nr_datamatch, value.into());
    let request = kvm_ioeventfd { addr, len: 4, datamatch, fd, flags, ..Default::default() };
    // SAFETY: KVM only reads the request.
    let result = unsafe { ioctl_with_ref(vm, number::KVM_IOEVENTFD(), &request) };
    check("KVM_IOEVENTFD", result).map_err(io::Error::other)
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
pub fn get_xsave(host: &Host, vcpu: &VcpuFd) -> Result<Vec<u8>, Error> {
    let mut area = vec![0; host.xsave_bytes];
    let large = area.len() > size_of::<kvm_xsave>();
    let request = if large { number::KVM_GET_XSAVE2() } else { number::KVM_GET_XSAVE() };
    // SAFETY: the area has the size that KVM asked for.
    check("KVM_GET_XSAVE", unsafe { ioctl_with_mut_ptr(vcpu, request, area.as_mut_ptr()) })?;
    Ok(area)
}

/// Sets them. An area from another CPU may differ in size, by features that the guest did not have.
pub fn set_xsave(host: &Host, vcpu: &VcpuFd, area: &[u8]) -> Result<(), Error> {
    if area.iter().skip(host.xsave_bytes).any(|&byte| byte != 0) {
        let (saved, ours) = (area.len(), host.xsave_bytes);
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

    #[test]
    fn a_larger_xsave_area_is_taken_only_if_its_excess_is_unused() {
        let host = Host::open().unwrap();
        let vm = host.create_vm().unwrap();
        let vcpu = &Host::create_vcpus(&vm, &host.cpu, 1).unwrap()[0];
        let mut area = get_xsave(&host, vcpu).unwrap();
        area.extend([0; 4096]);
        set_xsave(&host, vcpu, &area).unwrap();
        area.push(1);
        assert!(matches!(set_xsave(&host, vcpu, &area), Err(Error::Incompatible(_))));
    }
}
