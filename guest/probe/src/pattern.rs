//! Which pages the probe's commands touch, and what they leave there.
//!
//! Pages are numbered within the *arena*: all RAM from [`ARENA_START`] up, holes left out.

/// Bytes in a page.
pub const PAGE_SIZE: u64 = 4096;
/// 64-bit words in a page.
pub const PAGE_WORDS: u64 = PAGE_SIZE / 8;
/// The arena's first address. The probe itself lives below.
pub const ARENA_START: u64 = 2 << 20;
/// The word whose old contents `dirty` adds up for its answer.
pub const LAST_WORD: u64 = PAGE_WORDS - 1;
/// 64-bit words in a cache line.
pub const LINE_WORDS: u64 = 8;

/// Whether `dirty` changes this word of a page. It does the last of every cache line.
pub const fn is_dirtied(word: u64) -> bool {
    word % LINE_WORDS == LINE_WORDS - 1
}

/// Those words, ascending.
pub fn dirtied_words() -> impl Iterator<Item = u64> {
    (LINE_WORDS - 1..PAGE_WORDS).step_by(LINE_WORDS as usize)
}

/// A bijection in which each bit of `x` affects every bit of the result (SplitMix64's step).
pub const fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// What `fill` puts in a word. Never zero.
pub const fn filled(page: u64, word: u64) -> u64 {
    mix(page * PAGE_WORDS + word) | 1
}

/// What `dirty` and `stride` put in a word that they [change](is_dirtied).
pub const fn dirtied(page: u64, word: u64, value: u64) -> u64 {
    mix(mix(value) ^ (page * PAGE_WORDS + word))
}

/// What `sum` answers for `pages`, given a way to read a word of a page.
pub fn sum(pages: impl Iterator<Item = u64>, read: impl Fn(u64, u64) -> u64) -> u64 {
    let of_page = |page| {
        let words = (0..PAGE_WORDS).map(|word| read(page, word).wrapping_mul(2 * word + 1));
        mix(words.fold(page, u64::wrapping_add))
    };
    pages.map(of_page).fold(0, u64::wrapping_add)
}

/// Every page of an arena of `pages`, once each, in an order that `places` picks.
pub fn scatter(pages: u64, places: u64) -> impl Iterator<Item = u64> + Clone {
    let mask = pages.next_power_of_two() - 1;
    let shift = mask.count_ones() / 2 + 1;
    let seed = mix(places);
    let keys = [mix(seed), mix(seed ^ 1), mix(seed ^ 2)];
    // Each step permutes 0..=mask, so no page comes twice and no memory is needed to ensure it.
    let permute = move |index: u64| {
        keys.iter().fold(index, |x, key| {
            let x = x.wrapping_add(key >> 32).wrapping_mul(key | 1) & mask;
            x ^ (x >> shift)
        })
    };
    (0..=mask).map(permute).filter(move |&page| page < pages)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn scatter_visits_every_page_once() {
        for (pages, places) in (0..70).chain([3584, 4097]).zip(0..) {
            let mut order: Vec<_> = scatter(pages, places).collect();
            order.sort_unstable();
            assert!(order.into_iter().eq(0..pages), "{pages} pages");
        }
    }

    #[test]
    fn different_places_overlap_no_more_than_chance() {
        let set = |places| scatter(130_560, places).take(2560).collect::<HashSet<_>>();
        for places in 0..50 {
            // Chance gives 50 of each.
            let one = set(places);
            let next = set(places + 1);
            assert!(one.intersection(&next).count() < 100);
            assert!(one.iter().filter(|&page| one.contains(&(page + 1))).count() < 100);
        }
    }

    #[test]
    fn sum_notices_pages_that_changed_places() {
        let swapped = sum(0..2, |page, word| filled(page ^ 1, word));
        assert_ne!(sum(0..2, filled), swapped);
    }
}
