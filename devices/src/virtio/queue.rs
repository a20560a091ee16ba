//! A split virtqueue whose requests are served one at a time, in order.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryResult};

use crate::error::require;
use crate::{Fault, Ram};

/// The most entries in a queue, and the most buffers in a request.
pub(super) const MAX_SIZE: u16 = 256;

/// A queue as the driver has described it, which is checked only when the device starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Setup {
    pub size: u32,
    pub ready: bool,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    /// The index of the next request. Nothing is ever in flight, so it holds for both rings.
    pub next: u16,
}

impl Default for Setup {
    fn default() -> Self {
        Self { size: MAX_SIZE.into(), ready: false, descriptors: 0, available: 0, used: 0, next: 0 }
    }
}

pub(super) struct Queue {
    ring: virtio_queue::Queue,
    /// The request last peeked at. Its lists are reused, so that serving allocates nothing.
    request: Request,
    /// Whether a request was completed since the driver was last considered for an interrupt.
    completed: bool,
}

impl Queue {
    pub fn new(setup: &Setup, event_idx: bool, ram: &Ram) -> Result<Self, Fault> {
        require(setup.ready, "a virtqueue that it needs is not set up")?;
        let ring = virtio_queue::Queue::try_from(QueueState {
            max_size: MAX_SIZE,
            next_avail: setup.next,
            next_used: setup.next,
            event_idx_enabled: event_idx,
            size: setup.size.try_into().map_err(|_| virtio_queue::Error::InvalidSize)?,
            ready: true,
            desc_table: setup.descriptors,
            avail_ring: setup.available,
            used_ring: setup.used,
        })?;
        require(ring.is_valid(ram), "a virtqueue is outside guest RAM")?;
        let request = Request {
            ram: ram.clone(),
            head: 0,
            readable: Buffers::default(),
            writable: Buffers::default(),
        };
        Ok(Self { ring, request, completed: false })
    }

    /// The index of the next request.
    pub fn position(&self) -> u16 {
        self.ring.next_avail()
    }

    /// Completes the requests that are waiting now. `each` returns how many bytes it wrote.
    pub fn serve(
        &mut self,
        mut each: impl FnMut(&Request) -> Result<usize, Fault>,
    ) -> Result<(), Fault> {
        for _ in 0..self.waiting()? {
            let written = each(self.take()?)?;
            self.complete(written)?;
        }
        Ok(())
    }

    /// Counts the waiting requests, and has the driver notify us of the first one beyond them.
    ///
    /// Asking before serving, not after, is what bounds a notification: a vCPU that refills the
    /// ring meanwhile has to send its own, so nobody need loop until the ring is empty.
    pub fn waiting(&mut self) -> Result<u16, Fault> {
        let (ram, ring) = (&self.request.ram, &self.ring);
        let avail_event = GuestAddress(ring.used_ring() + 4 + 8 * u64::from(ring.size()));
        let mut end = ring.avail_idx(ram, Ordering::Acquire)?.0;
        // Nothing is completed meanwhile, so an honest driver runs out of entries.
        for _ in 0..=ring.size() {
            let waiting = end.wrapping_sub(ring.next_avail());
            require(waiting <= ring.size(), "a virtqueue has more requests than entries")?;
            if !ring.event_idx_enabled() {
                return Ok(waiting);
            }
            // Looking at an idle queue is not to dirty its page.
            if ram.load::<u16>(avail_event, Ordering::Relaxed)? != end.to_le() {
                ram.store(end.to_le(), avail_event, Ordering::Relaxed)?;
            }
            fence(Ordering::SeqCst);
            match ring.avail_idx(ram, Ordering::Acquire)?.0 {
                now if now == end => return Ok(waiting),
                now => end = now,
            }
        }
        Err(Fault::Invalid("a virtqueue's index went backwards"))
    }

    /// The next request, which [`Self::waiting`] has counted.
    pub fn take(&mut self) -> Result<&Request, Fault> {
        require(self.load()?, "a virtqueue's index went backwards")?;
        Ok(&self.request)
    }

    /// The next request. If there is none, the driver is to notify us when there is.
    pub fn peek(&mut self) -> Result<Option<&Request>, Fault> {
        let found =
            self.load()? || (self.ring.enable_notification(&self.request.ram)? && self.load()?);
        Ok(found.then_some(&self.request))
    }

