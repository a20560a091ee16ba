//! Placements, carried out by reading the files that a VM would map.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use coppice_snapshot::{Memory, PAGE_SIZE, PageNumber, Placement, Pool, Slabs};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::{Update, page, pool, seeded, sparse};

const PAGES: u32 = 6144;
const MANY: usize = 1000;

/// Every seventh page of its base has contents, and the rest are holes.
fn fresh(salt: u32, pool: &Arc<Pool>) -> Memory {
    sparse(PAGES, (0..PAGES).step_by(7).map(|n| (n, n + salt)), pool)
}

fn fill(memory: &mut Memory, pages: impl Iterator<Item = u32>, stamp: u32) {
    for n in pages {
        memory.update(PageNumber(n), &page(stamp.wrapping_mul(n + 1))).unwrap();
    }
}

fn large(pool: &Arc<Pool>) -> Memory {
    let mut memory = fresh(1, pool);
    fill(&mut memory, 100..2200, 3);
    memory
}

/// The first of these pages that a VM so placed would not have as `memory` has it.
fn first_wrong(
    memory: &Memory,
    Placement { slab, copy }: &Placement,
    pages: impl IntoIterator<Item = u32>,
) -> Option<u32> {
    assert!(copy.is_sorted_by(|a, b| a < b));
    let copy: BTreeSet<_> = copy.iter().map(|page| page.0).collect();
    let mut mapped = [0; PAGE_SIZE];
    pages.into_iter().filter(|n| !copy.contains(n)).find(|&n| {
        let over = slab.as_ref().filter(|slab| slab.runs().iter().any(|run| run.contains(&n)));
        assert_eq!(over.is_some(), slab.as_ref().is_some_and(|l| l.covers(PageNumber(n))));
        let file = over.map_or(memory.base().file(), |slab| slab.file());
        file.read_exact_at(&mut mapped, PageNumber(n).offset()).unwrap();
        mapped != *memory.page(PageNumber(n)).unwrap()
    })
}

#[derive(Clone, Debug)]
enum Step {
    Fill { pages: Range<u32>, stride: usize, stamp: u32 },
    Place { count: usize, room: u64 },
    Clone,
    Drop,
    Trim,
}

fn step() -> impl Strategy<Value = Step> {
    let fill = (0..PAGES, 1..2500_u32, select(&[1, 3, 40][..]), 0..4_u32);
    let place = (select(&[1, MANY][..]), select(&[0, 8 << 20, u64::MAX, u64::MAX][..]));
    prop_oneof![
        4 => fill.prop_map(|(start, len, stride, stamp)| {
            Step::Fill { pages: start..PAGES.min(start + len), stride, stamp }
        }),
        5 => place.prop_map(|(count, room)| Step::Place { count, room }),
        2 => Just(Step::Clone),
        1 => Just(Step::Drop),
        1 => Just(Step::Trim),
    ]
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn base_slab_and_copies_always_make_the_memory(
        steps in prop::collection::vec((any::<Index>(), step()), 10..25),
    ) {
        let pool = pool();
        let slabs = Slabs::default();
        // The second lies over another base, whose slabs must never serve the first.
        let mut live = vec![large(&pool), fresh(2, &pool)];
        fill(&mut live[1], (100..2200).step_by(2), 3);
        let mut placed = vec![slabs.place(&live[0], MANY, u64::MAX).unwrap()];
        prop_assert!(placed[0].slab.is_some());

        for (which, step) in steps {
            let which = which.index(live.len());
            match step {
                Step::Fill { pages, stride, stamp } => {
                    fill(&mut live[which], pages.step_by(stride), stamp);
                }
                Step::Place { count, room } => {
                    let before = slabs.bytes();
                    let placement = slabs.place(&live[which], count, room).unwrap();
                    prop_assert!(slabs.bytes().saturating_sub(before) <= room);
                    prop_assert_eq!(first_wrong(&live[which], &placement, 0..PAGES), None);
                    placed.push(placement);
                }
                Step::Clone => live.push(live[which].clone()),
                Step::Drop if live.len() > 1 => drop(live.swap_remove(which)),
                Step::Drop => {}
                Step::Trim => slabs.trim(),
            }
        }
        drop((live, placed));
        slabs.trim();
        slabs.trim();
        prop_assert_eq!((slabs.bytes(), pool.bytes()), (0, 0));
    }
}

