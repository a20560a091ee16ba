//! How a call ends.

use coppice_api::Fault;
use coppice_protocol::{Exit, Resource};

/// How a call ended.
#[derive(Clone, Debug)]
pub enum CallEnd {
    /// Its first process did, perhaps after running out of something.
    Exited(Exit, Option<Resource>),
    /// It could not be handed to init.
    NotStarted(Fault),
    /// Init would not start it.
    Refused(String),
    /// It names a process that does not exist.
    Unknown,
    /// The guest stopped, or stopped answering.
    GuestFailed(String),
    /// Its sandbox was rolled back.
    RolledBack,
    /// Its caller gave up, or its sandbox gave its VM back.
    Cancelled,
    /// Its sandbox was deleted.
    Deleted,
}

/// A call's end, and its output until then.
pub struct Finished {
    /// How it ended.
    pub end: CallEnd,
    /// What it wrote, unless that was streamed.
    pub output: Output,
}

/// What a call wrote.
#[derive(Default)]
pub struct Output {
    /// On its stdout.
    pub stdout: Vec<u8>,
    /// On its stderr.
    pub stderr: Vec<u8>,
    /// Some was dropped.
    pub truncated: bool,
    /// It ended on a signal that a client had sent.
    pub stopped: bool,
    /// Where a reader of a process's log is to go on.
    pub offsets: Option<[u64; 2]>,
}

impl Output {
    pub(crate) fn len(&self) -> usize {
        self.stdout.len() + self.stderr.len()
    }
}
