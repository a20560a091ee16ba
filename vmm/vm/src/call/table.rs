//! The calls that are under way in a VM, and their output so far.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use coppice_protocol::{Reply, Resource};

use super::end::{CallEnd, Finished, Output};
use super::request::{CallRequest, Opening};
use super::stream::CallStream;

#[derive(Default)]
pub struct CallTable {
    calls: HashMap<u64, Pending>,
    last_id: u64,
}

struct Pending {
    output: Output,
    limit: usize,
    atomic: bool,
    stream: Option<Arc<CallStream>>,
    keeps_streamed: bool,
    exceeded: Option<Resource>,
    caller: SyncSender<Option<Finished>>,
}

impl CallTable {
    /// Enters a call, whose end goes to `caller`.
    pub fn add(&mut self, request: CallRequest, caller: SyncSender<Option<Finished>>) -> Opening {
        let CallRequest { task, stdin, close_stdin, limit, atomic, stream, keeps_streamed } =
            request;
        if let Some(stream) = &stream {
            stream.add_credit(0_i64.saturating_sub_unsigned(stdin.len() as u64));
        }
        self.last_id += 1;
        let id = self.last_id;
        let streams = stream.is_some();
        let output = Output::default();
        let call =
            Pending { output, limit, atomic, stream, keeps_streamed, exceeded: None, caller };
        self.calls.insert(id, call);
        Opening { id, task, stdin, close_stdin, streams }
    }

    pub fn deliver(&mut self, id: u64, reply: Reply) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        match reply {
            Reply::Exit(exit) => {
                let end = CallEnd::Exited(exit, call.exceeded);
                self.end(id, end);
            }
            Reply::Failed(why) => self.end(id, CallEnd::Refused(why)),
            Reply::Unknown => self.end(id, CallEnd::Unknown),
            Reply::Stdout(bytes) => call.append(&bytes, |output| &mut output.stdout),
            Reply::Stderr(bytes) => call.append(&bytes, |output| &mut output.stderr),
            Reply::Offsets(offsets) => call.output.offsets = Some(offsets),
            Reply::Stopped => call.output.stopped = true,
            Reply::Exceeded(resource) => call.exceeded = Some(resource),
            Reply::Credit(bytes) => {
                call.stream.iter().for_each(|stream| stream.add_credit(bytes.into()));
            }
            _ => {}
        }
    }

    pub fn end(&mut self, id: u64, end: CallEnd) {
        if let Some(call) = self.calls.remove(&id) {
            call.finish(end);
        }
    }

    pub fn end_all(&mut self, end: &CallEnd) {
        self.calls.drain().for_each(|(_, call)| call.finish(end.clone()));
    }

    pub fn is_open(&self, id: u64) -> bool {
        self.calls.contains_key(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn has_atomic_call(&self) -> bool {
        self.calls.values().any(|call| call.atomic)
    }
}

impl Pending {
    fn append(&mut self, bytes: &[u8], stream: fn(&mut Output) -> &mut Vec<u8>) {
        let limit = self.limit;
        let append = |output: &mut Output| {
            let kept = stream(output);
            let room = limit - kept.len();
            kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
            output.truncated |= bytes.len() > room;
        };
        if self.stream.is_none() || self.keeps_streamed {
            append(&mut self.output);
        }
        if let Some(stream) = &self.stream {
            // A reader makes room again, but must not get what follows a hole.
            stream.receive(|unread| {
                if !unread.truncated {
                    append(unread);
                }
            });
        }
    }

    fn finish(self, end: CallEnd) {
        // There is room for this one message, and a caller who has gone needs none.
        let _ = self.caller.try_send(Some(Finished { end, output: self.output }));
    }
}
