//! What the monitor and the Wasm runner say to each other.
//!
//! A connection carries [`Request`]s and their [`Reply`]s in turn, each a little-endian `u32` length
//! and that many bytes of postcard. The runner stops a call if the connection closes under it.

use std::collections::BTreeMap;
use std::io::{self, Read};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Changes with the types below. Snapshots keep their runner, so an old one may be asked.
const VERSION: u16 = 1;
/// The longest message.
const MAX_MESSAGE: u32 = 32 << 20;

/// Begins the report of a denial in a process tool's stderr. Its kind and its target follow, each
/// with a NUL after it.
pub const DENIAL_MARK: &str = "\0coppice-denied\0";

/// One call of a tool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The tool's name: its `argv[0]`, and the owner of its state.
    pub tool: String,
    /// The path of its module or component.
    pub module: String,
    /// The rest of its arguments.
    pub args: Vec<String>,
    /// Whether it starts from what its last successful call left.
    pub stateful: bool,
    /// Whether the whole guest is rolled back if it fails.
    pub atomic: bool,
    /// How much it may use.
    pub limits: Limits,
    /// What it may reach.
    pub grants: Grants,
    /// Its stdin, or the argument of `run-execution`.
    #[serde(with = "serde_bytes")]
    pub input: Vec<u8>,
}

/// How much a call may use.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// Time, with compiling and waiting.
    pub timeout_ms: u64,
    /// Linear memories and tables together.
    pub memory_bytes: u64,
    /// Stdout and stderr together.
    pub output_bytes: u64,
    /// Roughly, instructions.
    pub fuel: Option<u64>,
}

/// What a call may reach.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grants {
    /// Folders that it may read, by absolute path.
    pub read: Vec<String>,
    /// Folders that it may read and write.
    pub write: Vec<String>,
    /// Its whole environment.
    pub env: BTreeMap<String, String>,
    /// Where it may send HTTP requests.
    pub http: Vec<Origin>,
    /// Whether its clocks have their full resolution.
    pub precise_clocks: bool,
}

/// An HTTP server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// Whether the scheme is `https`.
    pub tls: bool,
    /// A name in lower case, or an address as a URL has it.
    pub host: String,
    /// Its TCP port.
    pub port: u16,
}

/// How a call went.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    /// Why it ended.
    pub end: End,
    /// Its output up to then.
    #[serde(with = "serde_bytes")]
    pub stdout: Vec<u8>,
    /// Its diagnostics up to then.
    #[serde(with = "serde_bytes")]
    pub stderr: Vec<u8>,
    /// `Some` if a stateful tool's state was kept, with the pages of memory that this copied.
    pub committed: Option<u64>,
}

/// Why a call ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum End {
    /// The tool could not be run, for this reason.
    Unusable(String),
    /// It returned or exited.
    Exit(i32),
    /// It trapped.
    Trap(String),
    /// It reached for something that is not granted.
    Denied(Capability, String),
    /// See [`Limits::timeout_ms`].
    TimedOut,
    /// See [`Limits::memory_bytes`].
    OutOfMemory,
    /// See [`Limits::fuel`].
    OutOfFuel,
    /// See [`Limits::output_bytes`].
    TooMuchOutput,
}

/// A kind of thing that a tool can be denied.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Capability {
    /// Reading a path.
    Read,
    /// Changing a path.
    Write,
    /// An HTTP request.
    Http,
    /// A socket or a name lookup of its own.
    Socket,
}

/// A message with its length and version.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(512);
    bytes.extend([0; 4]);
    let mut bytes = postcard::to_extend(&(VERSION, message), bytes).map_err(invalid)?;
    let length = u32::try_from(bytes.len() - 4).ok().filter(|&length| length <= MAX_MESSAGE);
    let length = length.ok_or_else(|| invalid("the message is too long"))?;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    Ok(bytes)
}

/// Reads one message. Memory follows the bytes that arrive, not the length that is claimed.
pub fn decode<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length);
    if length > MAX_MESSAGE {
        return Err(invalid("the message is too long"));
    }
    let mut bytes = Vec::with_capacity(length.min(64 << 10) as usize);
    if from.take(length.into()).read_to_end(&mut bytes)? < length as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    match postcard::take_from_bytes::<u16>(&bytes).map_err(invalid)? {
        (VERSION, message) => postcard::from_bytes(message).map_err(invalid),
        (other, _) => Err(invalid(format!("the message is of version {other}, not {VERSION}"))),
    }
}

fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_reply_arrives_whole_or_is_refused(stdout: Vec<u8>, why: String, at: usize, byte: u8) {
            let reply = Reply { end: End::Trap(why), stdout, stderr: vec![1], committed: Some(7) };
            let mut bytes = encode(&reply).unwrap();
            prop_assert_eq!(&decode::<Reply>(&bytes[..]).unwrap(), &reply);
            let at = at % bytes.len();
            prop_assert!(decode::<Reply>(&bytes[..at]).is_err());
            bytes[at] = byte;
            if let Ok(damaged) = decode::<Reply>(&bytes[..]) {
                prop_assert!(damaged.stdout.len() + damaged.stderr.len() < bytes.len());
            }
        }
    }
}
