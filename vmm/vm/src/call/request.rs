//! What a call asks of init.

use std::sync::Arc;

use coppice_protocol::{MAX_CHUNK, Request, Setting, Start, Task};

use super::stream::CallStream;

/// How much of a streaming call's output may be on its way to the client.
const WINDOW: u32 = 256 << 10;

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
}

impl CallRequest {
    /// The requests that start it. An init of the first release `keeps_no_log` of its processes.
    pub(crate) fn requests(self, keeps_no_log: bool, now_ns: u64) -> Vec<Request> {
        let mut task = match self.task {
            Task::Follow { process, timeout_ms, output_limit, .. } if keeps_no_log => {
                Task::Attach { process, timeout_ms, output_limit }
            }
            task => task,
        };
        if let Task::Run(exec, _) = &mut task {
            exec.now_ns = now_ns;
        }
        let window = self.stream.is_some().then_some(WINDOW);
        let first = match task {
            Task::Run(exec, setting) if window.is_none() && setting == Setting::default() => {
                Request::Exec(exec)
            }
            task => Request::Start(Start { task, window }),
        };
        if let Some(stream) = &self.stream {
            stream.add_credit(0_i64.saturating_sub_unsigned(self.stdin.len() as u64));
        }
        let input = self.stdin.chunks(MAX_CHUNK).map(|chunk| Request::Stdin(chunk.into()));
        let end = self.close_stdin.then_some(Request::CloseStdin);
        [first].into_iter().chain(input).chain(end).collect()
    }
}
