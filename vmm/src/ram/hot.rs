//! Choosing the pages to leave writable.
//!
//! The guest's first write to a protected page costs a fault, many times the price of comparing
//! the page. So one that changes in call after call is left unprotected and always counts as dirty,
//! until it has been found unchanged for a while.

use coppice_snapshot::PageNumber;

/// How many intervals a change is remembered. An atomic call spans two, and the first is quiet.
const MEMORY: u8 = 2;
/// An interval that changed more pages than this (64 MiB) is not remembered, which bounds what a
/// later one can be made to compare.
const MOST: usize = 16 << 10;

#[derive(Clone, Copy)]
struct Recent {
    page: PageNumber,
    quiet_for: u8,
    hot: bool,
}

/// The recently changed pages, ascending.
#[derive(Default)]
pub struct Hot(Vec<Recent>);

impl Hot {
    /// Ends an interval in which `changed` pages really changed. Returns the pages to leave
    /// writable. Both are ascending.
    pub fn update(&mut self, changed: &[PageNumber]) -> Vec<PageNumber> {
        let changed = if changed.len() > MOST { &[] } else { changed };
        let mut before = std::mem::take(&mut self.0).into_iter().peekable();
        let aged = |old: Recent| {
            Some(Recent { quiet_for: old.quiet_for + 1, ..old })
                .filter(|new| new.quiet_for < MEMORY)
        };
        for &page in changed {
            while let Some(old) = before.next_if(|old| old.page < page) {
                self.0.extend(aged(old));
            }
            let hot = before.next_if(|old| old.page == page).is_some();
            self.0.push(Recent { page, quiet_for: 0, hot });
        }
        self.0.extend(before.filter_map(aged));
        self.0.iter().filter(|recent| recent.hot).map(|recent| recent.page).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hot_after_each(intervals: &[&[u32]]) -> Vec<Vec<u32>> {
        let mut hot = Hot::default();
        let update = |changed: &&[u32]| {
            let changed: Vec<_> = changed.iter().copied().map(PageNumber).collect();
            hot.update(&changed).into_iter().map(|page| page.0).collect()
        };
        intervals.iter().map(update).collect()
    }

    #[test]
    fn a_page_turns_hot_at_its_second_change_and_cools_when_left_alone() {
        let hot = hot_after_each(&[&[1, 2], &[2, 3], &[], &[]]);
        assert_eq!(hot, [vec![], vec![2], vec![2], vec![]]);
    }

    #[test]
    fn the_quiet_checkpoint_of_an_atomic_call_does_not_cool_a_page() {
        let hot = hot_after_each(&[&[], &[7], &[], &[7], &[], &[7]]);
        assert_eq!(hot[3..], [vec![7], vec![7], vec![7]]);
    }

    #[test]
    fn a_moving_set_never_turns_hot() {
        assert!(hot_after_each(&[&[1], &[2], &[3], &[1]]).iter().all(Vec::is_empty));
    }
}
