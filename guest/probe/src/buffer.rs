//! A byte buffer that needs no allocator.

use core::ops::{Deref, Range};

/// Up to `N` bytes. Only the front is ever written, so a roomy one dirties no more pages.
#[repr(C)]
pub struct Buffer<const N: usize> {
    len: usize,
    bytes: [u8; N],
}

impl<const N: usize> Buffer<N> {
    pub const fn new() -> Self {
        let bytes = [0; N];
        Self { len: 0, bytes }
    }

    /// Appends as much of `bytes` as fits, and returns the rest.
    pub fn push<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let (fits, rest) = bytes.split_at(bytes.len().min(N - self.len));
        self.bytes[self.len..][..fits.len()].copy_from_slice(fits);
        self.len += fits.len();
        rest
    }

    pub fn remove(&mut self, range: Range<usize>) {
        self.bytes.copy_within(range.end..self.len, range.start);
        self.len -= range.len();
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    pub fn is_full(&self) -> bool {
        self.len == N
    }
}

impl<const N: usize> Deref for Buffer<N> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// A request's text. One that fills the buffer is too long.
pub type Line = Buffer<256>;
