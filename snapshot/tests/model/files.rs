//! Snapshots saved to files and loaded again, whole and damaged.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use coppice_snapshot::file::{self, Paths};
use coppice_snapshot::{Base, Disk, Error, Memory, PAGE_SIZE, PageNumber};
use proptest::prelude::*;
use tempfile::TempDir;

use crate::disk::read;
use crate::{Update, base, page, pattern, pool, seeded, sparse};

const DISK: usize = 9 * PAGE_SIZE + 512;

struct Files {
    state: PathBuf,
    memory: PathBuf,
    folder: TempDir,
}

impl Files {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let [state, memory] = ["state", "memory"].map(|name| folder.path().join(name));
        Self { state, memory, folder }
    }

    fn save(&self, state: &str, memory: &Memory, disks: &[&Disk]) {
        let paths = Paths { state: &self.state, memory: &self.memory };
        file::save(paths, &state, memory, None, disks).unwrap();
    }

    fn memory(&self) -> Memory {
        Memory::new(Base::open(&self.memory).unwrap(), pool()).unwrap()
    }
}

fn disk(len: usize) -> Disk {
    Disk::new(base(&pattern(len, 0)), pool())
}

/// Files whose one disk has a zero block and a stored one.
fn sample() -> Files {
    let files = Files::new();
    let mut disk = disk(DISK);
    disk.zero(0, PAGE_SIZE).unwrap();
    disk.write(DISK as u64 - 4, b"last").unwrap();
    files.save("registers", &sparse(4, [], &pool()), &[&disk]);
    files
}

fn assert_refused_by_name<T>(result: Result<T, Error>, path: &Path, case: impl std::fmt::Debug) {
    let Err(error @ Error::Invalid { .. }) = result else { panic!("{case:?} was not refused") };
    assert!(error.to_string().contains(path.to_str().unwrap()), "{case:?}: {error}");
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn what_is_saved_is_what_is_loaded(
        state in "\\PC{0,40}",
        in_base in prop::collection::vec((0..600_u32, 1..4_u32), 0..20),
        updates in prop::collection::vec((0..600_u32, 1..300_u32, 0..3_u32), 0..6),
        writes in prop::collection::vec((0..2_usize, 0..DISK, 1..9000_usize, any::<bool>()), 0..12),
    ) {
        let files = Files::new();
        let mut memory = sparse(600, in_base, &pool());
        for (start, len, stamp) in updates {
            for n in start..600.min(start + len) {
                memory.update(PageNumber(n), &page(stamp * n)).unwrap();
            }
        }
        let mut disks = [disk(DISK), disk(DISK)];
        for (which, offset, len, zero) in writes {
            let len = len.min(DISK - offset);
            let data = if zero { vec![0; len] } else { pattern(len, 5) };
            disks[which].write(offset as u64, &data).unwrap();
        }
        files.save(&state, &memory, &disks.each_ref());

        let (loaded, overlays) = file::load::<String>(&files.state).unwrap();
        prop_assert_eq!(loaded, state);
        let mut fresh = [disk(DISK), disk(DISK)];
        overlays.apply(&mut fresh.each_mut()).unwrap();
        for (loaded, saved) in fresh.iter().zip(&disks) {
            prop_assert!(read(loaded, 0..DISK) == read(saved, 0..DISK));
        }
        let loaded = files.memory();
        prop_assert_eq!(loaded.base().bytes(), memory.base().bytes());
        prop_assert_eq!((0..600).map(PageNumber).find(|&n| loaded.page(n).unwrap() != memory.page(n).unwrap()), None);
    }
}

#[test]
fn every_bit_flip_and_truncation_of_a_state_file_is_refused_by_name() {
    let files = sample();
    let good = fs::read(&files.state).unwrap();
    let path = files.folder.path().join("damaged");
    let damaged = File::create(&path).unwrap();
    damaged.write_all_at(&good, 0).unwrap();
    assert!(good.len() > PAGE_SIZE && file::load::<String>(&path).is_ok());

    for (at, &byte) in (0..).zip(&good) {
        for bit in 0..8 {
            damaged.write_all_at(&[byte ^ 1 << bit], at).unwrap();
            assert_refused_by_name(file::load::<String>(&path), &path, (at, bit));
        }
        damaged.write_all_at(&[byte], at).unwrap();
    }
    for len in (0..good.len() as u64).chain([good.len() as u64 + 1]).rev() {
        damaged.set_len(len).unwrap();
        assert_refused_by_name(file::load::<String>(&path), &path, len);
    }
}

#[test]
fn a_state_file_that_does_not_fit_its_reader_or_drives_is_refused_by_name() {
    let files = sample();
    let path = &files.state;
    let overlays = || file::load::<String>(&files.state).unwrap().1;
    assert_refused_by_name(file::load::<u64>(path), path, "another kind of state");
    assert_refused_by_name(overlays().apply(&mut []), path, "no drive");
    assert_refused_by_name(overlays().apply(&mut [&mut disk(PAGE_SIZE)]), path, "a short drive");
}

#[test]
fn saving_over_a_mapped_snapshot_leaves_it_unharmed_and_nothing_behind() {
    let files = Files::new();
    files.save("old", &sparse(4, [(2, 1)], &pool()), &[]);
    let old = files.memory();
    let mut new = old.clone();
    new.update(PageNumber(2), &page(2)).unwrap();
    files.save("new", &new, &[]);

    old.base().check().unwrap();
    assert!(*old.page(PageNumber(2)).unwrap() == page(1));
    assert!(*files.memory().page(PageNumber(2)).unwrap() == page(2));
    assert_eq!(file::load::<String>(&files.state).unwrap().0, "new");
    assert_eq!(fs::read_dir(files.folder.path()).unwrap().count(), 2);
}

#[test]
fn a_base_that_has_shrunk_fails_its_check() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(2 * PAGE_SIZE as u64).unwrap();
    let base = Base::open(file.path()).unwrap();
    base.check().unwrap();
    file.as_file().set_len(PAGE_SIZE as u64).unwrap();
    assert!(matches!(base.check(), Err(Error::BaseChanged { path }) if path == file.path()));
}
