//! A machine with one of each device, and a guest that drives them.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::driver::{CID, Packet, REQUEST, RESPONSE, RING_SPAN, Ring, ops};
use crate::layout::{VIRTIO_BASE, VIRTIO_SIZE};
use crate::{Config, Devices, Disk, Drive, Error, Ram, RateLimit, State};

// The devices.
pub const BLOCK: usize = 0;
pub const VSOCK: usize = 1;
pub const RNG: usize = 2;
// The rings, and each one's device and queue.
pub const REQUESTS: usize = 0;
pub const RX: usize = 1;
pub const TX: usize = 2;
pub const ENTROPY: usize = 3;
pub const QUEUES: [(usize, u32); 4] = [(BLOCK, 0), (VSOCK, 0), (VSOCK, 1), (RNG, 0)];

pub const RING_SIZE: u16 = 64;
pub const RX_BUFFERS: usize = 16;
pub const HIGH_RAM: u64 = 1 << 32;
/// Not a whole number of sectors.
pub const DISK_SIZE: usize = (1 << 20) + 100;

#[derive(Default)]
pub struct MemoryDisk {
    pub bytes: Vec<u8>,
    pub failing: bool,
    pub flushes: usize,
    /// Runs in the middle of a flush, as another vCPU might.
    pub meanwhile: Option<Box<dyn FnMut() + Send>>,
}

impl MemoryDisk {
    fn range(&mut self, offset: u64, len: usize) -> io::Result<&mut [u8]> {
        assert!(offset.is_multiple_of(512) && len.is_multiple_of(512));
        let range = &mut self.bytes[offset as usize..][..len];
        if self.failing { Err(io::ErrorKind::StorageFull.into()) } else { Ok(range) }
    }
}

impl Disk for MemoryDisk {
    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read(&mut self, offset: u64, buf: &mut [u8]) -> io::Result<()> {
        self.range(offset, buf.len()).map(|range| buf.copy_from_slice(range))
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.range(offset, data.len()).map(|range| range.copy_from_slice(data))
    }

    fn zero(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.range(offset, len as usize).map(|range| range.fill(0))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.flushes += 1;
        self.meanwhile.iter_mut().for_each(|meanwhile| meanwhile());
        self.range(0, 0).map(drop)
    }
}

#[derive(Clone, Default)]
pub struct Console(pub Arc<Mutex<Vec<u8>>>);

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn drive() -> Drive<MemoryDisk> {
    let disk = MemoryDisk { bytes: vec![0; DISK_SIZE], ..MemoryDisk::default() };
    Drive { id: "root".into(), read_only: false, flush: true, limit: RateLimit::default(), disk }
}

pub struct Snapshot {
    pub state: State,
    ram: Vec<Vec<u8>>,
    rings: Vec<Ring>,
}

pub struct Machine {
    pub devices: Devices<MemoryDisk>,
    pub ram: Ram,
    pub rings: Vec<Ring>,
    pub console: Console,
    pub event_idx: bool,
    /// Other features that the driver does not take.
    pub declined: u32,
    /// Whether [`Self::host`] checks the write log, which is slow.
    pub audit: bool,
    pub notifications: usize,
    interrupts: Arc<Mutex<Vec<u32>>>,
}

impl Machine {
    /// Running, with no driver started.
    pub fn with(drive: Drive<MemoryDisk>, event_idx: bool) -> Self {
        let high = (GuestAddress(HIGH_RAM), QUEUES.len() * RING_SPAN as usize);
        let ram = Ram::from_ranges(&[(GuestAddress(0), 1 << 20), high]).unwrap();
        let console = Console::default();
        let config = Config {
            drives: vec![drive],
            vsock_cid: Some(CID),
            rng: Some(RateLimit::default()),
            console: Box::new(console.clone()),
            ..Config::default()
        };
        let interrupts = Arc::new(Mutex::new(Vec::new()));
        let raised = interrupts.clone();
        let interrupt = Arc::new(move |irq| raised.lock().unwrap().push(irq));
        let mut devices = Devices::new(config, ram.clone(), interrupt).unwrap();
        devices.resume().unwrap();
        let rings = (0..QUEUES.len()).map(|ring| new_ring(&ram, ring)).collect();
        Self {
            devices,
            ram,
            rings,
            console,
            event_idx,
            declined: 0,
            audit: false,
            notifications: 0,
            interrupts,
        }
    }

