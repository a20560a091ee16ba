//! Makes a restored kernel's random numbers its own.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;

use anyhow::{Context, Result};

use crate::sys;

/// What a snapshot can hold of `/dev/hwrng`'s future output: a 64-byte buffer in the hw_random
/// core, and another that virtio-rng has prefetched.
const STALE: usize = 128;
/// One whole buffer, so that none of it is left in the core.
const FRESH: usize = 64;
const SEED: usize = 32;

/// The devices, held open because a call may delete their nodes.
pub struct Entropy {
    kernel: File,
    hardware: Option<File>,
}

impl Entropy {
    pub fn open() -> Result<Self> {
        Ok(Self {
            kernel: File::open("/dev/urandom").context("cannot open /dev/urandom")?,
            hardware: File::open("/dev/hwrng").ok(),
        })
    }

    /// Rekeys the kernel's generator from the host's seed and from virtio-rng.
    pub fn reseed(&self, seed: [u8; SEED]) -> Result<()> {
        let kernel = self.kernel.as_fd();
        let reseeded = match self.fresh_bytes().context("cannot read /dev/hwrng")? {
            Some(fresh) => {
                let mut both = [0; SEED + FRESH];
                both[..SEED].copy_from_slice(&seed);
                both[SEED..].copy_from_slice(&fresh);
                sys::reseed(kernel, both)
            }
            None => sys::reseed(kernel, seed),
        };
        reseeded.context("cannot reseed the kernel")
    }

    fn fresh_bytes(&self) -> std::io::Result<Option<[u8; FRESH]>> {
        let Some(mut device) = self.hardware.as_ref() else {
            return Ok(None);
        };
        let mut bytes = [0; STALE + FRESH];
        match device.read_exact(&mut bytes) {
            // The node is there even on a machine with no such device.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            read => read.map(|()| bytes.last_chunk().copied()),
        }
    }
}
