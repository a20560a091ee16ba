//! The streaming form of a call. After `101 Switching Protocols`, both sides send frames: a byte
//! for the kind, a big-endian `u32` length, and that many bytes.

use serde::{Deserialize, Serialize};

use crate::calls::Outcome;
use crate::error::Fault;

/// What a request's `Upgrade` header asks for.
pub const PROTOCOL: &str = "coppice-stream";
/// The bytes of a frame ahead of its payload.
pub const HEAD: usize = 5;

/// What a frame carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// From the client: input. An empty one is its end.
    Stdin = 0,
    /// From the monitor: output.
    Stdout = 1,
    /// From the monitor: error output.
    Stderr = 2,
    /// From the monitor, last: an [`End`] as JSON.
    End = 3,
    /// From the client: a terminal's rows and columns, each a big-endian `u16`.
    Resize = 4,
    /// From the client: a signal's number, in one byte.
    Signal = 5,
    /// From the monitor: a cell's [`Display`](crate::Display), as JSON.
    Display = 6,
}

/// The payload of the last frame.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum End {
    /// The call was refused, or interrupted.
    Fault(Fault),
    /// The reply that it would have had without streaming, less the output.
    Outcome(Outcome),
}

impl Kind {
    /// A whole frame.
    pub fn frame(self, payload: &[u8]) -> Vec<u8> {
        [&[self as u8][..], &(payload.len() as u32).to_be_bytes(), payload].concat()
    }
}

/// A frame's kind, if there is such a one, and the length of its payload.
pub fn decode_head([kind, len @ ..]: [u8; HEAD]) -> (Option<Kind>, usize) {
    use Kind::{Display, End, Resize, Signal, Stderr, Stdin, Stdout};
    let all = [Stdin, Stdout, Stderr, End, Resize, Signal, Display];
    (all.into_iter().find(|known| *known as u8 == kind), u32::from_be_bytes(len) as usize)
}
