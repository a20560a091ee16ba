//! The virtio devices, and what the transport needs to know of each.

pub(crate) mod balloon;
pub(crate) mod block;
mod direct;
pub(crate) mod mmio;
pub(crate) mod net;
mod queue;
pub(crate) mod remote;
mod rng;
pub(crate) mod uplink;
pub(crate) mod vsock;

use std::os::fd::BorrowedFd;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ids::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use self::balloon::Balloon;
use self::block::Block;
use self::net::Net;
use self::queue::{Queue, Setup};
use self::remote::Remote;
use self::uplink::Uplink;
use self::vsock::Vsock;
use crate::limiter::Limiter;
use crate::{Counters, DeviceId, Disk, Fault, Ram};

const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// The memory in which a driver may have its queues and buffers.
#[derive(Clone)]
pub(crate) struct Reach {
    pub ram: Ram,
    /// That, and any memory that must never be written.
    pub readable: Ram,
}

pub(crate) enum Device<D> {
    Block(Block<D>),
    Vsock(Box<Vsock>),
    Rng(Limiter),
    Net(Box<Net>),
    Balloon(Box<Balloon>),
    Remote(Remote),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum DeviceState {
    Block,
    Vsock(vsock::State),
    Rng,
    Net(net::State),
    Balloon(balloon::State),
    /// No device accepts it.
    Remote,
}

/// Why a device is to look at its queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wake {
    /// The driver notified this queue.
    Notified(u32),
    /// The device has started or resumed, and any notification may have been missed.
    Resumed,
    /// The host has something for the guest, or the time that the device asked for has come.
    Host,
}

impl<D: Disk> Device<D> {
    pub fn name(&self) -> DeviceId {
        match self {
            Self::Block(block) => DeviceId::Drive(block.id().into()),
            Self::Remote(remote) => DeviceId::Drive(remote.drive.id.clone()),
            Self::Vsock(_) => DeviceId::Vsock,
            Self::Rng(_) => DeviceId::Entropy,
            Self::Net(net) => DeviceId::Interface(net.id().into()),
            Self::Balloon(_) => DeviceId::Balloon,
        }
    }

    fn id(&self) -> u32 {
        match self {
            Self::Block(_) | Self::Remote(_) => VIRTIO_ID_BLOCK,
            Self::Vsock(_) => VIRTIO_ID_VSOCK,
            Self::Rng(_) => VIRTIO_ID_RNG,
            Self::Net(_) => VIRTIO_ID_NET,
            Self::Balloon(_) => VIRTIO_ID_BALLOON,
        }
    }

    fn features(&self) -> u64 {
        match self {
            Self::Block(block) => COMMON_FEATURES | block.features(),
            Self::Vsock(_) | Self::Rng(_) => COMMON_FEATURES,
            Self::Net(net) => COMMON_FEATURES | net.features(),
            Self::Balloon(balloon) => COMMON_FEATURES | balloon.features(),
            Self::Remote(remote) => remote.features(),
        }
    }

    /// How many queues the driver sees.
    fn queues_offered(&self) -> usize {
        match self {
            Self::Vsock(_) => 3,
            _ => self.queues_used(self.features()),
        }
    }

    /// How many of them, from the first, the device works with. Vsock's third is for the transport
    /// reset event, which would close the call channel and so is never sent.
    fn queues_used(&self, features: u64) -> usize {
        match self {
            Self::Vsock(_) | Self::Net(_) => 2,
            Self::Block(_) | Self::Rng(_) | Self::Remote(_) => 1,
            Self::Balloon(_) => Balloon::queues(features),
        }
    }

    fn read_config(&self, offset: usize, data: &mut [u8]) {
        let config: &[u8] = match self {
            Self::Block(block) => &block.config(),
            Self::Vsock(vsock) => &vsock.config(),
            Self::Rng(_) => &[],
            Self::Net(net) => &net.config(),
            Self::Balloon(balloon) => &balloon.config(),
            Self::Remote(remote) => remote.drive.backend.config(),
        };
        for (byte, value) in data.iter_mut().zip(config.iter().skip(offset)) {
            *byte = *value;
        }
    }

    fn write_config(&mut self, offset: u32, value: u32) {
        if let Self::Balloon(balloon) = self {
            balloon.write_config(offset, value);
        }
    }

    /// Gets ready to serve a driver that has taken these features.
    fn start(&mut self, features: u64, queues: &[Setup]) -> Result<(), Fault> {
        match self {
            Self::Net(net) => net.start(features)?,
            Self::Balloon(balloon) => balloon.start(features),
            Self::Remote(remote) => remote.start(features, &queues[0])?,
            Self::Block(block) => block.start(features),
            Self::Vsock(_) | Self::Rng(_) => {}
        }
        Ok(())
    }

