//! Keeping a written file once.
//!
//! It is only in the page cache until the kernel needs the room, or a program syncs it. From then on
//! the disk has it, and every snapshot would hold the cached pages as well.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Fewer sectors than this (4 MiB) are not worth reading the rest of the cache again.
const MANY_SECTORS: u64 = 8192;
/// Which of the numbers in a disk's `stat` counts the sectors written.
const SECTORS_WRITTEN: usize = 6;
/// Orders for `drop_caches`.
const STAY_OUT_OF_THE_LOG: &[u8] = b"4";
const DROP_CLEAN_PAGES: &[u8] = b"1";

pub struct PageCache {
    disk_statistics: File,
    drop_caches: File,
    /// As of the last drop.
    sectors_written: u64,
}

impl PageCache {
    /// Fails on a machine with no disk.
    pub fn open() -> io::Result<Self> {
        let disk_statistics = File::open("/sys/block/vda/stat")?;
        let drop_caches = File::options().write(true).open("/proc/sys/vm/drop_caches")?;
        drop_caches.write_at(STAY_OUT_OF_THE_LOG, 0)?;
        Ok(Self { disk_statistics, drop_caches, sectors_written: 0 })
    }

    /// Drops the cached pages that the disk has too, if it has been given many.
    pub fn drop_written(&mut self) {
        let Some(sectors) = self.count_sectors() else { return };
        if sectors.saturating_sub(self.sectors_written) >= MANY_SECTORS {
            self.sectors_written = sectors;
            // If this fails, they merely stay.
            let _ = self.drop_caches.write_at(DROP_CLEAN_PAGES, 0);
        }
    }

    fn count_sectors(&self) -> Option<u64> {
        let mut text = [0; 256];
        let len = self.disk_statistics.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..len]).ok()?.split_whitespace().nth(SECTORS_WRITTEN)?.parse().ok()
    }
}
