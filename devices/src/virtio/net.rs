//! The network device. It moves frames between the guest and a TAP or an uplink.
//!
//! A frame is taken from those only when the guest has a buffer. One that needs more buffers is held
//! until they come, and is in no snapshot.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::io::{Errno, retry_on_intr, write};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_net::*;

use super::Wake;
use super::queue::{self, Queue, Request};
use super::uplink::{self, Uplink, UplinkConfig};
use crate::limiter::Limiter;
use crate::{Counters, Fault, Flow, RateLimit};

const RX_QUEUE: u32 = 0;
pub(crate) const TX_QUEUE: u32 = 1;
/// The header in front of every frame, for the guest and on the link alike.
const HEADER: usize = size_of::<virtio_net_hdr_v1>();
/// An IP packet that has yet to be segmented, behind Ethernet and VLAN headers.
const MAX_FRAME: usize = 65_536 + 40 + 18;
/// After a frame this long, the next is read straight into the guest's buffers.
const LARGE: usize = 16 << 10;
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
    /// Without this or an uplink, the guest is told that the link is down.
    pub link: Option<Arc<dyn Link>>,
    /// Takes the place of a link.
    pub uplink: Option<UplinkConfig>,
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
    pub uplink: Option<Uplink>,
    /// The link has not been read to its end since it last had input.
    readable: bool,
    /// The last turn ended with frames still to come.
    cut_short: bool,
    /// The driver lets a frame span buffers.
    merges: bool,
    /// The driver takes our word for checksums.
    trusts: bool,
    /// The last frame from the link was [`LARGE`].
    bulk: bool,
    /// Both are empty until they are needed, which for many guests is never.
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    /// The length of the frame in `incoming`, if that still waits for buffers.
    held: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct State {
    /// What the guest believes.
    link_up: bool,
    #[serde(default)]
    uplink: Option<uplink::State>,
}

impl Net {
    pub fn new(mut interface: Interface) -> Self {
        Self {
            receive_limiter: Limiter::new(interface.receive_limit),
            transmit_limiter: Limiter::new(interface.transmit_limit),
            uplink: interface.uplink.take().map(Uplink::new),
            interface,
            readable: false,
            cut_short: false,
            merges: false,
            trusts: false,
            bulk: false,
            outgoing: Vec::new(),
            incoming: Vec::new(),
            held: None,
        }
    }

    pub fn id(&self) -> &str {
        &self.interface.id
    }

