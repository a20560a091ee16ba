//! The file under the root drive, as memory that the guest can only read.
//!
//! It never changes, so it is no part of a snapshot, and every VM shares the host's page cache of it.
//! Coppice's kernel reads files from it in place: see `kernel-config/shared_image.c`.

use std::fs::File;
use std::sync::Arc;

use coppice_api::{ErrorKind, Result, host};
use coppice_devices::{Ram, WriteLog};
use coppice_machine::Shape;
use coppice_snapshot::HoleGuard;
use kvm_bindings::KVM_MEM_READONLY;
use kvm_ioctls::VmFd;
use rustix::mm::{self, MapFlags, ProtFlags};
use vm_memory::{GuestAddress, GuestRegionMmap, MmapRegion};

use super::slot::{IMAGE_SLOT, register, reserve};
use crate::arch::layout::image_address;

/// The addresses at which a VM has its image. Beyond that they hold zeros.
pub struct ImageSlot {
    /// First, so that it is dropped while the addresses are still ours.
    _holes: HoleGuard,
    region: Arc<MmapRegion<WriteLog>>,
    address: u64,
}

impl ImageSlot {
    /// Reserves them, if the shape has any. This is slow once the VM has interrupt chips.
    pub fn reserve(vm: &VmFd, shape: &Shape) -> Result<Option<Self>> {
        let size = shape.image_slot_bytes as usize;
        if size == 0 {
            return Ok(None);
        }
        let region = reserve(size, WriteLog::default(), libc::PROT_READ)?;
        let address = image_address(shape.memory_bytes());
        register(vm, IMAGE_SLOT, address, &region, size, KVM_MEM_READONLY)?;
        let start = region.as_ptr().addr();
        Ok(Some(Self { _holes: HoleGuard::new(start..start + size), region, address }))
    }

    /// Puts the first `bytes` of a file there. Returns `ram` with that added, for devices to read.
    pub fn show(&mut self, file: &File, bytes: u64, ram: &Ram) -> Result<Ram> {
        let start = self.region.as_ptr().cast();
        let len = self.region.size().min(bytes as usize);
        // SAFETY: the range lies in a region of ours, into which nothing refers yet.
        unsafe {
            mm::mmap(start, len, ProtFlags::READ, MapFlags::PRIVATE | MapFlags::FIXED, file, 0)
        }
        .map_err(host("map the guest's image"))?;
        let region = GuestRegionMmap::with_arc(self.region.clone(), GuestAddress(self.address));
        let region = region.ok_or_else(|| ErrorKind::Host.because("the image has no address"))?;
        ram.insert_region(region.into()).map_err(|error| ErrorKind::Host.because(error))
    }
}
