//! Init's ends of a call's standard streams.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use coppice_protocol::MAX_CHUNK;
use rustix::io::{self, Errno};
use rustix::net::{Shutdown, shutdown};
use rustix::pipe::{PipeFlags, pipe_with};

/// The most input that a call can leave unread.
pub const MAX_INPUT: usize = 32 << 20;
/// More than a terminal's buffers hold.
const TERMINAL_HOLDS: u64 = 256 << 10;
const CONTROL_D: u8 = 4;

/// What carries a stream.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Medium {
    #[default]
    Pipe,
    Socket,
    Terminal,
}

/// A call's stdin. By default it is closed, and drops what it is given.
#[derive(Default)]
pub struct Input {
    pipe: Option<OwnedFd>,
    medium: Medium,
    unwritten: VecDeque<u8>,
    ended: bool,
}

impl Input {
    /// Also returns the call's end.
    pub fn open() -> io::Result<(Self, OwnedFd)> {
        let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
        io::ioctl_fionbio(&ours, true)?;
        Ok((Self::over(ours, Medium::Pipe), theirs))
    }

    /// The descriptor must not block.
    pub fn over(pipe: OwnedFd, medium: Medium) -> Self {
        Self { pipe: Some(pipe), medium, ..Self::default() }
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

    /// Closes the pipe once all that was pushed is in it. A terminal has no end but a keystroke.
    pub fn end(&mut self) {
        if self.medium == Medium::Terminal {
            let _ = self.push(&[CONTROL_D]);
        } else {
            self.ended = true;
            self.write();
        }
    }

    /// For a socket: whether the end of input leaves it able to send more.
    pub fn keep_open(&mut self, keep: bool) {
        self.medium = if keep { Medium::Pipe } else { Medium::Socket };
    }

    pub fn backlog(&self) -> usize {
        self.unwritten.len()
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
            if let (Some(socket), Medium::Socket) = (&self.pipe, self.medium) {
                let _ = shutdown(socket, Shutdown::Write);
            }
            *self = Self::default();
        }
    }
}

/// A call's stdout or stderr. It is read until its last writer has gone, long after the call if
/// need be, so that a daemon neither blocks nor gets SIGPIPE.
#[derive(Default)]
pub struct Output {
    pipe: Option<OwnedFd>,
    medium: Medium,
}

impl Output {
    /// Also returns the call's end.
    pub fn open() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
        io::ioctl_fionbio(&ours, true)?;
        Ok((Self::over(ours, Medium::Pipe), theirs))
    }

    /// The descriptor must not block.
    pub fn over(pipe: OwnedFd, medium: Medium) -> Self {
        Self { pipe: Some(pipe), medium }
    }

    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    /// Reads no more, and hands over the descriptor.
    pub fn close(&mut self) -> Option<OwnedFd> {
        self.pipe.take()
    }

    /// How much must be read to get all that has been written so far, at most.
    pub fn held(&self) -> u64 {
        match self.medium {
            // It counts only what has got through its line discipline.
            Medium::Terminal => TERMINAL_HOLDS,
            _ => self.pipe().and_then(|pipe| io::ioctl_fionread(pipe).ok()).unwrap_or(0),
        }
    }

    /// Reads one chunk, of at most `limit` bytes.
    pub fn read(&mut self, limit: u64) -> Option<Vec<u8>> {
        let pipe = self.pipe().filter(|_| limit > 0)?;
        let mut bytes = Vec::with_capacity(limit.min(MAX_CHUNK as u64) as usize);
        match io::read(pipe, rustix::buffer::spare_capacity(&mut bytes)) {
            Ok(1..) => return Some(bytes),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => self.pipe = None,
        }
        None
    }
}

/// One of this process's own standard streams, without the buffer that the library gives it.
pub fn unbuffered(stream: impl AsFd) -> std::io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_after_what_was_held_is_left_unread() {
        let (mut output, call) = Output::open().unwrap();
        io::write(&call, b"call").unwrap();
        let held = output.held();
        io::write(&call, b"daemon").unwrap();
        assert_eq!(output.read(held).unwrap(), b"call");
        assert!(output.read(0).is_none() && output.pipe().is_some());
    }

    #[test]
    fn unread_input_is_bounded() {
        let (mut input, _call) = Input::open().unwrap();
        assert!(input.push(&vec![0; MAX_INPUT]));
        assert!(!input.push(&vec![0; 2 << 20]));
    }
}
