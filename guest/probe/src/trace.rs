//! The writes of a real call, as `replay` reads them from the probe's initrd.

use crate::pattern::{LINE_WORDS, dirtied_words};

/// One page that the call wrote. In the file it is two little-endian words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Write {
    /// Which page of the arena.
    pub page: u64,
    /// A bit for each cache line that ends up changed. With none, the page was used and freed, and so
    /// is written all over and ends up as it was.
    pub lines: u64,
}

impl Write {
    /// Its size in the file.
    pub const BYTES: u64 = 16;

    /// As the file has it.
    pub fn to_bytes(self) -> [u8; Self::BYTES as usize] {
        (u128::from(self.lines) << 64 | u128::from(self.page)).to_le_bytes()
    }

    /// The reverse.
    pub fn from_bytes(bytes: [u8; Self::BYTES as usize]) -> Self {
        let both = u128::from_le_bytes(bytes);
        Self { page: both as u64, lines: (both >> 64) as u64 }
    }

    /// The last word of each changed line, ascending.
    pub fn words(self) -> impl Iterator<Item = u64> {
        dirtied_words().filter(move |word| self.lines >> (word / LINE_WORDS) & 1 != 0)
    }
}
