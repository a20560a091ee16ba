//! Framing: a little-endian `u32` length, then that many bytes of postcard.

use alloc::vec::Vec;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const PREFIX: usize = size_of::<u32>();

/// One message, and whose it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame<T> {
    /// The timeline. Every restore begins a new one, so that stale replies can be told apart.
    pub epoch: u64,
    /// The call, or 0 for none.
    pub call: u64,
    /// A request or a reply.
    pub body: T,
}

/// Why bytes are not a frame. The stream cannot be read past one of these.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    /// The frame is over the limit for its direction.
    #[error("a frame of {len} bytes is over the limit of {limit}")]
    TooLong {
        /// Its length.
        len: usize,
        /// The limit.
        limit: usize,
    },
    /// The frame's contents are no message.
    #[error("a malformed frame: {0}")]
    Malformed(postcard::Error),
}

impl<T: Serialize> Frame<T> {
    /// The frame as it goes on the wire, if its contents fit in `limit` bytes.
    pub fn encode(&self, limit: usize) -> Result<Vec<u8>, FrameError> {
        let mut bytes =
            postcard::to_extend(self, alloc::vec![0; PREFIX]).map_err(FrameError::Malformed)?;
        let len = bytes.len() - PREFIX;
        let prefix = u32::try_from(len).ok().filter(|_| len <= limit);
        let prefix = prefix.ok_or(FrameError::TooLong { len, limit })?;
        bytes[..PREFIX].copy_from_slice(&prefix.to_le_bytes());
        Ok(bytes)
    }
}

impl<T: DeserializeOwned> Frame<T> {
    /// The frame at the start of `bytes` and how many of them it takes, or `None` until all of it
    /// has arrived. A length over `limit` is refused at once, so a reader never buffers more.
    pub fn decode(bytes: &[u8], limit: usize) -> Result<Option<(Self, usize)>, FrameError> {
        let Some((prefix, rest)) = bytes.split_first_chunk() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(*prefix) as usize;
        if len > limit {
            return Err(FrameError::TooLong { len, limit });
        }
        let Some(contents) = rest.get(..len) else {
            return Ok(None);
        };
        let frame = postcard::from_bytes(contents).map_err(FrameError::Malformed)?;
        Ok(Some((frame, PREFIX + len)))
    }
}
