//! KVM's errors, and the calls that `kvm-ioctls` lacks on every kind of CPU.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use coppice_api::ErrorKind;
use kvm_bindings::{
    KVMIO, kvm_clear_dirty_log, kvm_dirty_log, kvm_ioeventfd, kvm_ioeventfd_flag_nr_datamatch,
    kvm_pre_fault_memory,
};
use kvm_ioctls::{VcpuFd, VmFd};
use vmm_sys_util::ioctl::{ioctl_with_mut_ptr, ioctl_with_ref};

/// Why KVM could not be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open /dev/kvm: {0}; `coppice doctor` says how to get it")]
    Open(#[source] kvm_ioctls::Error),
    #[error("this host's KVM lacks {0}; Coppice needs Linux 5.16 or later")]
    Lacks(&'static str),
    #[error("{call} failed: {source}")]
    Call { call: &'static str, source: kvm_ioctls::Error },
    #[error("KVM rejects the model-specific register {0:#x}")]
    Msr(u32),
    #[error("the snapshot does not fit this host: {0}")]
    Incompatible(String),
    #[error("this host's CPU lacks {0}, which the baseline has")]
    Baseline(&'static str),
    #[error("the CPU template does not fit this host: {0}")]
    Template(String),
}

/// For `map_err`: names the call that failed.
pub fn failed(call: &'static str) -> impl FnOnce(kvm_ioctls::Error) -> Error {
    move |source| Error::Call { call, source }
}

impl From<Error> for coppice_api::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Incompatible(_) | Error::Template(_) => ErrorKind::BadRequest,
            _ => ErrorKind::Host,
        };
        kind.caused_by(error)
    }
}

mod number {
    use vmm_sys_util::{ioctl_iow_nr, ioctl_iowr_nr};

    use super::*;

    ioctl_iow_nr!(KVM_GET_DIRTY_LOG, KVMIO, 0x42, kvm_dirty_log);
    ioctl_iow_nr!(KVM_IOEVENTFD, KVMIO, 0x79, kvm_ioeventfd);
    ioctl_iowr_nr!(KVM_CLEAR_DIRTY_LOG, KVMIO, 0xc0, kvm_clear_dirty_log);
    ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);
}

pub fn check(call: &'static str, result: i32) -> Result<(), Error> {
    match result {
        0.. => Ok(()),
        _ => Err(Error::Call { call, source: kvm_ioctls::Error::last() }),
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
    let first_page = word as u64 * 64;
    let num_pages = bitmap.len() as u32 * 64;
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
    let fd = eventfd.as_raw_fd();
    let flags = 1 << kvm_ioeventfd_flag_nr_datamatch;
    let datamatch = value.into();
    let request = kvm_ioeventfd { addr, len: 4, datamatch, fd, flags, ..Default::default() };
    // SAFETY: KVM only reads the request.
    let result = unsafe { ioctl_with_ref(vm, number::KVM_IOEVENTFD(), &request) };
    check("KVM_IOEVENTFD", result).map_err(io::Error::other)
}
