//! A split virtqueue whose requests are served one at a time, in order.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryResult};

use super::Reach;
use super::direct::Span;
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
    /// The request last peeked at. Its lists are reused.
    request: Request,
    /// How many entries were used since the driver was last considered for an interrupt.
    completed: usize,
}

impl Queue {
    pub fn new(setup: &Setup, event_idx: bool, reach: &Reach) -> Result<Self, Fault> {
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
        require(ring.is_valid(&reach.ram), "a virtqueue is outside guest RAM")?;
        let request = Request {
            ram: reach.ram.clone(),
            readable_memory: reach.readable.clone(),
            chains: Vec::new(),
            readable: Buffers::default(),
            writable: Buffers::default(),
        };
        Ok(Self { ring, request, completed: 0 })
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
        let ram = &self.request.ram;
        let ring = &self.ring;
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
        self.request.clear();
        require(self.append()?, "a virtqueue's index went backwards")?;
        self.ring.go_to_previous_position();
        Ok(&self.request)
    }

    /// The next request. If there is none, the driver is to notify us when there is.
    pub fn peek(&mut self) -> Result<Option<&Request>, Fault> {
        self.request.clear();
        Ok(self.gather(0)?.then_some(&self.request))
    }

    /// Merges the requests behind the one peeked at into it, until it can take `len` bytes or is the
    /// whole ring. If they run out, the driver is to notify us when there are more.
    pub fn gather(&mut self, len: usize) -> Result<bool, Fault> {
        let first = self.ring.next_avail();
        let mut room = self.request.writable();
        let mut count = self.request.chains.len() as u16;
        self.ring.set_next_avail(first.wrapping_add(count));
        let mut found = true;
        while found && (count == 0 || (room < len && count < self.ring.size())) {
            found = self.append()?
                || (self.ring.enable_notification(&self.request.ram)? && self.append()?);
            room += self.request.chains.last().map_or(0, |&(_, room)| room);
            count += 1;
        }
        self.ring.set_next_avail(first);
        Ok(found)
    }

    /// Leaves in the queue the merged requests that `len` bytes do not reach.
    pub fn keep(&mut self, len: usize) {
        let mut room = 0;
        self.request.chains.retain(|&(_, more)| {
            let reached = room < len;
            room += more;
            reached
        });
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
    ///
    /// The driver must see merged requests all at once, which `add_used` cannot do.
    pub fn complete(&mut self, mut written: usize) -> Result<(), Fault> {
        let Request { ram, chains, .. } = &self.request;
        let ring = &mut self.ring;
        let mut next = ring.next_used();
        for &(head, room) in chains {
            let entry = GuestAddress(ring.used_ring() + 4 + 8 * u64::from(next % ring.size()));
            let len = written.min(room);
            ram.write_obj([head.into(), len as u32].map(u32::to_le), entry)?;
            written -= len;
            next = next.wrapping_add(1);
        }
        ram.store(next.to_le(), GuestAddress(ring.used_ring() + 2), Ordering::Release)?;
        ring.set_next_used(next);
        ring.set_next_avail(next);
        self.completed += chains.len();
        Ok(())
    }

    /// Whether the driver wants an interrupt for what was completed since the last call.
    pub fn wants_interrupt(&mut self) -> Result<bool, Fault> {
        let completed = std::mem::take(&mut self.completed);
        let ring = &self.ring;
        if completed == 0 {
            return Ok(false);
        }
        fence(Ordering::SeqCst);
        let available = |offset: u64| {
            let address = GuestAddress(ring.avail_ring() + offset);
            self.request.ram.load(address, Ordering::Relaxed).map(u16::from_le)
        };
        if !ring.event_idx_enabled() {
            return Ok(u32::from(available(0)?) & VRING_AVAIL_F_NO_INTERRUPT == 0);
        }
        let used_event = available(4 + 2 * u64::from(ring.size()))?;
        Ok(usize::from(ring.next_used().wrapping_sub(used_event).wrapping_sub(1)) < completed)
    }

    /// Adds the next chain to the request, and steps past it. The descriptors are copied, so that
    /// the guest cannot change them once checked.
    fn append(&mut self) -> Result<bool, Fault> {
        let Request { ram, readable_memory, chains, readable, writable } = &mut self.request;
        let Some(chain) = self.ring.iter(&*ram)?.next() else {
            return Ok(false);
        };
        let head = chain.head_index();
        let mut room = 0;
        for descriptor in chain.take(MAX_SIZE.into()) {
            let address = descriptor.addr();
            let len = descriptor.len() as usize;
            let memory = if descriptor.is_write_only() { &*ram } else { &*readable_memory };
            require(memory.check_range(address, len), "a buffer is outside guest RAM")?;
            if descriptor.is_write_only() {
                writable.0.push((address, len));
                room += len;
            } else {
                require(writable.0.is_empty(), "a readable buffer follows a writable one")?;
                readable.0.push((address, len));
            }
            if !descriptor.has_next() {
                chains.push((head, room));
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
    readable_memory: Ram,
    /// The head and the writable size of its chain, or of each that was merged into it.
    chains: Vec<(u16, usize)>,
    readable: Buffers,
    writable: Buffers,
}

impl Request {
    fn clear(&mut self) {
        self.chains.clear();
        self.readable.0.clear();
        self.writable.0.clear();
    }

    /// How many of the ring's entries it takes.
    pub fn chains(&self) -> u16 {
        self.chains.len() as u16
    }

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
        self.readable.copy(offset, bytes.len(), |at, part| {
            self.readable_memory.read_slice(&mut bytes[part], at)
        })
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Fault> {
        self.writable.copy(offset, bytes.len(), |at, part| self.ram.write_slice(&bytes[part], at))
    }

    /// Some of its readable bytes, where they lie.
    pub fn source(&self, offset: usize, len: usize) -> Result<Span<'_>, Fault> {
        self.readable.span(&self.readable_memory, offset, len)
    }

    /// Some of its writable bytes, where they lie.
    pub fn sink(&self, offset: usize, len: usize) -> Result<Span<'_>, Fault> {
        self.writable.span(&self.ram, offset, len)
    }
}

#[derive(Default)]
struct Buffers(Vec<(GuestAddress, usize)>);

impl Buffers {
    fn len(&self) -> usize {
        self.0.iter().map(|(_, len)| len).sum()
    }

    fn span<'a>(&self, ram: &'a Ram, skip: usize, len: usize) -> Result<Span<'a>, Fault> {
        let mut span = Span::default();
        self.copy(skip, len, |at, part| {
            ram.get_slices(at, part.len()).try_for_each(|slice| slice.map(|it| span.0.push(it)))
        })?;
        Ok(span)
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
