//! Choosing the pages to leave writable.
//!
//! The guest's first write to a protected page costs a fault, many times the price of comparing
//! the page. So one that is dirty again soon after it changed is left unprotected, and counts as
//! dirty until it has been found unchanged for a while.

use coppice_snapshot::PageNumber;

/// How many intervals a change is remembered. An atomic call spans two, and the first is quiet.
const MEMORY: usize = 2;
/// An interval that changed more pages than this (64 MiB) is not remembered, which bounds what a
/// later one can be made to compare.
const MOST: usize = 16 << 10;

/// The pages that really changed in each of the last intervals.
#[derive(Default)]
pub struct Hot([Vec<PageNumber>; MEMORY]);

impl Hot {
    /// The pages to leave writable if they are dirty now. They are known before any is compared,
    /// so the others can be protected meanwhile.
    pub fn pages(&self) -> impl Iterator<Item = PageNumber> {
        self.0.iter().flatten().copied()
    }

    pub fn end_interval(&mut self, changed: Vec<PageNumber>) {
        self.0.rotate_right(1);
        self.0[0] = if changed.len() > MOST { Vec::new() } else { changed };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Follows one page, which changes in the intervals that are true.
    fn writable_after_each<const N: usize>(changes: [bool; N]) -> [bool; N] {
        let mut hot = Hot::default();
        let mut writable = false;
        changes.map(|changed| {
            writable = (writable || changed) && hot.pages().next().is_some();
            hot.end_interval(changed.then_some(PageNumber(7)).into_iter().collect());
            writable
        })
    }

    #[test]
    fn a_page_turns_hot_at_its_second_change_and_cools_when_left_alone() {
        let writable = writable_after_each([true, true, false, false, false]);
        assert_eq!(writable, [false, true, true, true, false]);
    }

    #[test]
    fn the_quiet_checkpoint_of_an_atomic_call_does_not_cool_a_page() {
        assert_eq!(writable_after_each([true, false, true, false, true, false])[2..], [true; 4]);
    }

    #[test]
    fn a_page_that_seldom_changes_never_turns_hot() {
        assert_eq!(writable_after_each([true, false, false, true, false]), [false; 5]);
    }
}
