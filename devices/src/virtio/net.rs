//! The network device. It moves frames between the guest and a link, and looks into none.
//!
//! A frame is taken from the link only when the guest has a buffer for it, so the device holds none.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::io::{Errno, retry_on_intr};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_net::*;

use super::Wake;
use super::queue::{self, Queue, Request};
use crate::limiter::Limiter;
use crate::{Counters, Fault, Flow, RateLimit};

const RX_QUEUE: u32 = 0;
/// The header in front of every frame, for the guest and on the link alike.
const HEADER: usize = size_of::<virtio_net_hdr_v1>();
/// An IP packet that has yet to be segmented, behind Ethernet and VLAN headers.
const MAX_FRAME: usize = 65_536 + 40 + 18;
/// More than a TAP queues by default.
const MAX_STALE_FRAMES: usize = 4096;

const OFFLOADS: u64 = 1 << VIRTIO_NET_F_CSUM
    | 1 << VIRTIO_NET_F_HOST_TSO4
    | 1 << VIRTIO_NET_F_HOST_TSO6
    | 1 << VIRTIO_NET_F_GUEST_CSUM
    | 1 << VIRTIO_NET_F_GUEST_TSO4
    | 1 << VIRTIO_NET_F_GUEST_TSO6;

/// The host's end of an interface. Each read or write of its descriptor, which must not block, is
/// one frame behind a 12-byte virtio header.
pub trait Link: AsFd + Send + Sync {
    /// Says what may be left undone in the frames that are read from now on.
    fn set_offloads(&self, offloads: Offloads) -> io::Result<()>;
}

/// The work that the guest is willing to do on the frames that it receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    /// It needs no checksums.
    pub checksum: bool,
    /// It takes TCP over IPv4 unsegmented.
    pub tcp4: bool,
    /// It takes TCP over IPv6 unsegmented.
    pub tcp6: bool,
}

/// A service that answers some of the guest's frames itself, so that they never reach the link.
///
/// Its frames are plain Ethernet. The guest's may lack their TCP checksum and exceed the MTU.
pub trait Responder: Send {
    /// Whether this frame from the guest is for it.
    fn wants(&self, frame: &[u8]) -> bool;
    /// Takes a frame that it wants.
    fn receive(&mut self, frame: &[u8]);
    /// Its next frame for the guest. This is asked only when the guest has a buffer free.
    fn next_frame(&mut self) -> Option<Vec<u8>>;
    /// Forgets its conversations, since the device has been reset or restored.
    fn reset(&mut self);
}

/// A network device's configuration.
#[derive(Default)]
pub struct Interface {
    /// Its name.
    pub id: String,
    /// Its address. Without one the guest makes one up.
    pub mac: Option<[u8; 6]>,
    /// The MTU that the guest is advised to use.
    pub mtu: Option<u16>,
    /// Without one, the guest is told that the link is down.
    pub link: Option<Arc<dyn Link>>,
    /// Is offered each of the guest's frames first.
    pub responder: Option<Box<dyn Responder>>,
    /// The limit on frames to the guest.
    pub receive_limit: RateLimit,
    /// The limit on frames from the guest.
    pub transmit_limit: RateLimit,
}

pub(crate) struct Net {
    interface: Interface,
    pub receive_limiter: Limiter,
    pub transmit_limiter: Limiter,
    /// The link has not been read to its end since it last had input.
    pub readable: bool,
    /// The last turn ended with frames still to come.
    cut_short: bool,
    frame: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct State {
    /// What the guest believes.
    pub link_up: bool,
}

impl Net {
    pub fn new(interface: Interface) -> Self {
        Self {
            receive_limiter: Limiter::new(interface.receive_limit),
            transmit_limiter: Limiter::new(interface.transmit_limit),
            interface,
            readable: false,
            cut_short: false,
            frame: vec![0; HEADER + MAX_FRAME],
        }
    }

    pub fn id(&self) -> &str {
        &self.interface.id
    }

    pub fn link(&self) -> Option<BorrowedFd<'_>> {
        self.interface.link.as_ref().map(|link| link.as_fd())
    }

    pub fn has_responder(&self) -> bool {
        self.interface.responder.is_some()
    }

    pub fn unplug(&mut self) {
        self.interface.link = None;
    }

    pub(super) fn features(&self) -> u64 {
        let mac = u64::from(self.interface.mac.is_some()) << VIRTIO_NET_F_MAC;
        let mtu = u64::from(self.interface.mtu.is_some()) << VIRTIO_NET_F_MTU;
        OFFLOADS | 1 << VIRTIO_NET_F_STATUS | mac | mtu
    }

