//! A block device whose queue another process serves. It is never saved.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use virtio_bindings::virtio_blk::*;

use super::queue::Setup;
use super::{COMMON_FEATURES, Wake};
use crate::Fault;

/// The features that need nothing from us but the reading of the configuration.
const PASSED_ON: u64 = COMMON_FEATURES
    | 1 << VIRTIO_BLK_F_SIZE_MAX
    | 1 << VIRTIO_BLK_F_SEG_MAX
    | 1 << VIRTIO_BLK_F_RO
    | 1 << VIRTIO_BLK_F_BLK_SIZE
    | 1 << VIRTIO_BLK_F_FLUSH
    | 1 << VIRTIO_BLK_F_TOPOLOGY
    | 1 << VIRTIO_BLK_F_DISCARD
    | 1 << VIRTIO_BLK_F_WRITE_ZEROES;

/// A server of a block device's queue, with its own access to guest RAM.
pub trait Backend: Send {
    /// The virtio features that it offers.
    fn features(&self) -> u64;
    /// The device's configuration space.
    fn config(&self) -> &[u8];
    /// Starts serving a new queue, with the features that the driver has taken.
    fn start(&mut self, features: u64, ring: Ring) -> io::Result<()>;
    /// Stops serving it.
    fn stop(&mut self);
    /// Tells it that there may be new requests.
    fn notify(&self);
    /// Has an edge of input whenever the driver is to be interrupted.
    fn completions(&self) -> BorrowedFd<'_>;
    /// A socket that it holds open for as long as it lives.
    fn connection(&self) -> BorrowedFd<'_>;
}

/// Where in guest RAM a virtqueue is.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    /// How many entries it has.
    pub size: u16,
    /// Its descriptor table.
    pub descriptors: u64,
    /// The driver's ring.
    pub available: u64,
    /// The device's ring.
    pub used: u64,
}

/// A drive that a [`Backend`] serves.
pub struct RemoteDrive {
    /// Its name.
    pub id: String,
    /// Its place among all the drives.
    pub index: usize,
    /// Its server.
    pub backend: Box<dyn Backend>,
}

pub(crate) struct Remote {
    pub drive: RemoteDrive,
    /// The backend wants the driver interrupted.
    pub completed: bool,
    running: bool,
}

impl Remote {
    pub fn new(drive: RemoteDrive) -> Self {
        Self { drive, completed: false, running: false }
    }

    pub(super) fn features(&self) -> u64 {
        self.drive.backend.features() & PASSED_ON
    }

    pub(super) fn start(&mut self, features: u64, setup: &Setup) -> Result<(), Fault> {
        let Setup { size, descriptors, available, used, .. } = *setup;
        let ring = Ring { size: size as u16, descriptors, available, used };
        self.drive.backend.start(features, ring).map_err(Fault::Backend)?;
        self.running = true;
        Ok(())
    }

    pub(super) fn serve(&self, wake: Wake) -> Result<(), Fault> {
        let backend = &self.drive.backend;
        if wake != Wake::Host {
            backend.notify();
            return Ok(());
        }
        // Otherwise the guest would wait for its requests for ever.
        match recv(backend.connection(), &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((0, _)) | Err(Errno::CONNRESET) => {
                Err(Fault::Backend(io::Error::other("it has hung up")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn reset(&mut self) {
        if std::mem::take(&mut self.running) {
            self.drive.backend.stop();
        }
        self.completed = false;
    }
}
