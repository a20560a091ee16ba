//! Disks of odd sizes, written and zeroed at any offset.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use coppice_snapshot::{Base, Disk, PAGE_SIZE, PageNumber, Pool, memfd};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::{base, pages_in, pattern, pool, seeded};

const SIZES: &[usize] =
    &[1, 511, PAGE_SIZE, PAGE_SIZE + 1, 5 * PAGE_SIZE + 512, 32 * PAGE_SIZE, 32 * PAGE_SIZE + 7];

/// Some bytes of a disk of any size.
#[derive(Clone, Copy, Debug)]
struct Span {
    start: Index,
    len: usize,
    whole_blocks: bool,
}

impl Span {
    fn within(self, size: usize) -> Range<usize> {
        let unit = if self.whole_blocks { PAGE_SIZE } else { 1 };
        let start = self.start.index(size) / unit * unit;
        start..size.min(start + self.len.next_multiple_of(unit))
    }
}

#[derive(Clone, Debug)]
enum Step {
    Write(Span),
    Zero(Span),
    Read(Span),
    Clone,
    Drop,
}

fn step() -> impl Strategy<Value = Step> {
    let span = || {
        (any::<Index>(), 1..3 * PAGE_SIZE, any::<bool>())
            .prop_map(|(start, len, whole_blocks)| Span { start, len, whole_blocks })
    };
    prop_oneof![
        4 => span().prop_map(Step::Write),
        2 => span().prop_map(Step::Zero),
        2 => span().prop_map(Step::Read),
        2 => Just(Step::Clone),
        1 => Just(Step::Drop),
    ]
}

#[derive(Clone)]
struct Model {
    bytes: Vec<u8>,
    /// The blocks that take room, each with the step that last wrote it.
    stored: BTreeMap<usize, usize>,
}

impl Model {
    fn write(&mut self, range: Range<usize>, data: &[u8], now: usize) {
        self.bytes[range.clone()].copy_from_slice(data);
        for block in range.start / PAGE_SIZE..range.end.div_ceil(PAGE_SIZE) {
            if self.bytes.chunks(PAGE_SIZE).nth(block).unwrap().iter().all(|&byte| byte == 0) {
                self.stored.remove(&block);
            } else {
                self.stored.insert(block, now);
            }
        }
    }
}

pub fn read(disk: &Disk, range: Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0xff; range.len()];
    disk.read(range.start as u64, &mut bytes).unwrap();
    bytes
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn clones_of_a_disk_agree_with_full_copies_and_hold_exactly_the_blocks_they_need(
        size in select(SIZES),
        in_base in prop::option::of(any::<Index>()),
        steps in prop::collection::vec((any::<Index>(), step()), 1..50),
    ) {
        let pool = pool();
        let mut bytes = pattern(in_base.map_or(size, |it| it.index(size + 1)), 0);
        let root = Disk::grown(base(&bytes), size as u64, pool.clone());
        bytes.resize(size, 0);
        let mut live = vec![(root, Model { bytes, stored: BTreeMap::new() })];

        for (now, (which, step)) in steps.into_iter().enumerate() {
            let count = live.len();
            let which = which.index(live.len());
            let (disk, model) = &mut live[which];
            match step {
                Step::Write(span) => {
                    let range = span.within(size);
                    let data = pattern(range.len(), now as u8);
                    disk.write(range.start as u64, &data).unwrap();
                    model.write(range, &data, now);
                }
                Step::Zero(span) => {
                    let range = span.within(size);
                    disk.zero(range.start as u64, range.len()).unwrap();
                    model.write(range.clone(), &vec![0; range.len()], now);
                }
                Step::Read(span) => {
                    prop_assert!(read(disk, span.within(size)) == model.bytes[span.within(size)]);
                }
                Step::Clone => live.push(live[which].clone()),
                Step::Drop if count > 1 => drop(live.swap_remove(which)),
                Step::Drop => {}
            }
            let needed: BTreeSet<_> = live.iter().flat_map(|(_, model)| &model.stored).collect();
            prop_assert_eq!(pages_in(&pool), needed.len());
        }

        for (disk, model) in &live {
            prop_assert!(read(disk, 0..size) == model.bytes);
            for (n, expected) in (0..).zip(model.bytes.chunks(PAGE_SIZE)) {
                let block = disk.block(PageNumber(n)).unwrap();
                let (inside, beyond) = block.split_at(expected.len());
                prop_assert!(inside == expected && beyond.iter().all(|&byte| byte == 0));
            }
            for (other, theirs) in &live {
                let listed = disk.diff(other);
                let pairs = model.bytes.chunks(PAGE_SIZE).zip(theirs.bytes.chunks(PAGE_SIZE));
                for (n, (ours, theirs)) in (0..).zip(pairs) {
                    prop_assert!(ours == theirs || listed.contains(&PageNumber(n)), "block {n}");
                }
            }
        }
        drop(live);
        prop_assert_eq!(pool.bytes(), 0);
    }
}

#[test]
fn a_request_that_passes_the_end_is_refused_whole() {
    let bytes = pattern(PAGE_SIZE + 100, 0);
    let mut disk = Disk::new(base(&bytes), pool());
    for (offset, len) in [(0, bytes.len() + 1), (bytes.len() as u64, 1), (u64::MAX, 2)] {
        assert!(disk.read(offset, &mut vec![0; len]).is_err());
        assert!(disk.write(offset, &vec![7; len]).is_err());
        assert!(disk.zero(offset, len).is_err());
    }
    assert!(read(&disk, 0..bytes.len()) == bytes);
}

#[test]
fn zeros_over_a_huge_disk_are_refused_once_their_index_would_outgrow_the_pool() {
    const STRIDE: u64 = 128 << 10;
    let base = || Base::seal(memfd("test", 1 << 40).unwrap()).unwrap();
    let pool = Pool::new("test", 2 << 20).unwrap();
    for discards in [false, true] {
        let mut disk = Disk::new(base(), pool.clone());
        let mut zero = |offset| match discards {
            true => disk.zero(offset, PAGE_SIZE),
            false => disk.write(offset, &[0; PAGE_SIZE]),
        };
        // Each takes a node of about 300 bytes.
        let done = (0..20_000).take_while(|n| zero(n * STRIDE).is_ok()).count();
        assert!((6000..7000).contains(&done), "{done}");
    }
}
