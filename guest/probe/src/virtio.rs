//! Virtio over MMIO, with split queues, in the window where Coppice puts its devices.

use core::cell::UnsafeCell;
use core::ops::Add;
use core::sync::atomic::{Ordering, fence};

use crate::cpu::{load, set_register, store};

/// The first device's first register, which reads as [`MAGIC`].
pub const BASE: u64 = 0xd000_0000;
pub const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const STRIDE: u64 = 0x1000;
const FIRST_IRQ: u32 = 5;
const SLOTS: u32 = 18;

const DEVICE_ID: u64 = 0x08;
const DRIVER_FEATURES: u64 = 0x20;
const DRIVER_FEATURES_SELECT: u64 = 0x24;
const QUEUE_SELECT: u64 = 0x30;
const QUEUE_SIZE: u64 = 0x38;
const QUEUE_READY: u64 = 0x44;
const QUEUE_NOTIFY: u64 = 0x50;
const STATUS: u64 = 0x70;
const QUEUE_DESCRIPTORS: u64 = 0x80;
const QUEUE_AVAILABLE: u64 = 0x90;
const QUEUE_USED: u64 = 0xa0;
const CONFIG: u64 = 0x100;

/// Descriptors in every queue.
pub const DESCRIPTORS: u16 = 8;
/// The bytes of one queue: descriptors, then the two rings.
pub const QUEUE_BYTES: u64 = 256;
const AVAILABLE: u64 = 128;
const USED: u64 = 160;

/// The descriptor's chain goes on.
pub const NEXT: u16 = 1;
/// The device writes the descriptor's buffer.
pub const WRITE: u16 = 2;

/// A page that is shared with a device, and so only ever reached by address.
#[repr(align(4096))]
pub struct Shared(UnsafeCell<[u8; 4096]>);

// SAFETY: one CPU runs, and no reference to the contents is ever made.
unsafe impl Sync for Shared {}

impl Shared {
    pub const fn new() -> Self {
        Self(UnsafeCell::new([0; 4096]))
    }

    pub fn address(&self, offset: u64) -> u64 {
        assert!(offset < 4096);
        self.0.get() as u64 + offset
    }

    pub fn set<T>(&self, offset: u64, value: T) {
        assert!(offset.is_multiple_of(size_of::<T>() as u64));
        // SAFETY: aligned, and inside the cell.
        unsafe { store(self.address(offset), value) }
    }

    pub fn get<T: Copy + Add + Into<u64>>(&self, offset: u64) -> T {
        load(self.address(offset))
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        (offset..).zip(bytes).for_each(|(at, &b)| self.set(at, b));
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    Block = 2,
    Rng = 4,
    Vsock = 19,
}

#[derive(Clone, Copy)]
pub struct Device {
    base: u64,
    pub irq: u32,
}

impl Device {
    /// The first device of that kind.
    pub fn find(kind: Kind) -> Option<Self> {
        Self::with_id(kind as u32)
    }

    pub fn with_id(id: u32) -> Option<Self> {
        let slots = (0..SLOTS)
            .map(|slot| Self { base: BASE + u64::from(slot) * STRIDE, irq: FIRST_IRQ + slot });
        slots
            .take_while(|device| load::<u32>(device.base) == MAGIC)
            .find(|device| load::<u32>(device.base + DEVICE_ID) == id)
    }

    pub fn config(self) -> u32 {
        self.get(CONFIG)
    }

    pub fn get(self, register: u64) -> u32 {
        load(self.base + ((register % STRIDE) & !3))
    }

    pub fn reset(self) {
        self.set(STATUS, 0);
    }

    /// Resets the device and brings it up, with its queues at the start of `page`.
    pub fn start<const N: usize>(self, page: &'static Shared) -> [Queue; N] {
        self.negotiate(0);
        let queues = core::array::from_fn(|index| Queue::new(self, index as u32, page));
        self.go();
        queues
    }

    /// Resets it, and takes these of the first 32 features, and version 1.
    pub fn negotiate(self, features: u32) {
        // Reset, acknowledged, driver found.
        for status in [0, 1, 3] {
            self.set(STATUS, status);
        }
        for (half, bits) in [(0, features), (1, 1)] {
            self.set(DRIVER_FEATURES_SELECT, half);
            self.set(DRIVER_FEATURES, bits);
        }
        self.set(STATUS, 0xb);
    }

    pub fn go(self) {
        self.set(STATUS, 0xf);
    }

    fn set(self, register: u64, value: u32) {
        set_register(self.base + register, value);
    }
}

pub struct Queue {
    pub device: Device,
    index: u32,
    page: &'static Shared,
    start: u64,
    offered: u16,
    taken: u16,
}

impl Queue {
    pub fn new(device: Device, index: u32, page: &'static Shared) -> Self {
        let start = u64::from(index) * QUEUE_BYTES;
        page.write(start, &[0; QUEUE_BYTES as usize]);
        device.set(QUEUE_SELECT, index);
        device.set(QUEUE_SIZE, DESCRIPTORS.into());
        for (register, offset) in
            [(QUEUE_DESCRIPTORS, 0), (QUEUE_AVAILABLE, AVAILABLE), (QUEUE_USED, USED)]
        {
            device.set(register, page.address(start + offset) as u32);
            device.set(register + 4, 0);
        }
        device.set(QUEUE_READY, 1);
        let offered = 0;
        let taken = 0;
        Self { device, index, page, start, offered, taken }
    }

    /// Asks the device not to interrupt for this queue.
    pub fn silence(&self) {
        self.page.set(self.start + AVAILABLE, 1u16);
    }

    pub fn describe(&self, descriptor: u16, address: u64, len: u32, flags: u16, next: u16) {
        let at = self.start + 16 * u64::from(descriptor);
        self.page.set(at, address);
        self.page.set(at + 8, len);
        self.page.set(at + 12, flags);
        self.page.set(at + 14, next);
    }

    /// Makes the chain that starts at `head` available.
    pub fn offer(&mut self, head: u16) {
        let ring = self.start + AVAILABLE;
        let slot = u64::from(self.offered % DESCRIPTORS);
        self.page.set(ring + 4 + 2 * slot, head);
        self.offered = self.offered.wrapping_add(1);
        self.page.set(ring + 2, self.offered);
    }

    pub fn notify(&self) {
        fence(Ordering::SeqCst);
        self.device.set(QUEUE_NOTIFY, self.index);
    }

    /// How many chains the device has been done with.
    pub fn used(&self) -> u16 {
        self.page.get(self.start + USED + 2)
    }

    /// The head of the next chain that the device is done with.
    pub fn take(&mut self) -> Option<u16> {
        let ring = self.start + USED;
        if self.used() == self.taken {
            return None;
        }
        let slot = u64::from(self.taken % DESCRIPTORS);
        self.taken = self.taken.wrapping_add(1);
        Some(self.page.get(ring + 4 + 8 * slot))
    }

    /// Submits the chain at descriptor 0 and waits for it, which is no wait under Coppice.
    pub fn run(&mut self) {
        self.offer(0);
        self.notify();
        while self.take().is_none() {
            core::hint::spin_loop();
        }
    }
}
