//! The host's copy of what a sandbox's background processes wrote last, in every timeline.
//!
//! It does not follow rollbacks. A piece has been undone if the guest's log now has something else there.

use std::collections::VecDeque;

use coppice_protocol::Logged;

const KEPT_BYTES: usize = 128 << 10;

/// Oldest first.
#[derive(Clone, Default)]
pub struct Journal {
    pieces: VecDeque<Logged>,
    bytes: usize,
}

/// The end of one of a process's streams, as its guest has that now.
#[derive(Clone, Copy, Default)]
pub struct LogTail<'a> {
    /// Where it begins in the stream.
    pub offset: u64,
    /// All from there on.
    pub bytes: &'a [u8],
}

impl Journal {
    pub(crate) fn add(&mut self, piece: Logged) {
        self.bytes += cost(&piece);
        self.pieces.push_back(piece);
        while self.bytes > KEPT_BYTES
            && let Some(oldest) = self.pieces.pop_front()
        {
            self.bytes -= cost(&oldest);
        }
    }

    pub(crate) fn forget(&mut self, process: u64) {
        self.pieces.retain(|piece| piece.process != process);
        self.bytes = self.pieces.iter().map(cost).sum();
    }

    /// What rollbacks have undone of the stdout and stderr of the processes that `is_wanted` picks.
    /// `live` is the one of them that the guest has, with its logs.
    pub fn undone(
        &self,
        is_wanted: impl Fn(u64, Option<&str>) -> bool,
        live: Option<(u64, [LogTail<'_>; 2])>,
    ) -> [Vec<u8>; 2] {
        let mut undone = [Vec::new(), Vec::new()];
        for piece in self.pieces.iter().filter(|it| is_wanted(it.process, it.name.as_deref())) {
            let stream = usize::from(piece.is_stderr);
            if !live.is_some_and(|(id, logs)| id == piece.process && logs[stream].has(piece)) {
                undone[stream].extend(&piece.bytes);
            }
        }
        undone
    }
}

impl LogTail<'_> {
    /// One that begins ahead of the tail has been trimmed, for all we know.
    fn has(&self, piece: &Logged) -> bool {
        piece.offset.checked_sub(self.offset).is_none_or(|skipped| {
            self.bytes.get(skipped as usize..).is_some_and(|rest| rest.starts_with(&piece.bytes))
        })
    }
}

fn cost(piece: &Logged) -> usize {
    size_of::<Logged>() + piece.bytes.capacity() + piece.name.as_ref().map_or(0, String::capacity)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(process: u64, offset: u64, text: &str) -> Logged {
        Logged { process, name: None, is_stderr: false, offset, bytes: text.into() }
    }

    #[test]
    fn what_the_guest_no_longer_has_is_undone() {
        let mut journal = Journal::default();
        for (offset, text) in [(0, "up "), (3, "broke "), (9, "exit"), (3, "fine")] {
            journal.add(piece(1, offset, text));
        }
        let live = |offset, bytes| Some((1, [LogTail { offset, bytes }, LogTail::default()]));
        let undone = |live| journal.undone(|_, _| true, live)[0].clone();
        assert_eq!(undone(live(0, b"up fine")), b"broke exit");
        assert_eq!(undone(live(3, b"broke exit")), b"fine");
        assert_eq!(undone(None), b"up broke exitfine");
    }

    #[test]
    fn a_guest_cannot_grow_it_with_empty_or_endless_pieces() {
        let mut journal = Journal::default();
        (0..100_000).for_each(|process| journal.add(piece(process, 0, "")));
        assert!(journal.pieces.len() <= KEPT_BYTES / size_of::<Logged>());
        journal.add(piece(0, u64::MAX, &"x".repeat(2 * KEPT_BYTES)));
        assert_eq!((journal.pieces.len(), journal.bytes), (0, 0));
    }
}
