//! The block device.

use std::io;
use std::mem::offset_of;

use virtio_bindings::virtio_blk::*;

use super::queue::{Queue, Request, field};
use crate::limiter::Limiter;
use crate::{Counters, Fault, RateLimit};

const SECTOR: u64 = 512;
/// A request's type, priority and first sector.
const HEADER: usize = 16;

// With the size of the queue, these bound the work of one notification.
const MAX_SEGMENTS: u32 = 128;
const MAX_SEGMENT: u32 = 32 << 10;
const MAX_TRANSFER: usize = (MAX_SEGMENTS * MAX_SEGMENT) as usize;
const MAX_ZERO_SECTORS: u32 = (16 << 20) / SECTOR as u32;

/// Discarding less than a 4 KiB block frees nothing.
const DISCARD_ALIGNMENT_SECTORS: u32 = 8;
/// The most bytes that pass between RAM and the disk at a time.
const CHUNK: usize = 128 << 10;

/// A drive's storage. Offsets and lengths are in bytes, multiples of 512, and within its size.
pub trait Disk: Send {
    /// Its size in bytes. The guest sees only whole sectors.
    fn size(&self) -> u64;
    /// Fills `buf` from `offset`.
    fn read(&mut self, offset: u64, buf: &mut [u8]) -> io::Result<()>;
    /// Writes all of `data` at `offset`.
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()>;
    /// Makes the range read as zeros, and frees it if it can.
    fn zero(&mut self, offset: u64, len: u64) -> io::Result<()>;
    /// Makes the writes so far durable.
    fn flush(&mut self) -> io::Result<()>;
}

/// A block device's configuration.
pub struct Drive<D> {
    /// Its name. The guest sees the first 20 bytes as the serial number.
    pub id: String,
    /// Whether the guest's writes are refused.
    pub read_only: bool,
    /// Whether the guest can ask for a flush.
    pub flush: bool,
    /// How fast it may work.
    pub limit: RateLimit,
    /// Its storage.
    pub disk: D,
}

pub(crate) struct Block<D> {
    drive: Drive<D>,
    pub limiter: Limiter,
    chunk: Vec<u8>,
    /// The driver declined to flush, and so takes every write to be durable.
    writes_through: bool,
}

/// Why a request was not carried out. Only `Broken` stops the device.
enum Refusal {
    Io,
    Unsupported,
    Broken(Fault),
}

impl From<io::Error> for Refusal {
    fn from(_: io::Error) -> Self {
        Self::Io
    }
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self::Broken(fault)
    }
}

impl<D: Disk> Block<D> {
    pub fn new(drive: Drive<D>) -> Self {
        Self { limiter: Limiter::new(drive.limit), drive, chunk: Vec::new(), writes_through: false }
    }

    pub fn id(&self) -> &str {
        &self.drive.id
    }

    pub fn disk(&mut self) -> &mut D {
        &mut self.drive.disk
    }

    pub(super) fn features(&self) -> u64 {
        let access = match self.drive.read_only {
            true => 1 << VIRTIO_BLK_F_RO,
            false => 1 << VIRTIO_BLK_F_DISCARD | 1 << VIRTIO_BLK_F_WRITE_ZEROES,
        };
        let flush = u64::from(self.drive.flush) << VIRTIO_BLK_F_FLUSH;
        1 << VIRTIO_BLK_F_SEG_MAX | 1 << VIRTIO_BLK_F_SIZE_MAX | access | flush
    }

