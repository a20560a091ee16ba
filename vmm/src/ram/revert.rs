//! The innermost loop of a rollback: making one page equal another.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

use coppice_snapshot::Page;

const LINE: usize = 64;

/// Makes `page` equal `wanted`, and returns whether it was not. Only the cache lines that differ
/// are written, so a page that is right already is never copied on write.
///
/// Scattered pages miss the TLB and every cache, and the hardware never prefetches across pages.
/// So the `next` two are fetched meanwhile, line by line.
pub fn page(page: &mut Page, wanted: &Page, next: [*const Page; 2]) -> bool {
    let mut changed = false;
    let lines = page.as_chunks_mut::<LINE>().0.iter_mut().zip(wanted.as_chunks::<LINE>().0);
    for (n, (line, wanted)) in lines.enumerate() {
        for page in next {
            // SAFETY: a prefetch has no effect but on timing, whatever the address.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(page.cast::<i8>().wrapping_add(n * LINE)) };
        }
        if words(line).zip(words(wanted)).fold(0, |any, (old, new)| any | (old ^ new)) != 0 {
            (*line, changed) = (*wanted, true);
        }
    }
    changed
}

fn words(line: &[u8; LINE]) -> impl Iterator<Item = u64> {
    line.as_chunks().0.iter().copied().map(u64::from_ne_bytes)
}

/// Starts fetching the head of a page; the hardware follows on from there.
pub fn prefetch(page: &Page) {
    for line in page.as_chunks::<LINE>().0.iter().take(4) {
        // SAFETY: as above.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_in_any_byte_is_reverted_and_reported() {
        let (wanted, nowhere) = ([7; 4096], [std::ptr::null(); 2]);
        for byte in 0..wanted.len() {
            let mut ours = wanted;
            ours[byte] = 0;
            assert!(page(&mut ours, &wanted, nowhere));
            assert!(ours == wanted && !page(&mut ours, &wanted, nowhere));
        }
    }
}
