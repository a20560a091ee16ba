//! Having the host's kernel move bytes between guest RAM and a descriptor, with no copy of ours.
//!
//! The guest may change these bytes at any time, so it is only for those that we never look at.

#![allow(unsafe_code, reason = "no reference to guest RAM may be made, so no safe call will do")]

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::{Errno, Result, retry_on_intr};
use vm_memory::VolatileSlice;
use vm_memory::bitmap::{Bitmap, RefSlice};

use crate::WriteLog;

/// Stretches of guest RAM, as one run of bytes.
#[derive(Default)]
pub(super) struct Span<'a>(pub Vec<VolatileSlice<'a, RefSlice<'a, WriteLog>>>);

impl Span<'_> {
    /// Writes it in one call, which to a TAP is one frame.
    pub fn write_to(&self, fd: impl AsFd) -> Result<usize> {
        let fd = fd.as_fd().as_raw_fd();
        // SAFETY: the kernel only reads, and only the list and the RAM that we borrow.
        self.pass(|list, count| unsafe { libc::writev(fd, list, count.into()) })
    }

    /// As [`Self::write_to`] for a socket, without a signal if its peer has gone.
    pub fn send_to(&self, socket: impl AsFd) -> Result<usize> {
        // SAFETY: all zeros are a valid `msghdr`, and the rest is as in `write_to`.
        self.pass(|list, count| unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            message.msg_iov = list.cast_mut();
            message.msg_iovlen = count.into();
            libc::sendmsg(socket.as_fd().as_raw_fd(), &raw const message, libc::MSG_NOSIGNAL)
        })
    }

    /// Reads into it in one call, and logs the pages that may have changed.
    pub fn read_from(&self, fd: impl AsFd) -> Result<usize> {
        let fd = fd.as_fd().as_raw_fd();
        // SAFETY: the kernel writes only the RAM that we borrow, to which there is no reference.
        let read = self.pass(|list, count| unsafe { libc::readv(fd, list, count.into()) });
        let mut left = read.unwrap_or_else(|error| if error == Errno::AGAIN { 0 } else { !0 });
        for slice in &self.0 {
            slice.bitmap().mark_dirty(0, left.min(slice.len()));
            left = left.saturating_sub(slice.len());
        }
        read
    }

    fn pass(&self, call: impl Fn(*const libc::iovec, u16) -> isize) -> Result<usize> {
        let list = self.0.iter().map(|slice| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        });
        let list: Vec<_> = list.collect();
        let count = list.len().try_into().map_err(|_| Errno::INVAL)?;
        let errno = || Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
        retry_on_intr(|| usize::try_from(call(list.as_ptr(), count)).map_err(|_| errno()))
    }
}
