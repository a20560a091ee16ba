//! The [packed](crate::pack) input and output of a call to an interpreter.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

/// The most that a [`CellEnd`] keeps of each output stream.
pub const MAX_CELL_OUTPUT: usize = 4 << 20;
/// The longest [`CellEnd::report`].
pub const MAX_CELL_REPORT: usize = 16 << 20;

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

/// What a cell did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CellEnd<'a> {
    /// What was written to descriptor 1 while it ran.
    #[serde(with = "serde_bytes")]
    pub stdout: &'a [u8],
    /// The same for descriptor 2.
    #[serde(with = "serde_bytes")]
    pub stderr: &'a [u8],
    /// There was more.
    pub truncated: bool,
    /// Its time limit passed.
    pub timed_out: bool,
    /// The interpreter's own account, as JSON with `value`, `error` and `figures`. It is `None` if
    /// the interpreter died, and the call's exit code then says how.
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
