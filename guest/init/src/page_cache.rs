//! Keeping a file once.
//!
//! A written one is only in the page cache until the kernel needs the room, or a program syncs it. From
//! then on the disk has it, and every snapshot would hold the cached pages as well. So would every
//! sandbox that has read a volume or a mount.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Fewer sectors than this (4 MiB) are not worth reading the rest of the cache again.
const MANY_SECTORS: u64 = 8192;
/// Which of the words in a line of `diskstats` are the name, and the sectors read and written.
const NAME: usize = 2;
const SECTORS_READ: usize = 5;
const SECTORS_WRITTEN: usize = 9;
/// Orders for `drop_caches`.
const STAY_OUT_OF_THE_LOG: &[u8] = b"4";
const DROP_CLEAN_PAGES: &[u8] = b"1";

pub struct PageCache {
    disk_statistics: File,
    drop_caches: File,
    /// As of the last drop.
    sectors: u64,
}

impl PageCache {
    pub fn open() -> io::Result<Self> {
        let disk_statistics = File::open("/proc/diskstats")?;
        let drop_caches = File::options().write(true).open("/proc/sys/vm/drop_caches")?;
        drop_caches.write_at(STAY_OUT_OF_THE_LOG, 0)?;
        Ok(Self { disk_statistics, drop_caches, sectors: 0 })
    }

    /// Drops the cached pages that a disk has too, if many have come about.
    pub fn drop_copies(&mut self) {
        let Some(sectors) = self.count_sectors() else { return };
        if sectors.saturating_sub(self.sectors) >= MANY_SECTORS {
            self.sectors = sectors;
            // If this fails, they merely stay.
            let _ = self.drop_caches.write_at(DROP_CLEAN_PAGES, 0);
        }
    }

    /// Those written to any drive, and those read from any but the root, whose image is read in place.
    fn count_sectors(&self) -> Option<u64> {
        let mut text = [0; 2048];
        let len = self.disk_statistics.read_at(&mut text, 0).ok()?;
        let of_line = |line: &str| {
            let word = |index| line.split_whitespace().nth(index);
            let count = |index| word(index)?.parse::<u64>().ok();
            match word(NAME)?.strip_prefix("vd")? {
                "a" => count(SECTORS_WRITTEN),
                _ => Some(count(SECTORS_WRITTEN)? + count(SECTORS_READ)?),
            }
        };
        Some(str::from_utf8(&text[..len]).ok()?.lines().filter_map(of_line).sum())
    }
}
