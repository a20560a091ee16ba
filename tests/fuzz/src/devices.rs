//! A guest's drivers: registers, virtqueues, and the requests and packets in those.
//!
//! The input is a list of steps, each a byte for its kind, a queue, a length, and that many bytes.

#[path = "../../../devices/src/tests/driver.rs"]
#[allow(dead_code, reason = "the devices' tests use the rest")]
mod driver;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use coppice_devices::layout::{VIRTIO_BASE, VIRTIO_SIZE};
use coppice_devices::{
    BalloonConfig, Config, Devices, Disk, Drive, Error, Interface, Mmds, MmdsConfig, Ram, RateLimit,
};
use coppice_uplink::{Flow, GUEST};
use vm_memory::GuestAddress;

use driver::{CID, Packet, REQUEST, RING_SPAN, Ring};

const DEVICE_ID: u64 = 0x08;
const FEATURES: u64 = 0x10;
const NOTIFY: u64 = 0x50;
const STATUS: u64 = 0x70;
/// Block, entropy, vsock, net and balloon, by id, with the queues of each.
const DEVICES: [(u32, u32); 5] = [(2, 1), (4, 1), (19, 3), (1, 2), (5, 4)];
const METADATA: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);

struct Void;

impl Disk for Void {
    fn size(&self) -> u64 {
        1 << 20
    }

    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.zero(offset, buffer.len() as u64)
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.zero(offset, data.len() as u64)
    }

    fn zero(&mut self, offset: u64, len: u64) -> io::Result<()> {
        assert!(offset + len <= self.size() && (offset | len).is_multiple_of(512));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Machine {
    devices: Devices<Void>,
    /// Each with its device's address, and its number there.
    rings: Vec<(Ring, u64, u32)>,
}

impl Machine {
    fn boot() -> Result<Self, Error> {
        let ram = Ram::from_ranges(&[(GuestAddress(0), 11 * RING_SPAN as usize)]).unwrap();
        let id = String::new();
        let limit = RateLimit::default();
        let mmds = MmdsConfig::default();
        let responder = Some(Box::new(Mmds::new(&mmds, Arc::default())) as _);
        let mut balloon = BalloonConfig::default();
        balloon.statistics_interval_s = 1;
        balloon.free_page_reporting = true;
        let config = Config {
            drives: vec![Drive { id, read_only: false, flush: true, limit, disk: Void }],
            vsock_cid: Some(CID),
            rng: Some(limit),
            interfaces: vec![Interface { responder, ..Interface::default() }],
            balloon: Some((balloon, Arc::new(|_, _| true))),
            ..Config::default()
        };
        let devices = Devices::new(config, ram.clone(), Arc::new(drop))?;
        let mut this = Self { devices, rings: Vec::new() };
        this.devices.resume()?;
        for (id, queues) in DEVICES {
            let mut bases = (0..5).map(|slot| VIRTIO_BASE + slot * VIRTIO_SIZE);
            let base = bases.find(|base| this.read(base + DEVICE_ID) == id).unwrap();
            for half in 0..2 {
                this.write(base + 0x14, half).and(this.write(base + 0x24, half))?;
                let offered = this.read(base + FEATURES);
                this.write(base + 0x20, offered)?;
            }
            for queue in 0..queues {
                let ring = Ring::new(&ram, this.rings.len() as u64 * RING_SPAN, 64);
                let places = [ring.descriptors, ring.available, ring.used].map(|it| it as u32);
                let values = [queue, 64, places[0], places[1], places[2], 1];
                for (register, value) in
                    [0x30, 0x38, 0x80, 0x90, 0xa0, 0x44].into_iter().zip(values)
                {
                    this.write(base + register, value)?;
                }
                this.rings.push((ring, base, queue));
            }
            this.write(base + STATUS, 15)?;
        }
        Ok(this)
    }

    fn read(&mut self, address: u64) -> u32 {
        let mut word = [0; 4];
        self.devices.mmio_read(address, &mut word);
        u32::from_le_bytes(word)
    }

    fn write(&mut self, address: u64, value: u32) -> Result<(), Error> {
        self.devices.mmio_write(address, &value.to_le_bytes())
    }

    fn step(&mut self, kind: u8, ring: u8, bytes: &[u8]) -> Result<(), Error> {
        let (ring, base, queue) = &mut self.rings[usize::from(ring) % 11];
        let base = *base;
        let queue = *queue;
        match (kind % 8, bytes) {
            (0, _) => ring.add(&[bytes], &[]),
            (1, [room, rest @ ..]) => ring.add(&[rest], &[usize::from(*room) * 16 + 1]),
            (2, [room, ..]) => ring.add(&[], &[usize::from(*room) * 16]),
            (3, [head, rest @ ..]) => {
                (0..)
                    .zip(rest.as_chunks().0)
                    .for_each(|(index, entry)| ring.describe(index, *entry));
                ring.publish((*head).into());
            }
            (4, [low, high, ..]) => {
                ring.store(ring.available + 2, u16::from_le_bytes([*low, *high]))
            }
            (5, [register, value @ ..]) => {
                let address = base + 2 * u64::from(*register);
                self.devices.mmio_read(address, &mut [0; 8][..value.len().min(8)]);
                return self.devices.mmio_write(address, &value[..value.len().min(8)]);
            }
            (6, _) => {
                return self
                    .devices
                    .channel_consume(bytes.len())
                    .and(self.devices.channel_send(bytes));
            }
            _ => return self.restore(bytes),
        }
        self.write(base + NOTIFY, queue)
    }

    /// Goes to its own state, with a byte changed for each three of `damage`.
    fn restore(&mut self, damage: &[u8]) -> Result<(), Error> {
        let mut saved = Vec::new();
        ciborium::into_writer(&self.devices.save(), &mut saved).unwrap();
        for &[low, high, byte] in damage.as_chunks().0 {
            let at = usize::from(u16::from_le_bytes([low, high])) % saved.len();
            saved[at] = byte;
        }
        let Ok(state) = ciborium::from_reader(&saved[..]) else { return Ok(()) };
        self.devices.pause();
        self.devices.restore(&state).and(self.devices.resume())
    }
}

pub fn run(mut input: &[u8]) -> bool {
    let mut machine = Machine::boot().unwrap();
    let mut sound = true;
    while let [kind, ring, len, rest @ ..] = input {
        let (bytes, rest) = rest.split_at(rest.len().min((*len).into()));
        sound &= machine.step(*kind, *ring, bytes).is_ok();
        input = rest;
    }
    sound
}

pub fn seeds() -> Vec<Vec<u8>> {
    let step = |kind, ring, bytes: &[u8]| [&[kind, ring, bytes.len() as u8], bytes].concat();
    let link = Packet::between(1000, coppice_protocol::PORT);
    let data = link.data(b"frame");
    let flow = Flow { from: (GUEST, 9).into(), to: (METADATA, 80).into() };
    let segment = |flags, payload: &[u8]| {
        let mut packet = [flow.reset(0).unwrap(), payload.into()].concat();
        packet[3] = packet.len() as u8;
        packet[33] = flags;
        packet[34] = 9;
        step(0, 6, &[&[0; 12 + 12][..], &[8, 0], &packet].concat())
    };
    let seeds = [
        vec![step(1, 0, &[&[32][..], &[0; 16]].concat()), step(2, 1, &[1]), step(7, 0, &[])],
        vec![step(1, 0, &[&[0, 11][..], &[0; 15], &[0; 8], &[8, 0, 0, 0, 0, 0, 0, 0]].concat())],
        vec![
            step(2, 2, &[200]),
            step(0, 3, &link.op(REQUEST).header()),
            step(0, 3, &[data.header(), data.data].concat()),
            step(6, 0, b"reply"),
        ],
        vec![
            step(2, 5, &[200]),
            segment(2, b""),
            step(2, 5, &[200]),
            segment(16, b"GET /a HTTP/1.1\r\n\r\n"),
        ],
        vec![step(0, 7, &[9, 0, 0, 0]), step(0, 9, &[4; 10]), step(2, 10, &[255])],
    ];
    seeds.map(|steps| steps.concat()).into()
}
