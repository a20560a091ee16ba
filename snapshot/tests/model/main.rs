//! The crate's public surface, against models that keep a full copy of everything.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail as the test does")]

mod disk;
mod files;
mod memory;
mod slabs;
mod stubs;
mod tree;

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use coppice_snapshot::{Base, Error, Memory, PAGE_SIZE, Page, PageNumber, Pool, memfd};
use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn pool() -> Arc<Pool> {
    Pool::new("test", 1 << 30).unwrap()
}

fn pages_in(pool: &Pool) -> usize {
    pool.bytes() as usize / PAGE_SIZE
}

/// A page that is zero only for the stamp 0, and differs from others only in its last bytes.
fn page(stamp: u32) -> Page {
    let mut page = [0; PAGE_SIZE];
    page[PAGE_SIZE - 4..].copy_from_slice(&stamp.to_le_bytes());
    page
}

/// Bytes that are never zero, and in which a shift shows.
fn pattern(len: usize, salt: u8) -> Vec<u8> {
    (0..len).map(|n| ((n + usize::from(salt)) % 251) as u8 + 1).collect()
}

fn base(contents: &[u8]) -> Base {
    let file = memfd("base", contents.len() as u64).unwrap();
    file.write_all_at(contents, 0).unwrap();
    Base::seal(file).unwrap()
}

/// A memory whose base is holes, but for these pairs of page and stamp.
fn sparse(pages: u32, stamps: impl IntoIterator<Item = (u32, u32)>, pool: &Arc<Pool>) -> Memory {
    let file = memfd("base", PageNumber(pages).offset()).unwrap();
    for (number, stamp) in stamps {
        file.write_all_at(&page(stamp), PageNumber(number).offset()).unwrap();
    }
    Memory::new(Base::seal(file).unwrap(), pool.clone()).unwrap()
}

/// A page changed as a checkpoint changes it.
trait Update {
    /// Returns whether it differed.
    fn update(&mut self, page: PageNumber, contents: &Page) -> Result<bool, Error>;
}

impl Update for Memory {
    fn update(&mut self, page: PageNumber, contents: &Page) -> Result<bool, Error> {
        let before = self.clone();
        let changed = self.page(page)? != contents;
        if changed {
            self.insert([page].into_iter().zip(before.pool().keep(&[contents])?));
        }
        Ok(changed)
    }
}