    /// Spares the driver from notifying us, until [`Self::peek`] finds nothing.
    pub fn mute(&mut self) -> Result<(), Fault> {
        Ok(self.ring.disable_notification(&self.request.ram)?)
    }

    /// The request last taken or peeked at.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Hands that request back to the driver. Until then it stays the next one.
    pub fn complete(&mut self, written: usize) -> Result<(), Fault> {
        self.ring.add_used(&self.request.ram, self.request.head, written as u32)?;
        self.ring.set_next_avail(self.ring.next_used());
        self.completed = true;
        Ok(())
    }

    /// Whether the driver wants an interrupt for what was completed since the last call.
    pub fn wants_interrupt(&mut self) -> Result<bool, Fault> {
        let ram = &self.request.ram;
        if !std::mem::take(&mut self.completed) || !self.ring.needs_notification(ram)? {
            return Ok(false);
        }
        if self.ring.event_idx_enabled() {
            return Ok(true);
        }
        // `needs_notification` leaves this flag to its caller.
        let flags: u16 = ram.load(GuestAddress(self.ring.avail_ring()), Ordering::Relaxed)?;
        Ok(u32::from(u16::from_le(flags)) & VRING_AVAIL_F_NO_INTERRUPT == 0)
    }

    /// Copies the next request's descriptors, so that the guest cannot change them once checked.
    fn load(&mut self) -> Result<bool, Fault> {
        let Request { ram, head, readable, writable } = &mut self.request;
        let Some(chain) = self.ring.iter(&*ram)?.next() else {
            return Ok(false);
        };
        self.ring.go_to_previous_position();
        *head = chain.head_index();
        readable.0.clear();
        writable.0.clear();
        for descriptor in chain.take(MAX_SIZE.into()) {
            let (address, len) = (descriptor.addr(), descriptor.len() as usize);
            require(ram.check_range(address, len), "a buffer is outside guest RAM")?;
            if descriptor.is_write_only() {
                writable.0.push((address, len));
            } else {
                require(writable.0.is_empty(), "a readable buffer follows a writable one")?;
                readable.0.push((address, len));
            }
            if !descriptor.has_next() {
                return Ok(true);
            }
        }
        // The iterator just ends at whatever it cannot follow.
        Err(Fault::Invalid("a descriptor chain loops, is too long, or leads nowhere"))
    }
}

/// A request as two runs of bytes, however the driver has cut them into buffers.
pub(super) struct Request {
    ram: Ram,
    head: u16,
    readable: Buffers,
    writable: Buffers,
}

impl Request {
    pub fn readable(&self) -> usize {
        self.readable.len()
    }

    pub fn writable(&self) -> usize {
        self.writable.len()
    }

    /// The address and length of each writable buffer.
    pub fn writable_buffers(&self) -> impl Iterator<Item = (u64, usize)> {
        self.writable.0.iter().map(|&(address, len)| (address.0, len))
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Fault> {
        self.readable
            .copy(offset, bytes.len(), |at, part| self.ram.read_slice(&mut bytes[part], at))
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Fault> {
        self.writable.copy(offset, bytes.len(), |at, part| self.ram.write_slice(&bytes[part], at))
    }
}

#[derive(Default)]
struct Buffers(Vec<(GuestAddress, usize)>);

impl Buffers {
    fn len(&self) -> usize {
        self.0.iter().map(|(_, len)| len).sum()
    }

    /// Finds the `len` bytes after the first `skip`, and passes on each part with its address.
    fn copy(
        &self,
        mut skip: usize,
        len: usize,
        mut each: impl FnMut(GuestAddress, Range<usize>) -> GuestMemoryResult<()>,
    ) -> Result<(), Fault> {
        let mut done = 0;
        for &(address, size) in &self.0 {
            let part = size.saturating_sub(skip).min(len - done);
            if part > 0 {
                each(GuestAddress(address.0 + skip as u64), done..done + part)?;
                done += part;
            }
            skip = skip.saturating_sub(size);
        }
        require(done == len, "a request is shorter than its format requires")
    }
}

/// The `N` bytes of a request's field that starts at `offset`.
pub(super) fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}
