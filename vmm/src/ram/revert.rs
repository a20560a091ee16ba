//! The innermost loop of a rollback: making one page equal another.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

use coppice_snapshot::Page;

const LINE: usize = 64;
const PRESENT_AND_ACCESSED: u64 = 1 | 1 << 5;
const FRAME: u64 = 0x000f_ffff_ffff_f000;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub changed: bool,
    /// A word that changed could be a page table entry that KVM has a shadow of.
    pub mapping_changed: bool,
}

/// Makes `page` equal `wanted`, writing only the cache lines that differ, so that a page which is
/// right already is never copied on write.
///
/// Without EPT or NPT, KVM shadows the guest's page tables and cannot see us change them. It does
/// not say which pages those are. But it only shadows an entry that is present, that it has marked
/// accessed, and that points below `mappable`, so most changes can be ruled out.
pub fn page(page: &mut Page, wanted: &Page, mappable: u64) -> Outcome {
    let mut outcome = Outcome::default();
    let lines = page.as_chunks_mut::<LINE>().0.iter_mut().zip(wanted.as_chunks::<LINE>().0);
    for (line, wanted) in lines {
        let words = || words(line).zip(words(wanted));
        if words().fold(0, |difference, (old, new)| difference | (old ^ new)) == 0 {
            continue;
        }
        outcome.changed = true;
        if mappable != 0 {
            outcome.mapping_changed |= words().fold(false, |found, (old, new)| {
                let live = old & PRESENT_AND_ACCESSED == PRESENT_AND_ACCESSED;
                found | (live & (old & FRAME < mappable) & (old != new))
            });
        }
        *line = *wanted;
    }
    outcome
}

fn words(line: &[u8; LINE]) -> impl Iterator<Item = u64> {
    line.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

/// Starts fetching the head of a page; the hardware follows on from there.
pub fn prefetch(page: &Page) {
    for line in page.as_chunks::<LINE>().0.iter().take(4) {
        // SAFETY: a prefetch has no effect but on timing, and every x86-64 CPU has it.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn revert_word(old: u64, mappable: u64) -> Outcome {
        let (mut ours, wanted) = ([0; 4096], [0; 4096]);
        ours[4088..].copy_from_slice(&old.to_le_bytes());
        let outcome = page(&mut ours, &wanted, mappable);
        assert_eq!(ours, wanted);
        outcome
    }

    #[test]
    fn only_a_used_entry_that_maps_something_counts_as_a_mapping() {
        let outcome = |changed, mapping_changed| Outcome { changed, mapping_changed };
        assert_eq!(revert_word(0, 1 << 32), outcome(false, false));
        assert_eq!(revert_word(1 << 63 | 0x5067, 1 << 32), outcome(true, true));
        assert_eq!(revert_word(0x5007, 1 << 32), outcome(true, false));
        assert_eq!(revert_word(1 << 40 | 0x67, 1 << 32), outcome(true, false));
        assert_eq!(revert_word(0x5067, 0), outcome(true, false));
    }
}