    pub fn link(&self) -> Option<BorrowedFd<'_>> {
        self.interface.link.as_ref().map(|link| link.as_fd())
    }

    /// Whether it can have input from elsewhere than a TAP.
    pub fn needs_watching(&self) -> bool {
        let is_open = |uplink: &Uplink| !uplink.is_closed();
        self.interface.responder.is_some() || self.uplink.as_ref().is_some_and(is_open)
    }

    pub fn notice_input(&mut self) {
        self.readable = self.interface.link.is_some();
        self.uplink.iter_mut().for_each(Uplink::notice_input);
    }

    pub fn unplug(&mut self) {
        self.interface.link = None;
        self.uplink.iter_mut().for_each(|uplink| uplink.set_network(false));
    }

    fn is_up(&self) -> bool {
        self.interface.link.is_some() || self.uplink.is_some()
    }

    pub(super) fn features(&self) -> u64 {
        let mac = u64::from(self.interface.mac.is_some()) << VIRTIO_NET_F_MAC;
        let mtu = u64::from(self.interface.mtu.is_some()) << VIRTIO_NET_F_MTU;
        OFFLOADS | 1 << VIRTIO_NET_F_MRG_RXBUF | 1 << VIRTIO_NET_F_STATUS | mac | mtu
    }

    pub(super) fn config(&self) -> [u8; 12] {
        let mut config = [0; 12];
        config[..6].copy_from_slice(&self.interface.mac.unwrap_or_default());
        config[6] = if self.is_up() { VIRTIO_NET_S_LINK_UP as u8 } else { 0 };
        config[10..].copy_from_slice(&self.interface.mtu.unwrap_or(0).to_le_bytes());
        config
    }

    /// Fits the link to the driver's `features`, and drops the frames meant for an earlier one.
    pub(super) fn start(&mut self, features: u64) -> Result<(), Fault> {
        let has = |feature: u32| features & 1 << feature != 0;
        let checksum = has(VIRTIO_NET_F_GUEST_CSUM);
        self.merges = has(VIRTIO_NET_F_MRG_RXBUF);
        self.trusts = checksum;
        let Some(link) = &self.interface.link else { return Ok(()) };
        let tcp4 = checksum && has(VIRTIO_NET_F_GUEST_TSO4);
        let tcp6 = checksum && has(VIRTIO_NET_F_GUEST_TSO6);
        link.set_offloads(Offloads { checksum, tcp4, tcp6 }).map_err(Fault::Link)?;
        let room = room(&mut self.incoming);
        self.readable = (0..MAX_STALE_FRAMES).all(|_| rustix::io::read(link, &mut *room).is_ok());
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
        let waiting = tx.waiting()?;
        for _ in 0..if self.uplink.as_mut().is_none_or(Uplink::catch_up) { waiting } else { 0 } {
            if !self.transmit_limiter.admits()
                || !self.transmit(tx.take()?, &mut counters.from_guest)?
            {
                break;
            }
            tx.complete(0)?;
        }
        self.receive(rx, &mut counters.to_guest)
    }

    /// Returns false if the frame has to wait. One that nobody takes is lost, as on a wire.
    fn transmit(&mut self, request: &Request, flow: &mut Flow) -> Result<bool, Fault> {
        let len = request.readable();
        if !(HEADER + 1..=HEADER + MAX_FRAME).contains(&len) {
            self.transmit_limiter.charge(0);
            flow.errors += 1;
            return Ok(true);
        }
        let Interface { link, responder, .. } = &mut self.interface;
        let sent = if responder.is_none() && self.uplink.is_none() {
            let packet = request.source(0, len)?;
            link.as_ref().is_some_and(|link| packet.write_to(link).is_ok())
        } else {
            // What is looked at is copied first, so that the guest cannot change it afterwards.
            let packet = &mut room(&mut self.outgoing)[..len];
            request.read(0, packet)?;
            let frame = &packet[HEADER..];
            if let Some(responder) = responder.as_mut().filter(|responder| responder.wants(frame)) {
                responder.receive(frame);
                return Ok(true);
            }
            match self.uplink.as_mut().map(|uplink| uplink.send(frame)) {
                Some(false) => return Ok(false),
                Some(true) => true,
                None => link.iter().any(|link| retry_on_intr(|| write(link, packet)).is_ok()),
            }
        };
        if sent {
            flow.count(len - HEADER);
            // The host often answers within the write, and one interrupt then does for both.
            self.readable = link.is_some();
        } else {
            flow.errors += 1;
        }
        self.transmit_limiter.charge(len - HEADER);
        Ok(true)
    }

    fn receive(&mut self, rx: &mut Queue, flow: &mut Flow) -> Result<(), Fault> {
        // What nobody watches has only so much to say, and would get no second turn.
        let endless = self.interface.link.is_some() || self.needs_watching();
        for _ in 0..if endless { queue::MAX_SIZE.into() } else { usize::MAX } {
            if !self.may_have_input() || rx.peek()?.is_none() {
                return Ok(());
            }
            let next = self.held.take().or_else(|| self.next_answer());
            if next.is_none() && self.receive_in_place(rx, flow)? {
                continue;
            }
            let Some(len) = next.or_else(|| self.next_from_link(flow)) else { return Ok(()) };
            if self.merges && !rx.gather(len)? {
                self.held = Some(len);
                return Ok(());
            }
            let request = rx.request();
            if !(HEADER..=request.writable().min(self.incoming.len())).contains(&len) {
                flow.errors += 1;
                continue;
            }
            // The header's last field says how many buffers the frame takes.
            self.incoming[HEADER - 2..HEADER].copy_from_slice(&request.chains().to_le_bytes());
            request.write(0, &self.incoming[..len])?;
            rx.complete(len)?;
            flow.count(len - HEADER);
        }
        self.cut_short = true;
        Ok(())
    }

    /// Returns whether it has passed on a frame. A TAP does not say how long its next one is, so
    /// this needs buffers for the longest, and gathering those pays only if it is large.
    fn receive_in_place(&mut self, rx: &mut Queue, flow: &mut Flow) -> Result<bool, Fault> {
        let wanted = self.bulk && self.merges && self.readable && self.receive_limiter.admits();
        let Some(link) = self.interface.link.as_ref().filter(|_| wanted) else { return Ok(false) };
        let most = HEADER + MAX_FRAME;
        let fits = rx.gather(most)? && rx.request().writable() >= most;
        let read = if fits { rx.request().sink(0, most)?.read_from(link) } else { Ok(0) };
        self.readable = read != Err(Errno::AGAIN);
        let Ok(len @ HEADER..) = read else {
            // The other way knows what to do about it.
            return rx.peek().map(|_| false);
        };
        rx.keep(len);
        rx.request().write(HEADER - 2, &rx.request().chains().to_le_bytes())?;
        rx.complete(len)?;
        self.bulk = len >= LARGE;
        self.receive_limiter.charge(len - HEADER);
        flow.count(len - HEADER);
        Ok(true)
    }

    fn may_have_input(&self) -> bool {
        self.held.is_some()
            || self.readable
            || self.interface.responder.is_some()
            || self.uplink.as_ref().is_some_and(Uplink::has_input)
    }

    fn next_answer(&mut self) -> Option<usize> {
        let answer = self.interface.responder.as_mut()?.next_frame()?;
        let (header, frame) = room(&mut self.incoming).split_at_mut(HEADER);
        header.fill(0);
        frame.get_mut(..answer.len())?.copy_from_slice(&answer);
        Some(HEADER + answer.len())
    }

    fn next_from_link(&mut self, flow: &mut Flow) -> Option<usize> {
        if !(self.readable || self.uplink.is_some()) || !self.receive_limiter.admits() {
            return None;
        }
        let len =
            if self.uplink.is_some() { self.next_from_uplink() } else { self.next_from_tap(flow) }?;
        self.receive_limiter.charge(len.saturating_sub(HEADER));
        Some(len)
    }

    fn next_from_tap(&mut self, flow: &mut Flow) -> Option<usize> {
        let link = self.interface.link.as_ref()?;
        let room = room(&mut self.incoming);
        let read = retry_on_intr(|| rustix::io::read(link, &mut *room));
        // Any other error means that the TAP was deleted, which the guest outlives.
        flow.errors += u64::from(read.is_err_and(|error| error != Errno::AGAIN));
        self.readable = read.is_ok_and(|len| len > 0);
        read.ok().inspect(|&len| self.bulk = len >= LARGE)
    }

    fn next_from_uplink(&mut self) -> Option<usize> {
        let (header, frame) = room(&mut self.incoming).split_at_mut(HEADER);
        header.fill(0);
        let uplink = self.uplink.as_mut()?;
        let len = uplink.next_frame(frame);
        self.cut_short |= len.is_none() && uplink.has_input();
        if self.trusts {
            header[0] = VIRTIO_NET_HDR_F_DATA_VALID as u8;
        } else {
            uplink::fill_checksum(&mut frame[..len?]);
        }
        Some(HEADER + len?)
    }

    /// Asks to be served again at once, if the last turn was cut short.
    pub(super) fn take_deadline(&mut self) -> Option<Instant> {
        std::mem::take(&mut self.cut_short).then(Instant::now)
    }

    pub(super) fn reset(&mut self) {
        self.held = None;
        self.interface.responder.iter_mut().for_each(|responder| responder.reset());
    }

    pub(super) fn save(&self) -> State {
        State { link_up: self.is_up(), uplink: self.uplink.as_ref().map(Uplink::save) }
    }

    pub(super) fn check(&self, state: &State) -> Result<(), Fault> {
        match (&self.uplink, &state.uplink) {
            (Some(uplink), Some(state)) => uplink.check(state),
            (None, None) => Ok(()),
            _ => Err(Fault::Invalid("only one of it and the saved interface is an uplink")),
        }
    }

    /// Returns whether its link is now other than the saved guest believes.
    pub(super) fn restore(&mut self, state: &State) -> bool {
        self.reset();
        if let (Some(uplink), Some(state)) = (&mut self.uplink, &state.uplink) {
            uplink.restore(state);
        }
        self.is_up() != state.link_up
    }
}

/// The buffer, with room for any frame and its header.
fn room(buffer: &mut Vec<u8>) -> &mut [u8] {
    buffer.resize(HEADER + MAX_FRAME, 0);
    buffer
}
