//! What can go wrong, and in which device.

use std::io;

use coppice_api::ErrorKind;
use vm_memory::GuestMemoryError;

use crate::DeviceId;
use crate::layout::MAX_VIRTIO;

/// Why an operation on the devices failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The configuration has more virtio devices than there are interrupts.
    #[error("{0} virtio devices are configured, but a machine has room for {MAX_VIRTIO}")]
    TooManyDevices(usize),
    /// The configuration gives the guest a reserved vsock address.
    #[error("vsock: the CID {0} is reserved; use one from 3 to 4294967294")]
    ReservedCid(u32),
    /// A device has stopped, and does nothing until it is reset or restored.
    #[error("{device} failed: {fault}")]
    Failed {
        /// The device's name.
        device: String,
        /// What stopped it.
        fault: Fault,
    },
    /// A saved state is damaged, or is another machine's. Nothing was changed.
    #[error("cannot restore {device}: {fault}")]
    Restore {
        /// The device's name.
        device: String,
        /// What is wrong with its state.
        fault: Fault,
    },
    /// The guest has not opened the call channel, or has closed it.
    #[error("vsock: the call channel is not open")]
    ChannelClosed,
    /// The machine was configured without this device.
    #[error("the machine has no {0} device")]
    Missing(DeviceId),
    /// The host's side of the devices cannot be watched.
    #[error("cannot watch the devices' sockets, links and timers: {0}")]
    Watch(io::Error),
    /// The balloon cannot be changed in that way.
    #[error("cannot change the balloon: {0}")]
    Balloon(Fault),
    /// The guest has not read the earlier keys.
    #[error("the guest does not read its keyboard; its kernel needs the i8042 and atkbd drivers")]
    KeyboardFull,
}

impl From<Error> for coppice_api::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Watch(_) => ErrorKind::Host,
            _ => ErrorKind::BadRequest,
        };
        kind.caused_by(error)
    }
}

/// The cause of a device's failure.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The driver, or a saved state, breaks a rule of the device.
    #[error("{0}")]
    Invalid(&'static str),
    /// A virtqueue is malformed.
    #[error("bad virtqueue: {0}")]
    Queue(#[from] virtio_queue::Error),
    /// An address is outside guest RAM.
    #[error("{0}")]
    Memory(#[from] GuestMemoryError),
    /// The host gave no random bytes.
    #[error("cannot get random bytes from the host: {0}")]
    Entropy(io::Error),
    /// The link cannot be fitted to the driver.
    #[error("cannot set the offloads of its TAP: {0}")]
    Link(io::Error),
    /// The process that serves a drive did not start to, or has gone.
    #[error("its vhost-user backend failed: {0}")]
    Backend(io::Error),
}

/// Fails with `otherwise` unless the rule `holds`.
pub(crate) fn require(holds: bool, otherwise: &'static str) -> Result<(), Fault> {
    holds.then_some(()).ok_or(Fault::Invalid(otherwise))
}
