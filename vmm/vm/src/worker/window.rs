//! A small ring of shared memory, through which pages pass between the monitor and one worker.
//!
//! Both sides know how many pages come next, and which way. One fills a batch while the other empties
//! another, each on its own core, and the ring stays in their caches.
//!
//! A worker that is taken over can write all of it at any time. So the monitor takes no position or
//! length from it, and the worst that it can do is to choose its own guest's pages.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use coppice_snapshot::linger::linger;
use coppice_snapshot::{LINE, Mapping, PAGE_SIZE, Page, memfd};
use rustix::mm::{Advice, madvise};
use rustix::thread::futex;

use super::wire::Patience;

const BATCH: usize = 16;
const BATCHES: u32 = 4;
/// The counters come first.
const PAGES: usize = 1 + BATCH * BATCHES as usize;
const NAP: futex::Timespec = futex::Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

pub struct Window {
    mapping: Mapping,
    /// How many batches this side has filled or emptied.
    position: u32,
}

/// How many batches have been filled, or emptied.
#[repr(C, align(64))]
struct Counter {
    value: AtomicU32,
    has_sleeper: AtomicU32,
}

const _: () = assert!(align_of::<Counter>() == LINE);

impl Window {
    /// The memory for one.
    pub fn file() -> Result<File, coppice_snapshot::Error> {
        memfd("coppice-window", (PAGES * PAGE_SIZE) as u64)
    }

    /// Maps it. Until they are used, its pages take no memory.
    pub fn map(file: &File) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::writable(file, PAGES)?, position: 0 })
    }

    /// Takes its faults ahead.
    pub fn prefault(&self) {
        let start = self.mapping.page(0).cast();
        // SAFETY: it changes no byte. If it fails, the faults are merely taken later.
        let _ = unsafe { madvise(start, PAGES * PAGE_SIZE, Advice::LinuxPopulateWrite) };
    }

    /// Sends `count` pages. `fill` gets each batch, with its place among them.
    pub fn send(
        &mut self,
        count: usize,
        patience: Patience<'_>,
        mut fill: impl FnMut(Range<usize>, &mut [Page]) -> io::Result<()>,
    ) -> io::Result<()> {
        for range in batches(count) {
            let [filled, emptied] = self.counters();
            emptied.wait(|emptied| self.position.wrapping_sub(emptied) < BATCHES, patience)?;
            // SAFETY: the batch is mapped, and the peer is done with it.
            fill(range.clone(), unsafe { &mut *self.batch(range.len()) })?;
            filled.set(self.position.wrapping_add(1));
            self.position = self.position.wrapping_add(1);
        }
        Ok(())
    }

    /// Receives as many.
    pub fn receive(
        &mut self,
        count: usize,
        patience: Patience<'_>,
        mut take: impl FnMut(Range<usize>, &[Page]),
    ) -> io::Result<()> {
        for range in batches(count) {
            let [filled, emptied] = self.counters();
            filled.wait(|filled| filled != self.position, patience)?;
            // SAFETY: the batch is mapped, and any bytes are a page.
            take(range.clone(), unsafe { &*self.batch(range.len()) });
            emptied.set(self.position.wrapping_add(1));
            self.position = self.position.wrapping_add(1);
        }
        Ok(())
    }

    fn counters(&self) -> &[Counter; 2] {
        // SAFETY: the page is mapped and aligned, and any bytes are counters.
        unsafe { &*self.mapping.page(0).cast() }
    }

    fn batch(&self, len: usize) -> *mut [Page] {
        let first = 1 + self.position % BATCHES * BATCH as u32;
        std::ptr::slice_from_raw_parts_mut(self.mapping.page(first), len)
    }
}

fn batches(count: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(BATCH).map(move |start| start..count.min(start + BATCH))
}

impl Counter {
    fn set(&self, value: u32) {
        self.value.store(value, Ordering::SeqCst);
        if self.has_sleeper.swap(0, Ordering::SeqCst) != 0 {
            let _ = futex::wake(&self.value, futex::Flags::empty(), 1);
        }
    }

    fn wait(&self, is_ready: impl Fn(u32) -> bool, patience: Patience<'_>) -> io::Result<()> {
        linger(|| is_ready(self.value.load(Ordering::SeqCst)).then_some(()));
        loop {
            let value = self.value.load(Ordering::SeqCst);
            if is_ready(value) {
                return Ok(());
            } else if !patience() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.has_sleeper.store(1, Ordering::SeqCst);
            let _ = futex::wait(&self.value, futex::Flags::empty(), value, Some(&NAP));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(transfer: usize, index: usize) -> Page {
        [(transfer * 31 + index) as u8; PAGE_SIZE]
    }

    #[test]
    fn prefaulting_leaves_no_page_out() {
        let file = Window::file().unwrap();
        Window::map(&file).unwrap().prefault();
        let blocks = std::os::unix::fs::MetadataExt::blocks(&file.metadata().unwrap());
        assert!(blocks * 512 >= (PAGES * PAGE_SIZE) as u64, "{blocks}");
    }

    #[test]
    fn pages_arrive_in_order_whatever_their_number_and_direction() {
        let transfers = [(0, 0), (0, 1), (0, 16), (1, 17), (1, 64), (0, 65), (1, 1000), (0, 1000)];
        let file = Window::file().unwrap();
        let sides = [0, 1].map(|side| (side, Window::map(&file).unwrap()));
        std::thread::scope(|scope| {
            for (side, mut window) in sides {
                scope.spawn(move || {
                    for (transfer, (sender, count)) in transfers.into_iter().enumerate() {
                        let wanted = |range: Range<usize>| range.map(move |n| stamp(transfer, n));
                        let fill = |range, pages: &mut [Page]| {
                            pages.iter_mut().zip(wanted(range)).for_each(|(to, from)| *to = from);
                            Ok(())
                        };
                        let check = |range, pages: &[Page]| {
                            assert!(wanted(range).eq(pages.iter().copied()));
                        };
                        match sender == side {
                            true => window.send(count, &mut || true, fill).unwrap(),
                            false => window.receive(count, &mut || true, check).unwrap(),
                        }
                    }
                });
            }
        });
    }
}
