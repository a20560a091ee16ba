//! Deltas whose chunks come from a supplier, which may be late or wrong.

use std::fs;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use coppice_snapshot::format::{Container, Delta, Supplier, write_stub};
use coppice_snapshot::{Error, Memory, PageNumber};
use proptest::prelude::*;
use tempfile::TempDir;

use crate::{Update, page, pool, seeded, sparse};

const PAGES: u32 = 160;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Habit {
    Honest,
    /// It has no answer at every other try.
    Late,
    /// Its cached copies are damaged.
    BadCache,
    /// It changes a chunk, and mends that one's CRC.
    Forges,
}

#[derive(Debug)]
struct Registry {
    file: Vec<u8>,
    habit: Habit,
    reads: AtomicUsize,
}

impl Supplier for Registry {
    fn read(&self, origin: &str, range: Range<u64>, afresh: bool) -> Option<Vec<u8>> {
        assert_eq!(origin, "origin");
        let mut chunk = self.file[range.start as usize..range.end as usize].to_vec();
        match self.habit {
            Habit::Late if self.reads.fetch_add(1, Ordering::Relaxed).is_multiple_of(2) => {
                return None;
            }
            Habit::BadCache if !afresh => chunk[0] ^= 1,
            Habit::Forges => {
                let checksum = crc32fast::hash(&chunk);
                // CRC-32's own polynomial.
                chunk
                    .iter_mut()
                    .zip([0x41, 0x06, 0x71, 0xdb, 0x01])
                    .for_each(|(byte, bits)| *byte ^= bits);
                assert_eq!(crc32fast::hash(&chunk), checksum);
            }
            _ => {}
        }
        Some(chunk)
    }

    fn expect(&self, _: &str, ranges: Vec<Range<u64>>) {
        assert!(ranges.iter().all(|range| range.end <= self.file.len() as u64));
    }
}

/// Takes `before` to `after` by way of a stub.
fn through_stub(before: &Memory, after: &Memory, habit: Option<Habit>) -> Result<Memory, Error> {
    let folder = TempDir::new().unwrap();
    let [whole, stub] = ["whole", "stub"].map(|name| folder.path().join(name));
    Container::create(&whole, |writer| after.write_delta(Some(before), writer, 0).map(drop))?;
    write_stub(&Container::open(&whole)?.into(), "origin", &stub)?;
    let registry = |habit| Registry { file: fs::read(&whole).unwrap(), habit, reads: 0.into() };
    let supplier = habit.map(|habit| Arc::new(registry(habit)) as Arc<dyn Supplier>);
    let stub = Arc::new(Container::open(&stub)?.supplied_by(supplier));
    let mut memory = before.clone();
    memory.apply(&Delta::open(&stub, 0, PageNumber(PAGES).offset())?).map(|()| memory)
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn a_stub_gives_the_right_pages_or_none(updates in prop::collection::vec((1..PAGES, 0..3_u32), 0..40)) {
        let before = sparse(PAGES, (0..PAGES).map(|number| (number, 1)), &pool());
        let mut after = before.clone();
        for (number, stamp) in updates.into_iter().chain([(0, 9)]) {
            after.update(PageNumber(number), &page(stamp)).unwrap();
        }
        for habit in [Habit::Honest, Habit::Late, Habit::BadCache] {
            let loaded = through_stub(&before, &after, Some(habit)).unwrap();
            for number in (0..PAGES).map(PageNumber) {
                prop_assert!(loaded.page(number).unwrap() == after.page(number).unwrap(), "{habit:?}");
            }
        }
        for (habit, cause) in [(Some(Habit::Forges), "gives a wrong chunk"), (None, "only in a fleet's registry")] {
            let error = through_stub(&before, &after, habit).err().unwrap();
            prop_assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
