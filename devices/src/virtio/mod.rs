//! The virtio devices, and what the transport needs to know of each.

pub(crate) mod block;
pub(crate) mod mmio;
mod queue;
mod rng;
pub(crate) mod vsock;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_RNG, VIRTIO_ID_VSOCK};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use self::block::Block;
use self::queue::Queue;
use self::vsock::Vsock;
use crate::{Disk, Fault};

const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

pub(crate) enum Device<D> {
    Block(Block<D>),
    Vsock(Box<Vsock>),
    Rng,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum DeviceState {
    Block,
    Vsock(vsock::State),
    Rng,
}

/// Why a device is to look at its queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wake {
    /// The driver notified this queue.
    Notified(u32),
    /// The device has started or resumed, and any notification may have been missed.
    Resumed,
    /// The host has something for the guest.
    Host,
}

impl<D: Disk> Device<D> {
    fn name(&self) -> String {
        match self {
            Self::Block(block) => format!("drive {:?}", block.id()),
            Self::Vsock(_) => "vsock".into(),
            Self::Rng => "rng".into(),
        }
    }

    fn id(&self) -> u32 {
        match self {
            Self::Block(_) => VIRTIO_ID_BLOCK,
            Self::Vsock(_) => VIRTIO_ID_VSOCK,
            Self::Rng => VIRTIO_ID_RNG,
        }
    }

    fn features(&self) -> u64 {
        match self {
            Self::Block(block) => COMMON_FEATURES | block.features(),
            Self::Vsock(_) | Self::Rng => COMMON_FEATURES,
        }
    }

    /// How many queues the driver sees.
    fn queues_offered(&self) -> usize {
        match self {
            Self::Vsock(_) => 3,
            Self::Block(_) | Self::Rng => 1,
        }
    }

    /// How many of them, from the first, the device works with. Vsock's third is for the transport
    /// reset event, which would close the call channel and so is never sent.
    fn queues_used(&self) -> usize {
        match self {
            Self::Vsock(_) => 2,
            Self::Block(_) | Self::Rng => 1,
        }
    }

    fn read_config(&self, offset: usize, data: &mut [u8]) {
        let config: &[u8] = match self {
            Self::Block(block) => &block.config(),
            Self::Vsock(vsock) => &vsock.config(),
            Self::Rng => &[],
        };
        for (byte, value) in data.iter_mut().zip(config.iter().skip(offset)) {
            *byte = *value;
        }
    }

    fn serve(&mut self, queues: &mut [Queue], wake: Wake) -> Result<(), Fault> {
        match (self, queues) {
            (Self::Block(block), [queue]) => queue.serve(|request| block.serve(request)),
            (Self::Vsock(vsock), [rx, tx]) => vsock.serve(rx, tx, wake),
            (Self::Rng, [queue]) => queue.serve(rng::serve),
            // A device has no queues unless it is running.
            _ => Ok(()),
        }
    }

    fn reset(&mut self) {
        match self {
            Self::Vsock(vsock) => vsock.reset(),
            Self::Block(_) | Self::Rng => {}
        }
    }

    fn save(&self) -> DeviceState {
        match self {
            Self::Block(_) => DeviceState::Block,
            Self::Vsock(vsock) => DeviceState::Vsock(vsock.save()),
            Self::Rng => DeviceState::Rng,
        }
    }

    fn check(&self, state: &DeviceState) -> Result<(), Fault> {
        match (self, state) {
            (Self::Vsock(vsock), DeviceState::Vsock(state)) => vsock.check(state),
            (Self::Block(_), DeviceState::Block) | (Self::Rng, DeviceState::Rng) => Ok(()),
            _ => Err(Fault::Invalid("the saved machine has another kind of device in its place")),
        }
    }

    /// Takes a state that has passed [`Self::check`].
    fn restore(&mut self, state: &DeviceState) {
        if let (Self::Vsock(vsock), DeviceState::Vsock(state)) = (self, state) {
            vsock.restore(state);
        }
    }
}