    pub(super) fn config(&self) -> [u8; size_of::<virtio_blk_config>()] {
        type Config = virtio_blk_config;
        let mut config = [0; size_of::<Config>()];
        config[..8].copy_from_slice(&self.sectors().to_le_bytes());
        config[offset_of!(Config, write_zeroes_may_unmap)] = 1;
        for (offset, value) in [
            (offset_of!(Config, size_max), MAX_SEGMENT),
            (offset_of!(Config, seg_max), MAX_SEGMENTS),
            (offset_of!(Config, max_discard_sectors), MAX_ZERO_SECTORS),
            (offset_of!(Config, max_discard_seg), 1),
            (offset_of!(Config, discard_sector_alignment), DISCARD_ALIGNMENT_SECTORS),
            (offset_of!(Config, max_write_zeroes_sectors), MAX_ZERO_SECTORS),
            (offset_of!(Config, max_write_zeroes_seg), 1),
        ] {
            config[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        }
        config
    }

    pub(super) fn start(&mut self, features: u64) {
        self.writes_through = self.drive.flush && features & 1 << VIRTIO_BLK_F_FLUSH == 0;
    }

    pub(super) fn serve(
        &mut self,
        queue: &mut Queue,
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        for _ in 0..queue.waiting()? {
            if !self.limiter.admits() {
                break;
            }
            let written = self.answer(queue.take()?, counters)?;
            queue.complete(written)?;
        }
        Ok(())
    }

    /// Serves one request, and returns how many bytes it wrote to it.
    fn answer(&mut self, request: &Request, counters: &mut Counters) -> Result<usize, Fault> {
        let room = request.writable().checked_sub(1);
        let room = room.ok_or(Fault::Invalid("a request has no room for its status"))?;
        let mut header = [0; HEADER];
        request.read(0, &mut header)?;
        let kind = u32::from_le_bytes(field(&header, 0));
        let sector = u64::from_le_bytes(field(&header, 8));
        let (status, written) = match self.execute(request, kind, sector, room) {
            Ok(written) => (VIRTIO_BLK_S_OK, written),
            Err(Refusal::Io) => (VIRTIO_BLK_S_IOERR, 0),
            Err(Refusal::Unsupported) => (VIRTIO_BLK_S_UNSUPP, 0),
            Err(Refusal::Broken(fault)) => return Err(fault),
        };
        request.write(room, &[status as u8])?;

        let done = status == VIRTIO_BLK_S_OK;
        let (flow, bytes) = match kind {
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_GET_ID => (&mut counters.to_guest, written),
            VIRTIO_BLK_T_OUT if done => (&mut counters.from_guest, request.readable() - HEADER),
            _ => (&mut counters.from_guest, 0),
        };
        match kind {
            _ if !done => flow.errors += 1,
            VIRTIO_BLK_T_FLUSH => counters.flushes += 1,
            _ => flow.count(bytes),
        }
        self.limiter.charge(bytes);
        // The status counts only if no byte before it was left out.
        Ok(written + usize::from(written == room))
    }

    /// `room` is the number of writable bytes before the status.
    fn execute(
        &mut self,
        request: &Request,
        kind: u32,
        sector: u64,
        room: usize,
    ) -> Result<usize, Refusal> {
        match kind {
            VIRTIO_BLK_T_IN => self.transfer(sector, room, |disk, offset, done, chunk| {
                disk.read(offset, chunk)?;
                Ok(request.write(done, chunk)?)
            }),
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES
                if self.drive.read_only =>
            {
                Err(Refusal::Io)
            }
            VIRTIO_BLK_T_OUT => {
                self.transfer(sector, request.readable() - HEADER, |disk, offset, done, chunk| {
                    request.read(HEADER + done, chunk)?;
                    Ok(disk.write(offset, chunk)?)
                })?;
                self.end_write()
            }
            VIRTIO_BLK_T_DISCARD => self.zero(request, 0).map(|_| 0),
            VIRTIO_BLK_T_WRITE_ZEROES => {
                let bytes = self.zero(request, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP)?;
                self.limiter.charge_bytes(bytes);
                self.end_write()
            }
            VIRTIO_BLK_T_FLUSH if self.drive.flush => Ok(self.drive.disk.flush().map(|()| 0)?),
            VIRTIO_BLK_T_GET_ID => {
                let mut id = [0; VIRTIO_BLK_ID_BYTES as usize];
                id.iter_mut().zip(self.drive.id.bytes()).for_each(|(to, from)| *to = from);
                let len = id.len().min(room);
                request.write(0, &id[..len])?;
                Ok(len)
            }
            _ => Err(Refusal::Unsupported),
        }
    }

    fn end_write(&mut self) -> Result<usize, Refusal> {
        if self.writes_through {
            self.drive.disk.flush()?;
        }
        Ok(0)
    }

    /// Moves `len` bytes by calling `each` with every chunk's offsets on the disk and in the data.
    fn transfer(
        &mut self,
        sector: u64,
        len: usize,
        mut each: impl FnMut(&mut D, u64, usize, &mut [u8]) -> Result<(), Refusal>,
    ) -> Result<usize, Refusal> {
        if len > MAX_TRANSFER || !len.is_multiple_of(SECTOR as usize) {
            return Err(Refusal::Io);
        }
        let offset = self.locate(sector, len as u64 / SECTOR)?;
        self.chunk.resize(len.clamp(self.chunk.len(), CHUNK), 0);
        for done in (0..len).step_by(CHUNK) {
            let chunk = &mut self.chunk[..CHUNK.min(len - done)];
            each(&mut self.drive.disk, offset + done as u64, done, chunk)?;
        }
        Ok(len)
    }

    /// Returns how many bytes.
    fn zero(&mut self, request: &Request, known_flags: u32) -> Result<u64, Refusal> {
        let mut range = [0; size_of::<virtio_blk_discard_write_zeroes>()];
        if request.readable() != HEADER + range.len() {
            return Err(Refusal::Io);
        }
        request.read(HEADER, &mut range)?;
        let sector = u64::from_le_bytes(field(&range, 0));
        let count = u32::from_le_bytes(field(&range, 8));
        if u32::from_le_bytes(field(&range, 12)) & !known_flags != 0 {
            return Err(Refusal::Unsupported);
        }
        let offset = self.locate(sector, count.into())?;
        let bytes = u64::from(count) * SECTOR;
        match count {
            0 => Ok(0),
            1..=MAX_ZERO_SECTORS => Ok(self.drive.disk.zero(offset, bytes).map(|()| bytes)?),
            _ => Err(Refusal::Io),
        }
    }

    /// The offset of these sectors, if the disk has them all.
    fn locate(&self, sector: u64, count: u64) -> Result<u64, Refusal> {
        match sector.checked_add(count) {
            Some(end) if end <= self.sectors() => Ok(sector * SECTOR),
            _ => Err(Refusal::Io),
        }
    }

    fn sectors(&self) -> u64 {
        self.drive.disk.size() / SECTOR
    }
}
