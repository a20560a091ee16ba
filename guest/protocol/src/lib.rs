//! The frames that the monitor and the guest's init exchange over the call channel.
//!
//! The channel is one vsock stream, which init opens to [`PORT`] on the host once it is ready. The
//! monitor itself is the host's end, so the connection is part of every snapshot and outlives any
//! rollback.
//!
//! Old snapshots hold old inits, and the encoding is positional. So a variant is never changed or
//! moved: add a new one at the end, and raise [`VERSION`].

#![no_std]

extern crate alloc;

mod cell;
mod files;
mod frame;
pub mod network;
mod task;

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

pub use cell::{
    Cell, CellEnd, CellEvent, MAX_CELL_ANSWER, MAX_CELL_DISPLAYS, MAX_CELL_EVENTS, MAX_CELL_OUTPUT,
    MAX_CELL_REPORT, pack, unpack,
};
pub use files::{ESCAPED_FILES, FileEntry, MAX_ENTRIES, Selection, files_command, unescape};
pub use frame::{Frame, FrameError};
pub use task::{Logged, Process, Resource, Setting, Size, Start, Task};

/// The host's vsock port for the call channel.
pub const PORT: u32 = 0xC099_1CE0;
/// What [`Reply::Hello`] announces.
pub const VERSION: u32 = 3;
/// Init's own program, in any image. A call of `[INIT, "service", ARGV…]` is a connection to the
/// service `ARGV`, and one of `[INIT, "cell", LANGUAGE]` runs a [`Cell`].
pub const INIT: &str = "/proc/1/exe";
/// The exit code of a `files` command of init's whose path does not exist.
pub const NO_SUCH_FILE: i32 = 3;
/// A Unix socket in this folder, named after a port, takes the host's connections to that port.
pub const PORT_SOCKETS: &str = "/run/coppice-ports";
/// The exit code of `[INIT, "connect", PORT]`, a TCP connection to `localhost`, if that is refused,
/// and of `[INIT, "listening", PORT]`, if nothing begins to listen within a moment.
pub const NOBODY_LISTENS: i32 = 3;
/// In a call's or a cell's environment, names the sandbox's working folder, which is then created if
/// it is missing. The program does not get the variable.
pub const WORKDIR: &str = "COPPICE_WORKDIR";
/// The exit code of a call that its time limit ended.
pub const TIMED_OUT: i32 = 124;
/// The most bytes of input or output in one frame.
pub const MAX_CHUNK: usize = 32 << 10;
/// The longest encoded request: room for all the arguments that Linux accepts.
pub const MAX_REQUEST: usize = 4 << 20;
/// The longest encoded reply.
pub const MAX_REPLY: usize = 64 << 10;

/// From the monitor to init.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Begins the frame's epoch, after boot and after every restore. Init reseeds the kernel and
    /// sets the clock before it reads on, and starts no call in an epoch for which that failed.
    /// Calls of earlier epochs run on, with their input closed and nobody listening.
    Begin(Begin),
    /// Starts the frame's call. It ends with one [`Reply::Exit`] or [`Reply::Failed`].
    Exec(Exec),
    /// More input for the call.
    Stdin(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The end of the call's input.
    CloseStdin,
    /// Kills every process of the call.
    Kill,
    /// Asks for a [`Reply::Pong`] with the same epoch and call.
    Ping,
    /// As [`Request::Exec`], with more to say.
    Start(Start),
    /// The host has room for this many more bytes of the call's output.
    Credit(u32),
    /// Changes the size of the call's terminal.
    Resize(Size),
    /// Sends this signal to every process of the call.
    Signal(u8),
    /// Stops every process of a user's, ahead of a snapshot, and answers [`Reply::Frozen`]. This and
    /// the next are only for an init that has sent [`Reply::Processes`].
    Freeze,
    /// Lets them go on, unless the frame's epoch could not be begun.
    Thaw,
}

/// What makes a restored guest unlike every other copy of its snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Begin {
    /// Fresh entropy from the host.
    pub seed: [u8; 32],
    /// The wall time, in nanoseconds since 1970.
    pub now_ns: u64,
    /// The sandbox's hostname.
    pub hostname: String,
    /// The sandbox's `/etc/machine-id`.
    pub machine_id: [u8; 16],
}

/// A program to run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exec {
    /// What to run.
    pub program: Program,
    /// Set over the default environment.
    pub env: Vec<(String, String)>,
    /// The working directory; by default the user's home.
    pub cwd: Option<String>,
    /// `name`, `uid`, or either with `:group`; by default root.
    pub user: Option<String>,
    /// Whether [`Request::Stdin`] frames follow. If not, the input is empty.
    pub stdin: bool,
    /// When to kill every process of the call.
    pub timeout_ms: Option<u64>,
    /// The most bytes to send of each output stream. The rest is read and dropped.
    pub output_limit: u64,
    /// The wall time, in nanoseconds since 1970, in case the host's clock has stepped.
    pub now_ns: u64,
}

/// The two ways to name a program.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Program {
    /// A program, found through `PATH`, and its arguments.
    Argv(Vec<String>),
    /// A command for `bash -c`, or for `sh -c` in an image without bash.
    Shell(String),
}

/// From init to the monitor. Each carries the epoch and call of the request that it answers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// The first frame on the channel, with epoch and call 0. It also comes ahead of every
    /// [`Reply::Pong`].
    Hello {
        /// Init's [`VERSION`].
        version: u32,
    },
    /// Output on the call's stdout.
    Stdout(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Output on the call's stderr.
    Stderr(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The call's first process has ended, and all that it wrote has been sent.
    Exit(Exit),
    /// The call was not started, for this reason.
    Failed(String),
    /// Init is alive.
    Pong {
        /// Whether any process that a call started is still there.
        busy: bool,
    },
    /// Init has room for this many more bytes of the call's input.
    Credit(u32),
    /// Comes ahead of [`Reply::Exit`], if the call ran out of something other than memory.
    Exceeded(Resource),
    /// Ends a [`Task`] whose process does not exist.
    Unknown,
    /// Whether anything of a user's would run on if no call were under way. From version 3 it comes
    /// after the hello and at each change, ahead of the end of a call that made it true.
    Processes(bool),
    /// No process of a user's takes another step until [`Request::Thaw`].
    Frozen,
    /// Comes ahead of the end of a [`Task::Follow`]: where to go on in stdout and in stderr.
    Offsets([u64; 2]),
    /// Comes ahead of [`Reply::Exit`], if the call ended on a signal that the host had sent.
    Stopped,
    /// A copy of what a background process has written, which a rollback cannot take from the host.
    /// It belongs to no epoch or call.
    Logged(Logged),
    /// The process with this id has been removed, with its log. It belongs to no epoch or call.
    Forgotten(u64),
}

/// How a call ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell has it: the exit status, 128 plus a signal, 126 or 127 for a program that cannot
    /// be run or found, and 124 after a timeout.
    pub code: i32,
    /// The time limit ended it.
    pub timed_out: bool,
    /// The kernel killed one of its processes for lack of memory.
    pub out_of_memory: bool,
    /// Output beyond the limit was dropped.
    pub truncated: bool,
}
