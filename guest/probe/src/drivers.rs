//! The first drive and the entropy device. Each is brought up by its first use, so that a
//! checkpoint can fall on either side of that.

use crate::virtio::{DESCRIPTORS, Device, Kind, NEXT, QUEUE_BYTES, Queue, Shared, WRITE};

const SECTOR: u64 = 512;
const REQUEST: u64 = QUEUE_BYTES;
const STATUS: u64 = REQUEST + 16;
const OUTPUT: u64 = 1024;

static DISK: Shared = Shared::new();
static RNG: Shared = Shared::new();
/// Only devices write here, so KVM's dirty log never has this page: the monitor must track it.
static INPUT: Shared = Shared::new();

type Result<T> = core::result::Result<T, &'static str>;

#[derive(Default)]
pub struct Drivers {
    disk: Option<Queue>,
    rng: Option<Queue>,
}

impl Drivers {
    /// Fills a sector with copies of `value`.
    pub fn write_sector(&mut self, sector: u64, value: u64) -> Result<()> {
        (0..SECTOR / 8).for_each(|word| DISK.set(OUTPUT + 8 * word, value));
        self.transfer(1, sector, DISK.address(OUTPUT), 0)
    }

    /// A sector's first word.
    pub fn read_sector(&mut self, sector: u64) -> Result<u64> {
        self.transfer(0, sector, INPUT.address(0), WRITE)?;
        Ok(last_input())
    }

    pub fn random(&mut self) -> Result<u64> {
        let queue = self.rng()?;
        queue.describe(0, INPUT.address(0), 8, WRITE, 0);
        queue.run();
        Ok(last_input())
    }

    pub fn reset(&mut self) {
        for queue in [self.disk.take(), self.rng.take()].into_iter().flatten() {
            queue.device.reset();
        }
    }

    /// Hands the entropy device, or failing that the drive, a queue that breaks the rules.
    pub fn break_queue(&mut self, how: &str) -> Result<()> {
        let queue = if self.rng().is_ok() { self.rng()? } else { self.disk()? };
        let (address, flags, offers) = match how {
            "index" => (INPUT.address(0), WRITE, 2 * DESCRIPTORS),
            "loop" => (INPUT.address(0), WRITE | NEXT, 1),
            "outside" => (1 << 60, WRITE, 1),
            _ => return Err("break takes index, loop or outside"),
        };
        queue.describe(0, address, 8, flags, 0);
        (0..offers).for_each(|_| queue.offer(0));
        queue.notify();
        Ok(())
    }

    fn transfer(&mut self, kind: u64, sector: u64, data: u64, flags: u16) -> Result<()> {
        let queue = self.disk()?;
        DISK.set(REQUEST, kind);
        DISK.set(REQUEST + 8, sector);
        DISK.set(STATUS, u8::MAX);
        queue.describe(0, DISK.address(REQUEST), 16, NEXT, 1);
        queue.describe(1, data, SECTOR as u32, flags | NEXT, 2);
        queue.describe(2, DISK.address(STATUS), 1, WRITE, 0);
        queue.run();
        match DISK.get::<u8>(STATUS) {
            0 => Ok(()),
            _ => Err("the drive refused the request"),
        }
    }

    fn disk(&mut self) -> Result<&mut Queue> {
        started(&mut self.disk, Kind::Block, &DISK).ok_or("no drive")
    }

    fn rng(&mut self) -> Result<&mut Queue> {
        started(&mut self.rng, Kind::Rng, &RNG).ok_or("no entropy device")
    }
}

/// The first word of what a device last wrote.
pub fn last_input() -> u64 {
    INPUT.get(0)
}

fn started<'a>(
    slot: &'a mut Option<Queue>,
    kind: Kind,
    page: &'static Shared,
) -> Option<&'a mut Queue> {
    if slot.is_none() {
        let [queue] = Device::find(kind)?.start(page);
        *slot = Some(queue);
    }
    slot.as_mut()
}