    pub(super) fn config(&self) -> [u8; 12] {
        let mut config = [0; 12];
        config[..6].copy_from_slice(&self.interface.mac.unwrap_or_default());
        config[6] = if self.interface.link.is_some() { VIRTIO_NET_S_LINK_UP as u8 } else { 0 };
        config[10..].copy_from_slice(&self.interface.mtu.unwrap_or(0).to_le_bytes());
        config
    }

    /// Fits the link to the driver's `features`, and drops the frames meant for an earlier one.
    pub(super) fn start(&mut self, features: u64) -> Result<(), Fault> {
        let Some(link) = &self.interface.link else { return Ok(()) };
        let has = |feature: u32| features & 1 << feature != 0;
        let checksum = has(VIRTIO_NET_F_GUEST_CSUM);
        let tcp4 = checksum && has(VIRTIO_NET_F_GUEST_TSO4);
        let tcp6 = checksum && has(VIRTIO_NET_F_GUEST_TSO6);
        link.set_offloads(Offloads { checksum, tcp4, tcp6 }).map_err(Fault::Link)?;
        self.readable =
            (0..MAX_STALE_FRAMES).all(|_| rustix::io::read(link, &mut self.frame[..]).is_ok());
        Ok(())
    }

    pub(super) fn serve(
        &mut self,
        [rx, tx]: [&mut Queue; 2],
        wake: Wake,
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        if wake == Wake::Notified(RX_QUEUE) {
            rx.mute()?;
        }
        for _ in 0..tx.waiting()? {
            if !self.transmit_limiter.admits() {
                break;
            }
            self.transmit(tx.take()?, &mut counters.from_guest)?;
            tx.complete(0)?;
        }
        self.receive(rx, &mut counters.to_guest)
    }

    /// A frame that nobody takes is lost, as on a wire.
    fn transmit(&mut self, request: &Request, flow: &mut Flow) -> Result<(), Fault> {
        let len = request.readable();
        let Some(packet) = self.frame.get_mut(..len).filter(|_| len > HEADER) else {
            self.transmit_limiter.charge(0);
            flow.errors += 1;
            return Ok(());
        };
        request.read(0, packet)?;
        let (Interface { link, responder, .. }, frame) = (&mut self.interface, &packet[HEADER..]);
        if let Some(responder) = responder.as_mut().filter(|responder| responder.wants(frame)) {
            responder.receive(frame);
            return Ok(());
        }
        self.transmit_limiter.charge(frame.len());
        match link.as_ref().map(|link| retry_on_intr(|| rustix::io::write(link, packet))) {
            Some(Ok(_)) => flow.count(frame.len()),
            _ => flow.errors += 1,
        }
        Ok(())
    }

    fn receive(&mut self, rx: &mut Queue, flow: &mut Flow) -> Result<(), Fault> {
        for _ in 0..queue::MAX_SIZE {
            if !self.readable && self.interface.responder.is_none() {
                return Ok(());
            }
            let Some(request) = rx.peek()? else { return Ok(()) };
            let Some(len) = self.next_answer().or_else(|| self.next_from_link(flow)) else {
                return Ok(());
            };
            if !(HEADER..=request.writable().min(self.frame.len())).contains(&len) {
                flow.errors += 1;
                continue;
            }
            // The header's last field says how many buffers the frame takes.
            self.frame[HEADER - 2..HEADER].copy_from_slice(&1_u16.to_le_bytes());
            request.write(0, &self.frame[..len])?;
            rx.complete(len)?;
            flow.count(len - HEADER);
        }
        self.cut_short = true;
        Ok(())
    }

    fn next_answer(&mut self) -> Option<usize> {
        let answer = self.interface.responder.as_mut()?.next_frame()?;
        self.frame[..HEADER].fill(0);
        self.frame.get_mut(HEADER..HEADER + answer.len())?.copy_from_slice(&answer);
        Some(HEADER + answer.len())
    }

    fn next_from_link(&mut self, flow: &mut Flow) -> Option<usize> {
        let link = self.interface.link.as_ref()?;
        if !self.readable || !self.receive_limiter.admits() {
            return None;
        }
        let read = retry_on_intr(|| rustix::io::read(link, &mut self.frame[..]));
        match read {
            Ok(len) => self.receive_limiter.charge(len.saturating_sub(HEADER)),
            // Any other error means that the TAP was deleted, which the guest outlives.
            Err(error) => flow.errors += u64::from(error != Errno::AGAIN),
        }
        self.readable = read.is_ok_and(|len| len > 0);
        read.ok()
    }

    /// Asks to be served again at once, if the last turn was cut short.
    pub(super) fn take_deadline(&mut self) -> Option<Instant> {
        std::mem::take(&mut self.cut_short).then(Instant::now)
    }

    pub(super) fn reset(&mut self) {
        self.interface.responder.iter_mut().for_each(|responder| responder.reset());
    }

    pub(super) fn save(&self) -> State {
        State { link_up: self.interface.link.is_some() }
    }
}
