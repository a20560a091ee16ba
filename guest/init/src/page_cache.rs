//! Keeping a file once.
//!
//! A written one is only in the page cache until the kernel needs the room, or a program syncs it. From
//! then on the disk has it, and every snapshot would hold the cached pages as well. So would every
//! sandbox that has read a volume or a mount.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Fewer sectors than this (4 MiB) are not worth reading the rest of the cache again.
const MANY_SECTORS: u64 = 8192;
/// Which of the numbers in a drive's `stat` count the sectors read and written.
const SECTORS_READ: usize = 2;
const SECTORS_WRITTEN: usize = 6;
/// Orders for `drop_caches`.
const STAY_OUT_OF_THE_LOG: &[u8] = b"4";
const DROP_CLEAN_PAGES: &[u8] = b"1";

pub struct PageCache {
    root_statistics: File,
    /// Of the other drives that are in use. To look at the spare ones would cost every call pages.
    other_statistics: Vec<File>,
    /// Polls as urgent, once, after a mount.
    mounts: File,
    drop_caches: File,
    /// As of the last drop.
    sectors: u64,
}

impl PageCache {
    /// Fails on a machine with no disk.
    pub fn open() -> io::Result<Self> {
        let root_statistics = File::open("/sys/block/vda/stat")?;
        let mounts = File::open("/proc/self/mounts")?;
        let drop_caches = File::options().write(true).open("/proc/sys/vm/drop_caches")?;
        drop_caches.write_at(STAY_OUT_OF_THE_LOG, 0)?;
        Ok(Self { root_statistics, other_statistics: Vec::new(), mounts, drop_caches, sectors: 0 })
    }

    /// Drops the cached pages that a disk has too, if many have come about.
    pub fn drop_copies(&mut self) {
        let mounts = &mut [PollFd::new(&self.mounts, PollFlags::PRI)];
        if poll(mounts, Some(&Timespec::default())) == Ok(1) {
            self.other_statistics = open_other_statistics();
        }
        // The root's image is read in place.
        let mut sectors = count(&self.root_statistics, &[SECTORS_WRITTEN]);
        for statistics in &self.other_statistics {
            sectors += count(statistics, &[SECTORS_READ, SECTORS_WRITTEN]);
        }
        if sectors.saturating_sub(self.sectors) >= MANY_SECTORS {
            self.sectors = sectors;
            // If this fails, they merely stay.
            let _ = self.drop_caches.write_at(DROP_CLEAN_PAGES, 0);
        }
    }
}

fn open_other_statistics() -> Vec<File> {
    let drives = ('b'..='z').map(|letter| format!("/sys/block/vd{letter}"));
    drives
        .filter(|drive| fs::read(format!("{drive}/size")).is_ok_and(|size| size != b"0\n"))
        .filter_map(|drive| File::open(format!("{drive}/stat")).ok())
        .collect()
}

/// The sum of these columns.
fn count(statistics: &File, columns: &[usize]) -> u64 {
    let mut bytes = [0; 256];
    let len = statistics.read_at(&mut bytes, 0).unwrap_or(0);
    let text = str::from_utf8(&bytes[..len]).unwrap_or_default();
    let column = |index: &usize| text.split_whitespace().nth(*index)?.parse::<u64>().ok();
    columns.iter().filter_map(column).sum()
}
