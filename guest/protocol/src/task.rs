//! What later versions add to a call: flow control, terminals, limits and background processes.

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{Exec, pack};

/// Anything that the host asks and init answers with output and an exit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// What to do.
    pub task: Task,
    /// If set, output waits for [`Request::Credit`](crate::Request::Credit) after this many bytes,
    /// and input for [`Reply::Credit`](crate::Reply::Credit). The last chunk may overdraw it, and
    /// so may what the pipes hold when the call ends.
    pub window: Option<u32>,
}

/// See [`Start`]. One that names a process may end with [`Reply::Unknown`](crate::Reply::Unknown).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    /// Runs a program.
    Run(Exec, Setting),
    /// What version 2 has for [`Task::Follow`]. It gives each byte to only one client.
    Attach {
        /// Which.
        process: u64,
        /// When to let go, and report a timeout.
        timeout_ms: Option<u64>,
        /// As [`Exec::output_limit`].
        output_limit: u64,
    },
    /// Prints what [`Process::pack_all`] makes.
    List,
    /// Sends a signal to all that a process has started, and itself.
    Signal {
        /// Which.
        process: u64,
        /// The signal's number.
        signal: u8,
    },
    /// Kills a process and forgets it.
    Remove(u64),
    /// Reads a process's log and feeds its input, until it ends. A kill only lets go of it.
    Follow {
        /// Which.
        process: u64,
        /// How many bytes of its stdout and of its stderr to pass over.
        offsets: [u64; 2],
        /// When to let go, and report a timeout.
        timeout_ms: Option<u64>,
        /// As [`Exec::output_limit`].
        output_limit: u64,
    },
    /// Runs a program in the background under a name, which one that has ended gives up.
    RunNamed(Exec, Setting, String),
}

impl Task {
    /// The program that it runs, if it runs one.
    pub fn exec_mut(&mut self) -> Option<&mut Exec> {
        match self {
            Self::Run(exec, _) | Self::RunNamed(exec, ..) => Some(exec),
            _ => None,
        }
    }
}

/// How to run a program, beyond what [`Exec`] says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setting {
    /// Prints the [packed](crate::pack) id of its [`Process`] once it has started, and exits.
    pub background: bool,
    /// Gives it a terminal of this size for all three streams.
    pub terminal: Option<Size>,
    /// Its cgroup's `memory.max`.
    pub memory_bytes: Option<u64>,
    /// Its share of CPU time, in thousandths of one CPU.
    pub millicpus: Option<u32>,
    /// Its cgroup's `pids.max`.
    pub processes: Option<u32>,
    /// How much it may write to both streams together.
    pub output_bytes: Option<u64>,
}

/// A terminal's size, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub cols: u16,
}

/// What a call can run out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Resource {
    /// Its own limit on memory, or all that there is.
    Memory,
    /// Its limit on processes and threads.
    Processes,
    /// It failed, and the root file system is full.
    Disk,
    /// Its limit on output.
    Output,
}

/// A call that is running, has left processes behind, or has ended in the background.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// Its id, which a snapshot keeps.
    pub id: u64,
    /// The start of its command.
    pub command: String,
    /// Whether any of its processes is alive.
    pub running: bool,
    /// How its first process ended, if it has.
    pub exit_code: Option<i32>,
    /// Whether a client is getting its output.
    pub attached: bool,
    /// What it was started under. Version 2 has no place for it here.
    #[serde(skip)]
    pub name: Option<String>,
}

/// A piece of a background process's log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Logged {
    /// The process's id.
    pub process: u64,
    /// Its name.
    pub name: Option<String>,
    /// It is of stderr, and not of stdout.
    pub is_stderr: bool,
    /// Where in that stream it begins.
    pub offset: u64,
    /// What was written.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl Process {
    /// One that runs, with nobody attached.
    pub fn new(id: u64, command: String) -> Self {
        Self { id, command, running: true, exit_code: None, attached: false, name: None }
    }

    /// The answer to [`Task::List`]: the processes, and from version 3 then their names.
    pub fn pack_all(all: &[Self]) -> Vec<u8> {
        let names: Vec<_> = all.iter().map(|process| &process.name).collect();
        pack(&(all, names))
    }

    /// The reverse of [`Self::pack_all`].
    pub fn unpack_all(bytes: &[u8]) -> Option<Vec<Self>> {
        let (mut all, rest) = postcard::take_from_bytes::<Vec<Self>>(bytes).ok()?;
        let names: Vec<Option<String>> = postcard::from_bytes(rest).unwrap_or_default();
        all.iter_mut().zip(names).for_each(|(process, name)| process.name = name);
        Some(all)
    }
}
