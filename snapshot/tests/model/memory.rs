//! Memories that are cloned, written and dropped at random.

use std::collections::BTreeSet;

use coppice_snapshot::{Error, Memory, PAGE_SIZE, PageNumber, Pool};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::{Update, base, page, pages_in, pool, seeded, sparse};

/// On both sides of each size at which the index gains a level.
const SIZES: &[u32] = &[1, 2, 32, 33, 1024, 1025, 32_768, 32_769, 1 << 20, (1 << 20) + 1];

#[derive(Clone, Debug)]
enum Step {
    Write(Index, u32),
    Clone,
    Drop,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => (any::<Index>(), 0..4_u32).prop_map(|(at, stamp)| Step::Write(at, stamp)),
        2 => Just(Step::Clone),
        1 => Just(Step::Drop),
    ]
}

/// A page's contents, and the step that wrote them unless they are the base's.
#[derive(Clone, Copy, PartialEq)]
struct Cell {
    stamp: u32,
    written: Option<usize>,
}

/// The pages to use: both ends, and those that an index would confuse if it lost a digit.
fn places(size: u32) -> Vec<u32> {
    let edges = (0..=4).map(|level| 1 << (5 * level)).flat_map(|edge| [edge - 1, edge, edge + 1]);
    let places: BTreeSet<_> = edges.chain([size / 2, size - 1]).filter(|&n| n < size).collect();
    places.into_iter().collect()
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn clones_of_a_memory_agree_with_full_copies_and_hold_exactly_the_pages_they_need(
        size in select(SIZES),
        steps in prop::collection::vec((any::<Index>(), step()), 1..60),
    ) {
        let pool = pool();
        let places = places(size);
        let root = sparse(size, places.iter().map(|&n| (n, n % 3)), &pool);
        let cells: Vec<_> = places.iter().map(|n| Cell { stamp: n % 3, written: None }).collect();
        let mut live = vec![(root, cells)];

        for (now, (which, step)) in steps.into_iter().enumerate() {
            let which = which.index(live.len());
            match step {
                Step::Write(at, stamp) => {
                    let at = at.index(places.len());
                    let (memory, cells) = &mut live[which];
                    let changed = memory.update(PageNumber(places[at]), &page(stamp)).unwrap();
                    prop_assert_eq!(changed, cells[at].stamp != stamp);
                    if changed {
                        cells[at] = Cell { stamp, written: Some(now) };
                    }
                }
                Step::Clone => live.push(live[which].clone()),
                Step::Drop if live.len() > 1 => drop(live.swap_remove(which)),
                Step::Drop => {}
            }
            let cells = live.iter().flat_map(|(_, cells)| cells).filter(|cell| cell.stamp != 0);
            let needed: BTreeSet<_> = cells.filter_map(|cell| cell.written).collect();
            prop_assert_eq!(pages_in(&pool), needed.len());
        }

        for (memory, cells) in &live {
            for (&n, cell) in places.iter().zip(cells) {
                prop_assert!(*memory.page(PageNumber(n)).unwrap() == page(cell.stamp), "page {n}");
                prop_assert_eq!(memory.is_base(PageNumber(n)), cell.written.is_none());
            }
            for (other, theirs) in &live {
                let listed = memory.diff(other);
                prop_assert!(listed.is_sorted_by(|a, b| a < b));
                prop_assert!(listed.iter().all(|page| places.contains(&page.0)));
                for (&n, (ours, theirs)) in places.iter().zip(cells.iter().zip(theirs)) {
                    let listed = listed.contains(&PageNumber(n));
                    prop_assert!(listed || ours.stamp == theirs.stamp, "page {n} is missed");
                    prop_assert!(!listed || ours != theirs, "page {n} is shared");
                }
            }
        }
        drop(live);
        prop_assert_eq!(pool.bytes(), 0);
    }
}

#[test]
fn a_write_that_the_pool_has_no_room_for_changes_nothing() {
    let pool = Pool::new("test", 2 * PAGE_SIZE as u64).unwrap();
    let mut memory = sparse(64, [], &pool);
    memory.update(PageNumber(0), &page(1)).unwrap();
    memory.update(PageNumber(40), &page(2)).unwrap();
    let before = memory.clone();

    for n in [0, 63] {
        assert!(matches!(memory.update(PageNumber(n), &page(3)), Err(Error::Full { .. })));
    }
    assert_eq!(memory.diff(&before), []);
    assert!(*memory.page(PageNumber(0)).unwrap() == page(1));
    assert_eq!(pages_in(&pool), 2);
}

#[test]
fn trimming_the_pool_harms_no_page_that_is_needed_or_stored_later() {
    let pool = pool();
    let mut kept = sparse(200, [], &pool);
    let mut dropped = sparse(200, [], &pool);
    for n in 0..100 {
        kept.update(PageNumber(n), &page(n + 1)).unwrap();
        dropped.update(PageNumber(n), &page(u32::MAX)).unwrap();
    }
    drop(dropped);
    pool.trim();
    pool.trim();
    for n in 100..200 {
        kept.update(PageNumber(n), &page(n + 1)).unwrap();
    }
    pool.trim();
    assert!((0..200).all(|n| *kept.page(PageNumber(n)).unwrap() == page(n + 1)));
}

#[test]
fn a_base_that_is_not_whole_pages_is_refused() {
    for len in [0, 1, PAGE_SIZE + 1] {
        assert!(matches!(Memory::new(base(&vec![1; len]), pool()), Err(Error::Invalid { .. })));
    }
}
