//! A call to an interpreter. Its input is a [packed](crate::pack) [`Cell`]. Its output is any number
//! of [`CellEvent`]s, which came with version 3, and then a packed [`CellEnd`].

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

/// The most that is kept of each of a cell's output streams.
pub const MAX_CELL_OUTPUT: usize = 4 << 20;
/// The longest [`CellEnd::report`], and the most that a cell's displays may come to.
pub const MAX_CELL_REPORT: usize = 16 << 20;
/// The most things that a cell may display.
pub const MAX_CELL_DISPLAYS: usize = 10_000;
/// After this many events, a cell's output waits for its end.
pub const MAX_CELL_EVENTS: usize = 100_000;
/// The most that all of the call's output can come to.
pub const MAX_CELL_ANSWER: usize = 2 * (MAX_CELL_OUTPUT + MAX_CELL_REPORT) + 32 * MAX_CELL_EVENTS;

/// Starts an event. No [`CellEnd`] starts so, since its stdout is not that long.
const EVENT: [u8; 4] = [0xff; 4];

/// Code to run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cell {
    /// Its source.
    pub code: String,
    /// When to interrupt it.
    pub timeout_ms: Option<u64>,
    /// How long it may ignore an interruption before its interpreter is killed.
    pub grace_ms: u64,
    /// The sandbox's own environment, which the interpreter takes on whenever it has changed.
    pub env: BTreeMap<String, String>,
}

/// Something that a cell has put out while it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CellEvent<'a> {
    /// It wrote to descriptor 1.
    Stdout(#[serde(with = "serde_bytes")] &'a [u8]),
    /// It wrote to descriptor 2.
    Stderr(#[serde(with = "serde_bytes")] &'a [u8]),
    /// It displayed something. This is JSON, with `main` and `data`.
    Display(#[serde(with = "serde_bytes")] &'a [u8]),
}

impl<'a> CellEvent<'a> {
    /// Adds it to a call's output.
    pub fn append_to(&self, output: &mut Vec<u8>) {
        output.extend(EVENT);
        output.extend(pack(self));
    }

    /// Takes one from the start of `output`, if a whole one is there.
    pub fn take_from(output: &mut &'a [u8]) -> Option<Self> {
        let (event, rest) = postcard::take_from_bytes(output.strip_prefix(&EVENT)?).ok()?;
        *output = rest;
        Some(event)
    }
}

/// What a cell did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CellEnd<'a> {
    /// What was written to descriptor 1 while it ran, after the last event.
    #[serde(with = "serde_bytes")]
    pub stdout: &'a [u8],
    /// The same for descriptor 2.
    #[serde(with = "serde_bytes")]
    pub stderr: &'a [u8],
    /// There was more.
    pub truncated: bool,
    /// Its time limit passed.
    pub timed_out: bool,
    /// The interpreter's own account, as JSON with `value` and `error`, and in version 2 `figures`. It
    /// is `None` if the interpreter died, and the call's exit code then says how.
    pub report: Option<&'a str>,
}

/// Encodes a value that travels as a call's input or output.
pub fn pack(value: &impl Serialize) -> Vec<u8> {
    // Only a sequence of unknown length can fail, and no type here has one.
    postcard::to_extend(value, Vec::new()).unwrap_or_default()
}

/// The reverse of [`pack`].
pub fn unpack<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}