    /// Returns when it is to be served again, if nothing else happens.
    fn serve(
        &mut self,
        queues: &mut [Queue],
        wake: Wake,
        counters: &mut Counters,
    ) -> Result<Option<Instant>, Fault> {
        let mut deadline = None;
        match (&mut *self, queues) {
            (Self::Block(block), [queue]) => block.serve(queue, counters)?,
            (Self::Vsock(vsock), [rx, tx]) => vsock.serve(rx, tx, wake, counters)?,
            (Self::Rng(limiter), [queue]) => rng::serve(queue, limiter, &mut counters.to_guest)?,
            (Self::Net(net), [rx, tx]) => {
                net.serve([rx, tx], wake, counters)?;
                deadline = net.take_deadline();
            }
            (Self::Balloon(balloon), queues) => {
                balloon.serve(queues, counters)?;
                deadline = balloon.deadline();
            }
            (Self::Remote(remote), _) => remote.serve(wake)?,
            // A device has no queues unless it is running.
            _ => {}
        }
        let held = self.limiters().filter_map(Limiter::take_deadline);
        Ok(held.inspect(|_| counters.throttled += 1).chain(deadline).min())
    }

    /// Its limiters, the one for work towards the guest first.
    pub fn limiters(&mut self) -> impl Iterator<Item = &mut Limiter> {
        let limiters = match self {
            Self::Block(block) => [Some(&mut block.limiter), None],
            Self::Rng(limiter) => [Some(limiter), None],
            Self::Net(net) => [Some(&mut net.receive_limiter), Some(&mut net.transmit_limiter)],
            Self::Vsock(_) | Self::Balloon(_) | Self::Remote(_) => [None, None],
        };
        limiters.into_iter().flatten()
    }

    /// What becomes readable when the host has input for it. Vsock's comes later, if at all.
    pub fn input(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Net(net) => net.link(),
            Self::Remote(remote) => Some(remote.drive.backend.completions()),
            _ => None,
        }
    }

    pub fn uplink(&mut self) -> Option<&mut Uplink> {
        match self {
            Self::Net(net) => net.uplink.as_mut(),
            _ => None,
        }
    }

    /// Whether it can have work that no notification announces.
    pub fn needs_watching(&mut self) -> bool {
        matches!(self, Self::Balloon(balloon) if balloon.has_statistics())
            || matches!(self, Self::Net(net) if net.needs_watching())
            || self.input().is_some()
            || self.limiters().any(|limiter| limiter.is_active())
    }

    /// Takes note of input. It touches nothing of the guest's, so it can run while paused.
    pub fn notice_input(&mut self) -> std::io::Result<()> {
        match self {
            Self::Vsock(vsock) => vsock.users.poll()?,
            Self::Net(net) => net.notice_input(),
            Self::Remote(remote) => remote.completed = true,
            _ => {}
        }
        Ok(())
    }

    fn reset(&mut self) {
        match self {
            Self::Vsock(vsock) => vsock.reset(),
            Self::Net(net) => net.reset(),
            Self::Balloon(balloon) => balloon.reset(),
            Self::Remote(remote) => remote.reset(),
            Self::Block(_) | Self::Rng(_) => {}
        }
    }

    fn save(&self) -> DeviceState {
        match self {
            Self::Block(_) => DeviceState::Block,
            Self::Vsock(vsock) => DeviceState::Vsock(vsock.save()),
            Self::Rng(_) => DeviceState::Rng,
            Self::Net(net) => DeviceState::Net(net.save()),
            Self::Balloon(balloon) => DeviceState::Balloon(balloon.save()),
            Self::Remote(_) => DeviceState::Remote,
        }
    }

    fn check(&self, state: &DeviceState) -> Result<(), Fault> {
        match (self, state) {
            (Self::Vsock(vsock), DeviceState::Vsock(state)) => vsock.check(state),
            (Self::Balloon(balloon), DeviceState::Balloon(state)) => balloon.check(state),
            (Self::Net(net), DeviceState::Net(state)) => net.check(state),
            (Self::Block(_), DeviceState::Block) | (Self::Rng(_), DeviceState::Rng) => Ok(()),
            _ => Err(Fault::Invalid("the saved machine has another kind of device in its place")),
        }
    }

    /// Takes a state that has passed [`Self::check`]. Returns whether its configuration is now
    /// other than the saved guest believes.
    fn restore(&mut self, state: &DeviceState) -> bool {
        match (self, state) {
            (Self::Vsock(vsock), DeviceState::Vsock(state)) => vsock.restore(state),
            (Self::Balloon(balloon), DeviceState::Balloon(state)) => balloon.restore(state),
            (Self::Net(net), DeviceState::Net(state)) => return net.restore(state),
            _ => {}
        }
        false
    }
}
