//! The end of a process's output, which any number of readers can read from any offset.

use std::collections::VecDeque;

const BLOCK: usize = 16 << 10;

#[derive(Default)]
pub struct Log {
    /// All but the last are full.
    blocks: VecDeque<Vec<u8>>,
    /// How many bytes have been dropped ahead of them.
    start: u64,
}

impl Log {
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.start + self.len() as u64
    }

    pub fn len(&self) -> usize {
        self.blocks.back().map_or(0, |last| (self.blocks.len() - 1) * BLOCK + last.len())
    }

    pub fn last(&self) -> Option<u8> {
        self.blocks.back()?.last().copied()
    }

    pub fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match self.blocks.back_mut().filter(|last| last.len() < BLOCK) {
                Some(last) => {
                    let (now, later) = bytes.split_at(bytes.len().min(BLOCK - last.len()));
                    last.reserve_exact(now.len());
                    last.extend_from_slice(now);
                    bytes = later;
                }
                None => self.blocks.push_back(Vec::new()),
            }
        }
    }

    /// Whether it holds enough beyond `kept` bytes for [`Self::trim`] to drop some.
    pub fn exceeds(&self, kept: usize) -> bool {
        self.len() >= kept + BLOCK
    }

    /// Drops the oldest bytes beyond `kept`, but none from `unread` on.
    pub fn trim(&mut self, kept: usize, unread: u64) {
        while self.exceeds(kept) && self.start + BLOCK as u64 <= unread {
            self.blocks.pop_front();
            self.start += BLOCK as u64;
        }
    }

    /// Some of the bytes from `offset` on. There are none if that is outside the log.
    pub fn read(&self, offset: u64) -> &[u8] {
        let within = || {
            let skipped = usize::try_from(offset.checked_sub(self.start)?).ok()?;
            self.blocks.get(skipped / BLOCK)?.get(skipped % BLOCK..)
        };
        within().unwrap_or_default()
    }

    /// All the bytes from `offset` on.
    pub fn copy_from(&self, offset: u64) -> Vec<u8> {
        let mut copy = Vec::new();
        while let bytes @ [_, ..] = self.read(offset + copy.len() as u64) {
            copy.extend_from_slice(bytes);
        }
        copy
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_log_keeps_its_end_and_all_that_is_unread(
            sizes in prop::collection::vec(0..3 * BLOCK, 1..8),
            kept in 0..4 * BLOCK,
            unread in 0..8 * BLOCK as u64,
        ) {
            let all: Vec<u8> = (0..sizes.iter().sum::<usize>()).map(|n| (n % 251) as u8).collect();
            let mut log = Log::default();
            for size in sizes {
                log.push(&all[log.end() as usize..][..size]);
                log.trim(kept, unread);
            }
            prop_assert!(log.start() <= unread && log.len() >= kept.min(all.len()));
            prop_assert!(!log.exceeds(kept) || log.start() + BLOCK as u64 > unread);
            prop_assert!(log.copy_from(log.start()) == all[log.start() as usize..]);
        }
    }
}
