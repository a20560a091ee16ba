//! What a call asks of init, in the words of whichever version it is.

use std::sync::Arc;

use coppice_protocol::{MAX_CHUNK, Request, Setting, Start, Task};

use super::CallStream;

/// How much of a streaming call's output may be on its way to the client.
const WINDOW: u32 = 256 << 10;

pub struct CallRequest {
    pub task: Task,
    /// Its first input.
    pub stdin: Vec<u8>,
    /// No more follows.
    pub close_stdin: bool,
    /// The most output to hold of each stream.
    pub limit: usize,
    pub atomic: bool,
    /// Where its output goes as it comes.
    pub stream: Option<Arc<CallStream>>,
}

impl CallRequest {
    /// Whether every init takes it in the same words.
    pub(super) fn is_plain(&self) -> bool {
        self.stream.is_none()
            && matches!(self.task, Task::Run(_, setting) if setting == Setting::default())
    }

    /// `None` if an init of version 1 is to be asked for more than it can do. It can stream, though
    /// with no flow control.
    pub(super) fn requests(self, version: Option<u32>, now_ns: u64) -> Option<Vec<Request>> {
        let version_2 = !self.is_plain() && version >= Some(2);
        let mut task = match self.task {
            Task::Follow { process, timeout_ms, output_limit, .. } if version < Some(3) => {
                Task::Attach { process, timeout_ms, output_limit }
            }
            task => task,
        };
        if let Task::Run(exec, _) = &mut task {
            exec.now_ns = now_ns;
        }
        let first = match task {
            task if version_2 => {
                Request::Start(Start { task, window: self.stream.is_some().then_some(WINDOW) })
            }
            Task::Run(exec, setting) if setting == Setting::default() => Request::Exec(exec),
            _ => return None,
        };
        if let Some(stream) = &self.stream {
            let credit = if version_2 { 0 } else { i64::MAX };
            stream.add_credit(credit.saturating_sub_unsigned(self.stdin.len() as u64));
        }
        let input = self.stdin.chunks(MAX_CHUNK).map(|chunk| Request::Stdin(chunk.into()));
        let end = self.close_stdin.then_some(Request::CloseStdin);
        Some([first].into_iter().chain(input).chain(end).collect())
    }
}
