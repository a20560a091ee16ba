//! The driver's half of a virtqueue, and of a vsock packet.

use std::collections::VecDeque;

use vm_memory::{Bytes, GuestAddress};

use crate::Ram;

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;
/// The RAM that one ring and its buffers take.
pub const RING_SPAN: u64 = 1 << 20;
const BUFFERS: u64 = 0x4000;

#[derive(Clone)]
pub struct Ring {
    ram: Ram,
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    pub indirect: bool,
    added: u16,
    reaped: u16,
    /// `added` when the driver last considered a notification.
    notified: u16,
    next_descriptor: u16,
    next_buffer: u64,
    /// The head and the writable buffers of each outstanding request.
    posted: VecDeque<(u16, Vec<(u64, usize)>)>,
}

impl Ring {
    pub fn new(ram: &Ram, base: u64, size: u16) -> Self {
        ram.write_slice(&[0; BUFFERS as usize], GuestAddress(base)).unwrap();
        Self {
            ram: ram.clone(),
            size,
            descriptors: base,
            available: base + 0x1000,
            // So that `avail_event` is alone on its page.
            used: base + 0x3000 - 4 - 8 * u64::from(size),
            indirect: false,
            added: 0,
            reaped: 0,
            notified: 0,
            next_descriptor: 0,
            next_buffer: BUFFERS,
            posted: VecDeque::new(),
        }
    }

    pub fn in_ram(&self, ram: &Ram) -> Self {
        Self { ram: ram.clone(), ..self.clone() }
    }

    pub fn load(&self, address: u64) -> u16 {
        self.ram.read_obj(GuestAddress(address)).unwrap()
    }

    pub fn store(&self, address: u64, value: u16) {
        self.ram.write_obj(value, GuestAddress(address)).unwrap();
    }

    pub fn place(&mut self, bytes: &[u8]) -> u64 {
        if self.next_buffer + bytes.len() as u64 > RING_SPAN {
            self.next_buffer = BUFFERS;
        }
        let address = self.descriptors + self.next_buffer;
        self.next_buffer += bytes.len() as u64;
        self.ram.write_slice(bytes, GuestAddress(address)).unwrap();
        address
    }

    pub fn describe(&self, index: u16, descriptor: [u8; 16]) {
        let at = GuestAddress(self.descriptors + 16 * u64::from(index));
        self.ram.write_slice(&descriptor, at).unwrap();
    }

    pub fn publish(&mut self, head: u16) {
        self.store(self.available + 4 + 2 * u64::from(self.added % self.size), head);
        self.added = self.added.wrapping_add(1);
        self.store(self.available + 2, self.added);
    }

    pub fn add(&mut self, readable: &[&[u8]], writable: &[usize]) {
        let inputs: Vec<_> =
            readable.iter().map(|bytes| (self.place(bytes), bytes.len())).collect();
        let outputs: Vec<_> =
            writable.iter().map(|&len| (self.place(&vec![0xee; len]), len)).collect();
        let head = self.next_descriptor;
        let count = inputs.len() + outputs.len();
        let first = if self.indirect { 0 } else { head };
        let mut chain = Vec::new();
        for (index, &(address, len)) in inputs.iter().chain(&outputs).enumerate() {
            let next = if index + 1 < count { NEXT } else { 0 };
            let write = if index >= inputs.len() { WRITE } else { 0 };
            let following = (first + index as u16 + 1) % self.size;
            chain.push(descriptor(address, len as u32, next | write, following));
        }
        if self.indirect {
            let table = self.place(chain.as_flattened());
            chain = vec![descriptor(table, 16 * count as u32, INDIRECT, 0)];
        }
        for descriptor in chain {
            self.describe(self.next_descriptor, descriptor);
            self.next_descriptor = (self.next_descriptor + 1) % self.size;
        }
        self.posted.push_back((head, outputs));
        self.publish(head);
    }

    /// Whether the device wants to hear of what was added, by the specification's rules.
    pub fn needs_notify(&mut self, event_idx: bool) -> bool {
        let old = std::mem::replace(&mut self.notified, self.added);
        let new = self.added;
        if !event_idx {
            return old != new && self.load(self.used) == 0;
        }
        let event = self.load(self.used + 4 + 8 * u64::from(self.size));
        new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
    }

    pub fn interrupt_after(&self, index: u16) {
        self.store(self.available + 4 + 2 * u64::from(self.size), index);
    }

    /// The next completed request's used length and writable bytes.
    pub fn reap(&mut self) -> Option<(usize, Vec<u8>)> {
        if self.load(self.used + 2) == self.reaped {
            return None;
        }
        let entry = GuestAddress(self.used + 4 + 8 * u64::from(self.reaped % self.size));
        let [id, len]: [u32; 2] = self.ram.read_obj(entry).unwrap();
        let (head, outputs) = self.posted.pop_front().unwrap();
        assert_eq!(id, u32::from(head));
        self.reaped = self.reaped.wrapping_add(1);
        self.interrupt_after(self.reaped);
        let mut bytes = Vec::new();
        for (address, len) in outputs {
            self.ram.write_all_volatile_to(GuestAddress(address), &mut bytes, len).unwrap();
        }
        Some((len as usize, bytes))
    }
}

pub fn descriptor(address: u64, len: u32, flags: u16, next: u16) -> [u8; 16] {
    let tail = u128::from(len) | u128::from(flags) << 32 | u128::from(next) << 48;
    (u128::from(address) | tail << 64).to_le_bytes()
}

pub const CID: u32 = 3;
pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packet {
    pub guest: u32,
    pub host: u32,
    pub op: u16,
    pub flags: u32,
    pub window: u32,
    pub consumed: u32,
    pub data: Vec<u8>,
}

impl Packet {
    pub fn between(guest: u32, host: u32) -> Self {
        Self { guest, host, window: 256 << 10, ..Self::default() }
    }

    pub fn op(&self, op: u16) -> Self {
        Self { op, ..self.clone() }
    }

    pub fn data(&self, data: &[u8]) -> Self {
        Self { data: data.to_vec(), ..self.op(DATA) }
    }

    pub fn shutdown(&self, flags: u32) -> Self {
        Self { flags, ..self.op(SHUTDOWN) }
    }

    pub fn header(&self) -> Vec<u8> {
        let len = self.data.len() as u32;
        let kind = 1 | u32::from(self.op) << 16;
        let Self { guest, host, flags, window, consumed, .. } = *self;
        let words = [CID, 0, 2, 0, guest, host, len, kind, flags, window, consumed];
        words.map(u32::to_le_bytes).concat()
    }

    pub fn from_host(bytes: &[u8]) -> Self {
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        assert_eq!([word(0), word(1), word(2), word(3)], [2, 0, CID, 0]);
        assert_eq!((word(6) as usize, word(7) as u16), (bytes.len() - 44, 1));
        Self {
            host: word(4),
            guest: word(5),
            op: (word(7) >> 16) as u16,
            flags: word(8),
            window: word(9),
            consumed: word(10),
            data: bytes[44..].to_vec(),
        }
    }
}

pub fn ops(packets: &[Packet]) -> Vec<u16> {
    packets.iter().map(|packet| packet.op).collect()
}

pub fn payload(packets: &[Packet]) -> Vec<u8> {
    packets.iter().flat_map(|packet| packet.data.clone()).collect()
}

/// Bytes in which a lost, repeated or misplaced run shows.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..len as u32).map(|index| (index.wrapping_mul(0x9e37_79b1) >> 24) as u8).collect()
}
