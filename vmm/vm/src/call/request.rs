//! What a call asks of init.

use std::sync::Arc;

use coppice_api::{Error, ErrorKind, Result};
use coppice_protocol::{MAX_CHUNK, Request, Setting, Start, Task};
use serde::{Deserialize, Serialize};

use super::stream::CallStream;

/// How much of a streaming call's output may be on its way to the client.
const WINDOW: u32 = 256 << 10;
/// The most bytes that may wait for a guest that is not reading.
pub const MAX_BACKLOG: usize = 64 << 20;

/// A call, ready to be sent.
pub struct CallRequest {
    /// What init is to do.
    pub task: Task,
    /// Its first input.
    pub stdin: Vec<u8>,
    /// No more follows.
    pub close_stdin: bool,
    /// The most output to hold of each stream.
    pub limit: usize,
    /// It is undone if the guest stops under it, so that is no news.
    pub atomic: bool,
    /// Where its output goes as it comes.
    pub stream: Option<Arc<CallStream>>,
    /// Its outcome has that output too.
    pub keeps_streamed: bool,
}

/// The part of a call that goes to its VM.
#[derive(Serialize, Deserialize)]
pub struct Opening {
    pub id: u64,
    pub task: Task,
    #[serde(with = "serde_bytes")]
    pub stdin: Vec<u8>,
    pub close_stdin: bool,
    pub streams: bool,
}

/// What is sent to init later, and has no answer.
#[derive(Serialize, Deserialize)]
pub enum Tell {
    Call(u64, Box<Request>),
    /// Nobody waits for this call any more.
    Abandon(u64),
    Ping,
}

pub fn too_much_input() -> Error {
    let mib = MAX_BACKLOG >> 20;
    ErrorKind::OverBudget
        .because(format_args!("over {mib} MiB of input would be waiting for the guest"))
}

/// A sandbox keeps the init that it was made with, which cannot do `this`.
pub fn init_too_old(this: &str) -> Error {
    ErrorKind::WrongState.because(format_args!(
        "this sandbox is from an earlier release, whose init cannot {this}; copy its files to a new one"
    ))
}

impl Opening {
    /// The requests that start it. An init of the first release `keeps_no_log` of its processes.
    pub fn requests(self, keeps_no_log: bool, now_ns: u64) -> Result<Vec<Request>> {
        let mut task = match self.task {
            Task::Follow { process, timeout_ms, output_limit, .. } if keeps_no_log => {
                Task::Attach { process, timeout_ms, output_limit }
            }
            Task::RunNamed(..) if keeps_no_log => return Err(init_too_old("name a process")),
            task => task,
        };
        if let Some(exec) = task.exec_mut() {
            exec.now_ns = now_ns;
        }
        let window = self.streams.then_some(WINDOW);
        let first = match task {
            Task::Run(exec, setting) if window.is_none() && setting == Setting::default() => {
                Request::Exec(exec)
            }
            task => Request::Start(Start { task, window }),
        };
        let input = self.stdin.chunks(MAX_CHUNK).map(|chunk| Request::Stdin(chunk.into()));
        let end = self.close_stdin.then_some(Request::CloseStdin);
        Ok([first].into_iter().chain(input).chain(end).collect())
    }
}
