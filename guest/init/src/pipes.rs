//! Init's ends of a call's standard streams.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use coppice_protocol::MAX_CHUNK;
use rustix::io::{self, Errno};
use rustix::pipe::{PipeFlags, pipe_with};

/// The most input that a call can leave unread.
pub const MAX_INPUT: usize = 32 << 20;

/// A call's stdin. By default it is closed, and drops what it is given.
#[derive(Default)]
pub struct Input {
    pipe: Option<OwnedFd>,
    unwritten: VecDeque<u8>,
    ended: bool,
}

impl Input {
    /// Also returns the call's end.
    pub fn open() -> io::Result<(Self, OwnedFd)> {
        let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
        io::ioctl_fionbio(&ours, true)?;
        Ok((Self { pipe: Some(ours), ..Self::default() }, theirs))
    }

    /// Returns false, and takes nothing, if that would be more than init can hold.
    #[must_use]
    pub fn push(&mut self, bytes: &[u8]) -> bool {
        if self.pipe.is_none() || self.ended {
            return true;
        }
        let fits = self.unwritten.len() + bytes.len() <= MAX_INPUT
            && self.unwritten.try_reserve(bytes.len()).is_ok();
        if fits {
            self.unwritten.extend(bytes);
            self.write();
        }
        fits
    }

    /// Closes the pipe once all that was pushed is in it.
    pub fn end(&mut self) {
        self.ended = true;
        self.write();
    }

    /// The pipe, while there is something to write to it.
    pub fn waiting(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().filter(|_| !self.unwritten.is_empty()).map(AsFd::as_fd)
    }

    pub fn write(&mut self) {
        while let Some(pipe) = self.waiting() {
            // A closed pipe does us no harm: PID 1 gets no signal that it has no handler for.
            match io::write(pipe, self.unwritten.as_slices().0) {
                Ok(written) => drop(self.unwritten.drain(..written)),
                Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM) => return,
                Err(_) => *self = Self::default(),
            }
        }
        if self.ended {
            *self = Self::default();
        }
    }
}

/// A call's stdout or stderr. It is read until its last writer has gone, long after the call if
/// need be, so that a daemon neither blocks nor gets SIGPIPE.
pub struct Output {
    pipe: Option<OwnedFd>,
    /// How many more bytes the host wants.
    allowance: u64,
    truncated: bool,
    sealed: bool,
}

impl Output {
    /// Also returns the call's end.
    pub fn open(limit: u64) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
        io::ioctl_fionbio(&ours, true)?;
        Ok((Self { pipe: Some(ours), allowance: limit, truncated: false, sealed: false }, theirs))
    }

    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    /// Whether [`Self::read`] may still return something.
    pub fn is_wanted(&self) -> bool {
        self.pipe.is_some() && self.allowance > 0
    }

    pub fn is_truncated(&self) -> bool {
        self.truncated
    }

    /// Ends the call's output with what is in the pipe now.
    pub fn seal(&mut self) {
        let held = self.pipe().and_then(|pipe| io::ioctl_fionread(pipe).ok()).unwrap_or(0);
        self.truncated |= held > self.allowance;
        self.allowance = self.allowance.min(held);
        self.sealed = true;
    }

    /// Drops everything from now on.
    pub fn mute(&mut self) {
        self.allowance = 0;
    }

    /// Reads one chunk, and returns the part that the host wants.
    pub fn read(&mut self) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity(MAX_CHUNK);
        let len = match io::read(self.pipe()?, rustix::buffer::spare_capacity(&mut bytes)) {
            Ok(len @ 1..) => len as u64,
            Err(Errno::AGAIN | Errno::INTR) => return None,
            Ok(0) | Err(_) => {
                self.pipe = None;
                return None;
            }
        };
        let wanted = len.min(self.allowance);
        self.allowance -= wanted;
        self.truncated |= wanted < len && !self.sealed;
        bytes.truncate(wanted as usize);
        (wanted > 0).then_some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_of_exactly_the_limit_is_not_truncated() {
        for (written, truncated) in [(&b"abcd"[..], false), (b"abcde", true)] {
            let (mut output, call) = Output::open(4).unwrap();
            io::write(&call, written).unwrap();
            output.seal();
            assert_eq!(output.read().unwrap(), b"abcd");
            assert_eq!(output.is_truncated(), truncated);
        }
    }

    #[test]
    fn output_after_the_seal_is_dropped_and_is_no_truncation() {
        let (mut output, call) = Output::open(100).unwrap();
        io::write(&call, b"call").unwrap();
        output.seal();
        io::write(&call, b"daemon").unwrap();
        assert_eq!(output.read().unwrap(), b"call");
        assert!(!output.is_wanted() && !output.is_truncated() && output.pipe().is_some());
    }

    #[test]
    fn unread_input_is_bounded() {
        let (mut input, _call) = Input::open().unwrap();
        assert!(input.push(&vec![0; MAX_INPUT]));
        assert!(!input.push(&vec![0; 2 << 20]));
    }
}
