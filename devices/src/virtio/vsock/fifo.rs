//! Bytes on their way through a connection.

/// The most unread bytes that we hold for one connection.
pub(super) const WINDOW: u32 = 256 << 10;

/// A queue of bytes that reads as one slice.
#[derive(Default)]
pub(super) struct Fifo {
    buffer: Vec<u8>,
    start: usize,
}

impl Fifo {
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub fn len(&self) -> usize {
        self.bytes().len()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes().is_empty()
    }

    /// Whether `len` more bytes from the guest are within its credit.
    pub fn admits(&self, len: usize) -> bool {
        self.len() + len <= WINDOW as usize
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Adds `len` bytes for the caller to fill.
    pub fn grow(&mut self, len: usize) -> &mut [u8] {
        let end = self.buffer.len();
        self.buffer.resize(end + len, 0);
        &mut self.buffer[end..]
    }

    /// Drops the first `len` bytes, which it must have.
    pub fn consume(&mut self, len: usize) {
        self.start += len;
        if self.is_empty() {
            self.clear();
        } else if self.start >= self.len() {
            // Moving no more than was dropped keeps the cost per byte constant.
            self.buffer.drain(..self.start);
            self.start = 0;
        }
    }

    pub fn clear(&mut self) {
        self.buffer.clear();
        self.buffer.shrink_to(WINDOW as usize);
        self.start = 0;
    }
}