    pub fn new() -> Self {
        Self::with(drive(), true)
    }

    pub fn booted() -> Self {
        Self::new().boot()
    }

    pub fn boot(mut self) -> Self {
        for device in [BLOCK, VSOCK, RNG] {
            self.set_up(device);
            self.driver_ok(device).unwrap();
        }
        // Linux's receive buffers are single descriptors.
        (0..RX_BUFFERS).for_each(|_| self.rings[RX].add(&[], &[44 + 4096]));
        self.notify(RX).unwrap();
        self
    }

    /// Calls the devices, and checks that the write log has every page that this changed.
    pub fn host<T>(&mut self, call: impl FnOnce(&mut Devices<MemoryDisk>) -> T) -> T {
        if !self.audit {
            return call(&mut self.devices);
        }
        self.written();
        let before = self.contents();
        let result = call(&mut self.devices);
        let written = self.written();
        for (region, (old, new)) in before.iter().zip(self.contents()).enumerate() {
            for (page, (old, new)) in old.chunks(4096).zip(new.chunks(4096)).enumerate() {
                assert!(old == new || written.contains(&(region, page)), "{region}: {page}");
            }
        }
        result
    }

    /// Drains the write logs, as regions and pages.
    pub fn written(&self) -> Vec<(usize, usize)> {
        let mut pages = Vec::new();
        for (index, region) in self.ram.iter().enumerate() {
            region.get_mmap().bitmap().drain(|page| pages.push((index, page)));
        }
        pages
    }

    fn contents(&self) -> Vec<Vec<u8>> {
        let regions = self.ram.iter().map(|region| {
            let mut bytes = vec![0; region.len() as usize];
            self.ram.read_slice(&mut bytes, region.start_addr()).unwrap();
            bytes
        });
        regions.collect()
    }

    pub fn interrupts(&self) -> Vec<u32> {
        std::mem::take(&mut self.interrupts.lock().unwrap())
    }

    pub fn disk(&mut self) -> &mut MemoryDisk {
        self.devices.disks().next().unwrap()
    }

    pub fn read(&mut self, device: usize, register: u32) -> u32 {
        let mut word = [0xee; 4];
        self.devices.mmio_read(address(device, register), &mut word);
        u32::from_le_bytes(word)
    }

    pub fn try_write(&mut self, device: usize, register: u32, value: u32) -> Result<(), Error> {
        self.host(|devices| devices.mmio_write(address(device, register), &value.to_le_bytes()))
    }

    pub fn write(&mut self, device: usize, register: u32, value: u32) {
        self.try_write(device, register, value).unwrap();
    }