#[test]
fn many_placements_and_a_near_descendant_share_one_slab() {
    let slabs = Slabs::default();
    let memory = large(&pool());
    let first = slabs.place(&memory, MANY, u64::MAX).unwrap();
    assert_eq!((first.copy.len(), slabs.bytes()), (0, 2100 * PAGE_SIZE as u64));

    let mut child = memory.clone();
    fill(&mut child, [150, 5000].into_iter(), 9);
    let second = slabs.place(&child, 1, u64::MAX).unwrap();
    assert_eq!(second.copy, [150, 5000].map(PageNumber));
    assert!(Arc::ptr_eq(&first.slab.unwrap(), &second.slab.unwrap()));
}

#[test]
fn a_slab_never_serves_a_sibling_of_its_source_but_siblings_share_their_parents() {
    let parent = large(&pool());
    let children = [150, 151].map(|page| {
        let mut child = parent.clone();
        fill(&mut child, [page].into_iter(), 9);
        child
    });

    let slabs = Slabs::default();
    let of_first = slabs.place(&children[0], MANY, u64::MAX).unwrap().slab.unwrap();
    for other in [&children[1], &parent] {
        let slab = slabs.place(other, MANY, u64::MAX).unwrap().slab.unwrap();
        assert!(!Arc::ptr_eq(&slab, &of_first));
    }

    let slabs = Slabs::default();
    let one_by_one = [0, 0, 1].map(|n| slabs.place(&children[n], 1, u64::MAX).unwrap());
    let [_, first, second] = one_by_one;
    assert_eq!((first.copy, second.copy), (vec![PageNumber(150)], vec![PageNumber(151)]));
    assert!(Arc::ptr_eq(&first.slab.unwrap(), &second.slab.unwrap()));
}

#[test]
fn a_slab_in_use_does_not_keep_the_pages_of_a_deleted_memory() {
    let pool = pool();
    let slabs = Slabs::default();
    let placement = slabs.place(&large(&pool), MANY, u64::MAX).unwrap();
    slabs.trim();
    slabs.trim();
    assert_eq!((slabs.bytes(), pool.bytes()), (2100 * PAGE_SIZE as u64, 0));
    drop(placement);
    assert_eq!(slabs.bytes(), 0);
}

#[test]
fn a_memory_changed_in_many_far_places_needs_at_most_64_mappings() {
    let clusters = || (0..100).map(|n| n * 2048..n * 2048 + 40);
    let mut memory = sparse(100 * 2048, [], &pool());
    fill(&mut memory, clusters().flatten(), 1);

    let placement = Slabs::default().place(&memory, MANY, u64::MAX).unwrap();
    let runs = placement.slab.as_ref().unwrap().runs();
    assert!(runs.len() <= 64 && runs.is_sorted_by(|a, b| a.end < b.start), "{runs:?}");
    assert_eq!(first_wrong(&memory, &placement, clusters().flatten()), None);
}

#[test]
fn a_slab_takes_no_huge_page_for_a_chunk_that_is_mostly_zeros() {
    let pool = pool();
    let mut memory = sparse(PAGES, [], &pool);
    fill(&mut memory, (0..1024).chain((1024..PAGES).step_by(8)), 3);
    let placement = Slabs::default().place(&memory, MANY, u64::MAX).unwrap();
    assert_eq!(first_wrong(&memory, &placement, 0..PAGES), None);
    let bytes = placement.slab.unwrap().file().metadata().unwrap().blocks() * 512;
    assert_eq!(bytes / PAGE_SIZE as u64, 1024 + u64::from(PAGES - 1024) / 8);
}
