//! RAM that another process can map, which it is from boot until the first checkpoint.

use std::fs::File;
use std::io;

use coppice_snapshot::{PAGE_SIZE, PageNumber};

use super::GuestRam;
use crate::arch::layout::HIGH_START;

/// A stretch of RAM: where the guest has it, where we do, and where in its file it is.
pub struct Extent {
    pub guest_address: u64,
    pub host_address: u64,
    pub offset: u64,
    pub bytes: u64,
}

impl GuestRam {
    pub fn share(&self) -> io::Result<(File, Vec<Extent>)> {
        let file = self.boot_file.as_ref();
        let file =
            file.ok_or_else(|| io::Error::other("the RAM of a snapshot cannot be shared"))?;
        let extents = self.slots.iter().zip([0, HIGH_START]).map(|(slot, guest_address)| Extent {
            guest_address,
            host_address: slot.region.as_ptr() as u64,
            offset: PageNumber(slot.pages.start).offset(),
            bytes: (slot.pages.len() * PAGE_SIZE) as u64,
        });
        Ok((file.try_clone()?, extents.collect()))
    }
}