    /// All that a driver does before `DRIVER_OK`.
    pub fn set_up(&mut self, device: usize) {
        self.write(device, VIRTIO_MMIO_STATUS, 0);
        self.write(device, VIRTIO_MMIO_STATUS, 3);
        for (half, unwanted) in [(0, u32::from(!self.event_idx) << 29 | self.declined), (1, 0)] {
            self.write(device, VIRTIO_MMIO_DEVICE_FEATURES_SEL, half);
            let offered = self.read(device, VIRTIO_MMIO_DEVICE_FEATURES);
            self.write(device, VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
            self.write(device, VIRTIO_MMIO_DRIVER_FEATURES, offered & !unwanted);
        }
        self.write(device, VIRTIO_MMIO_STATUS, 11);
        for index in (0..QUEUES.len()).filter(|&index| QUEUES[index].0 == device) {
            let ring = new_ring(&self.ram, index);
            self.write(device, VIRTIO_MMIO_QUEUE_SEL, QUEUES[index].1);
            self.write(device, VIRTIO_MMIO_QUEUE_NUM, ring.size.into());
            for (low, address) in [
                (VIRTIO_MMIO_QUEUE_DESC_LOW, ring.descriptors),
                (VIRTIO_MMIO_QUEUE_AVAIL_LOW, ring.available),
                (VIRTIO_MMIO_QUEUE_USED_LOW, ring.used),
            ] {
                self.write(device, low, address as u32);
                self.write(device, low + 4, (address >> 32) as u32);
            }
            self.write(device, VIRTIO_MMIO_QUEUE_READY, 1);
            self.rings[index] = ring;
        }
    }

    pub fn driver_ok(&mut self, device: usize) -> Result<(), Error> {
        self.try_write(device, VIRTIO_MMIO_STATUS, 15)
    }

    /// Notifies the device only if it has asked for that, so a lost wake-up fails the test.
    pub fn notify(&mut self, ring: usize) -> Result<(), Error> {
        if !self.rings[ring].needs_notify(self.event_idx) {
            return Ok(());
        }
        self.notifications += 1;
        self.try_write(QUEUES[ring].0, VIRTIO_MMIO_QUEUE_NOTIFY, QUEUES[ring].1)
    }

    pub fn call(
        &mut self,
        ring: usize,
        readable: &[&[u8]],
        writable: &[usize],
    ) -> (usize, Vec<u8>) {
        self.rings[ring].add(readable, writable);
        self.notify(ring).unwrap();
        self.rings[ring].reap().unwrap()
    }

    pub fn send(&mut self, packet: &Packet) {
        assert_eq!(self.call(TX, &[&packet.header(), &packet.data], &[]).0, 0);
    }

    /// Takes packets and replaces their buffers, until no more come.
    pub fn receive(&mut self) -> Vec<Packet> {
        let mut packets = Vec::new();
        while let Some((len, bytes)) = self.rings[RX].reap() {
            packets.push(Packet::from_host(&bytes[..len]));
            self.rings[RX].add(&[], &[bytes.len()]);
            self.notify(RX).unwrap();
        }
        packets
    }

    pub fn connect(&mut self, guest: u32, host: u32) -> Packet {
        let link = Packet::between(guest, host);
        self.send(&link.op(REQUEST));
        assert_eq!(ops(&self.receive()), [RESPONSE]);
        link
    }

    /// The state goes through CBOR, as a stored snapshot's does.
    pub fn snapshot(&self) -> Snapshot {
        let mut bytes = Vec::new();
        ciborium::into_writer(&self.devices.save(), &mut bytes).unwrap();
        let state = ciborium::from_reader(&bytes[..]).unwrap();
        Snapshot { state, ram: self.contents(), rings: self.rings.clone() }
    }

    /// Leaves the devices paused.
    pub fn load(&mut self, snapshot: &Snapshot) {
        self.devices.pause();
        for (region, bytes) in self.ram.iter().zip(&snapshot.ram) {
            self.ram.write_slice(bytes, region.start_addr()).unwrap();
        }
        self.rings = snapshot.rings.iter().map(|ring| ring.in_ram(&self.ram)).collect();
        self.interrupts();
        self.written();
        self.devices.restore(&snapshot.state).unwrap();
        assert_eq!((self.interrupts(), self.written()), (vec![], vec![]));
        assert_eq!(self.devices.save(), snapshot.state);
    }

    pub fn restore(&mut self, snapshot: &Snapshot) {
        self.load(snapshot);
        self.host(Devices::resume).unwrap();
    }
}

fn new_ring(ram: &Ram, index: usize) -> Ring {
    Ring::new(ram, HIGH_RAM + index as u64 * RING_SPAN, RING_SIZE)
}

fn address(device: usize, register: u32) -> u64 {
    VIRTIO_BASE + device as u64 * VIRTIO_SIZE + u64::from(register)
}
