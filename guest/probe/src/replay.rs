//! Making the writes that a trace lists.

use core::ops::Range;

use coppice_probe::pattern::{self, LINE_WORDS};
use coppice_probe::trace::Write;

use crate::arena::Arena;
use crate::cpu;

/// Returns the sum of the [words](Write::words) that it replaced.
pub fn replay(arena: &Arena, value: u64) -> u64 {
    let mut replaced = 0_u64;
    for write @ Write { page, lines } in writes(arena.initrd.clone()) {
        for word in write.words() {
            // A write comes before the read, so that the page faults once and not twice.
            arena.write(page, word - 1, value);
            replaced = replaced.wrapping_add(arena.read(page, word));
            arena.write(page, word, pattern::dirtied(page, word, value));
        }
        if lines == 0 {
            for word in (0..pattern::PAGE_WORDS).step_by(LINE_WORDS as usize) {
                arena.write(page, word, pattern::filled(page, word));
            }
        }
    }
    replaced
}

fn writes(file: Range<u64>) -> impl Iterator<Item = Write> {
    let read = |address| Write { page: cpu::load(address), lines: cpu::load(address + 8) };
    file.step_by(Write::BYTES as usize).map(read)
}
