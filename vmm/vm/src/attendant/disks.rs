//! The drives that a VM may use. They stay here, and the VM knows each only by an id.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use coppice_devices::Disk;
use coppice_machine::{Drive, DriveConfig};
use parking_lot::Mutex;

use crate::owner::{DiskChange, DiskId, DiskInfo};

/// No request takes this long, unless it waits for the host.
const STALL: Duration = Duration::from_millis(50);
/// More than a block device ever asks for at once.
const MAX_ZEROS: u64 = 16 << 20;

/// The VM can use it for as long as this lives.
pub struct LentDrive {
    pub info: DiskInfo,
    pub drive: Mutex<Drive>,
    read_only: bool,
}

#[derive(Default)]
pub struct Disks {
    lent: Mutex<Vec<Weak<LentDrive>>>,
    last_id: AtomicU64,
    /// When the request that is under way began. A VM makes one at a time.
    busy_since: Mutex<Option<Instant>>,
}

impl Disks {
    pub fn lend(&self, drive: Drive, config: &DriveConfig) -> Arc<LentDrive> {
        let info = DiskInfo { id: DiskId(self.last_id.fetch_add(1, Relaxed)), bytes: drive.size() };
        let new = Arc::new(LentDrive { info, drive: drive.into(), read_only: config.read_only });
        let mut lent = self.lent.lock();
        lent.retain(|old| old.strong_count() > 0);
        lent.push(Arc::downgrade(&new));
        new
    }

    /// Whether a request is waiting for the host.
    pub fn is_stalled(&self) -> bool {
        self.busy_since.lock().is_some_and(|since| since.elapsed() > STALL)
    }

    pub fn read(&self, id: DiskId, offset: u64, buf: &mut [u8]) -> io::Result<()> {
        self.find(id, offset, buf.len() as u64)
            .and_then(|lent| self.timed(|| lent.drive.lock().read(offset, buf)))
    }

    pub fn change(&self, id: DiskId, change: DiskChange<'_>) -> io::Result<()> {
        let lent = match change {
            DiskChange::Write { offset, data } => self.find(id, offset, data.len() as u64),
            DiskChange::Zero { offset, len: len @ ..=MAX_ZEROS } => self.find(id, offset, len),
            DiskChange::Zero { .. } => Err(io::ErrorKind::InvalidInput.into()),
            DiskChange::Flush => self.find(id, 0, 0),
        }?;
        self.timed(|| match change {
            DiskChange::Flush => lent.drive.lock().flush(),
            _ if lent.read_only => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
            DiskChange::Write { offset, data } => lent.drive.lock().write(offset, data),
            DiskChange::Zero { offset, len } => lent.drive.lock().zero(offset, len),
        })
    }

    /// The drive, if it is lent and has these bytes.
    fn find(&self, id: DiskId, offset: u64, len: u64) -> io::Result<Arc<LentDrive>> {
        let lent = self.lent.lock().iter().filter_map(Weak::upgrade).find(|it| it.info.id == id);
        lent.filter(|lent| offset.checked_add(len).is_some_and(|end| end <= lent.info.bytes))
            .ok_or_else(|| io::ErrorKind::InvalidInput.into())
    }

    fn timed(&self, request: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        *self.busy_since.lock() = Some(Instant::now());
        let done = request();
        *self.busy_since.lock() = None;
        done
    }
}

#[cfg(test)]
mod tests {
    use coppice_snapshot::{Base, Pool, memfd};

    use super::*;

    const BYTES: u64 = 1 << 20;

    fn lend(disks: &Disks, read_only: bool) -> Arc<LentDrive> {
        let config = DriveConfig { read_only, ..DriveConfig::default() };
        let base = Base::seal(memfd("test", BYTES).unwrap()).unwrap();
        disks.lend(Drive::over(base, &config, &Pool::new("test", BYTES).unwrap()), &config)
    }

    #[test]
    fn a_vm_can_use_only_what_it_has_been_lent_and_only_as_that_allows() {
        let disks = Disks::default();
        let write = |id, offset| disks.change(id, DiskChange::Write { offset, data: &[1; 512] });
        let writable = lend(&disks, false);
        let read_only = lend(&disks, true);
        let id = writable.info.id;
        assert!(write(id, BYTES - 512).is_ok());
        assert!(write(id, BYTES).is_err() && write(id, u64::MAX).is_err());
        assert!(write(DiskId(9), 0).is_err());
        assert!(write(read_only.info.id, 0).is_err());
        assert!(disks.read(read_only.info.id, 0, &mut [0; 512]).is_ok());
        drop(writable);
        assert!(disks.read(id, 0, &mut [0; 512]).is_err());
    }
}
