//! Choosing the pages to leave writable.
//!
//! The guest's first write to a protected page costs a fault, many times the price of comparing
//! the page. So one that is written again soon is left unprotected, and counts as dirty until it has
//! been found unchanged for a while.
//!
//! Most of the pages that a Linux call writes are freed again, and so end up as the zeros that they
//! were. Nothing shows such a *silent* write to a page that is writable. So those pages stay writable
//! for as long as the pages that changed along with them keep changing.

use coppice_snapshot::{PageNumber, without};

/// How many intervals a change is remembered. An atomic call can span two, and the first is quiet.
const CHANGES_LAST: usize = 2;
/// The same for a habit that does not recur.
const HABITS_LAST: u32 = 8;
const MAX_HABITS: usize = 8;
/// No more pages of either kind are remembered (64 MiB), which bounds what an interval can be made
/// to compare.
const MOST: usize = 16 << 10;

/// What the last intervals wrote.
#[derive(Default)]
pub struct Hot {
    /// The latest first.
    changed: [Vec<PageNumber>; CHANGES_LAST],
    /// The largest first.
    habits: Vec<Habit>,
    /// The pages that were left writable at the end of the last.
    writable: Vec<PageNumber>,
}

/// The silent writes of one interval, and its changes.
struct Habit {
    silent: Vec<PageNumber>,
    changed: Vec<PageNumber>,
    /// How many intervals ago most of those changed again.
    age: u32,
}

impl Hot {
    /// The pages to leave writable if they are dirty now. They are known before any is compared,
    /// so the others can be protected meanwhile.
    pub fn pages(&self) -> impl Iterator<Item = PageNumber> {
        let silent = self.habits.iter().map(|habit| &habit.silent);
        self.changed.iter().chain(silent).flatten().copied()
    }

    /// Takes the ascending pages that were `dirty`, that had `changed`, and that are left `writable`.
    pub fn end_interval(
        &mut self,
        dirty: &[PageNumber],
        mut changed: Vec<PageNumber>,
        writable: Vec<PageNumber>,
    ) {
        let mut silent = without(&without(dirty, &self.writable), &changed);
        if changed.len() > MOST {
            changed = Vec::new();
        }
        for habit in &mut self.habits {
            let recurs = without(&habit.changed, &changed).len() < habit.changed.len().div_ceil(4);
            habit.age = if recurs { 0 } else { habit.age + 1 };
            silent = without(&silent, &habit.silent);
        }
        self.habits.retain(|habit| habit.age < HABITS_LAST);
        let remembered: usize = self.habits.iter().map(|habit| habit.silent.len()).sum();
        if !silent.is_empty() && remembered + silent.len() <= MOST {
            self.habits.push(Habit { silent, changed: changed.clone(), age: 0 });
            self.habits.sort_by_key(|habit| std::cmp::Reverse(habit.silent.len()));
            self.habits.truncate(MAX_HABITS);
        }
        self.changed.rotate_right(1);
        self.changed[0] = changed;
        self.writable = writable;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: PageNumber = PageNumber(7);

    /// Follows one page through intervals, in each of which it is written or not, and some change.
    fn follow<const N: usize>(intervals: [(bool, &[PageNumber]); N]) -> [bool; N] {
        let list = |has: bool| Vec::from_iter(has.then_some(PAGE));
        let mut hot = Hot::default();
        let mut writable = false;
        intervals.map(|(written, changed)| {
            let dirty = writable || written;
            writable = dirty && hot.pages().any(|page| page == PAGE);
            hot.end_interval(&list(dirty), changed.into(), list(writable));
            writable
        })
    }

    fn writable_after_each<const N: usize>(changes: [bool; N]) -> [bool; N] {
        follow(changes.map(|changes| (changes, if changes { &[PAGE][..] } else { &[] })))
    }

    #[test]
    fn a_page_that_is_used_and_freed_stays_hot_while_that_kind_of_call_recurs() {
        let call = |n| match n {
            ..50 => (true, &[PageNumber(1), PageNumber(2)][..]),
            _ => (false, &[PageNumber(1)][..]),
        };
        let writable = follow(std::array::from_fn::<_, 70, _>(call));
        assert_eq!(writable[1..50], [true; 49]);
        assert_eq!(writable[60..], [false; 10]);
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
