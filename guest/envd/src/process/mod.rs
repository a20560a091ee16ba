//! Commands and terminals. A process outlives the stream that started it, and is found by its pid.

mod messages;
mod spawn;

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tokio::process::Child;
use tokio::time::Instant;

use crate::error::{Code, Result, invalid};
use crate::pipe::Pipe;
use crate::rpc::{self, Messages};
use crate::user::User;
use messages::{Control, Input, Selector, Start, StreamedInput};

/// Those that run, by pid.
#[derive(Default)]
pub struct Processes(Mutex<BTreeMap<u32, Arc<Process>>>);

struct Process {
    pid: u32,
    request: Start,
    /// Held through a write, so that each arrives in one piece.
    input: tokio::sync::Mutex<Option<Arc<Pipe>>>,
    outputs: Vec<(&'static str, Arc<Pipe>)>,
    listeners: Mutex<Vec<rpc::Sender>>,
}

impl Processes {
    /// The process is killed at the `deadline`, even if nobody listens by then.
    pub fn start(
        self: &Arc<Self>,
        request: Start,
        user: &User,
        deadline: Option<Instant>,
    ) -> Result<rpc::Receiver> {
        let (mut child, streams) = spawn::spawn(&request, user)?;
        let process = Arc::new(Process {
            pid: child.id().unwrap_or_default(),
            request,
            input: streams.input.into(),
            outputs: streams.outputs,
            listeners: Mutex::default(),
        });
        let events = process.listen();
        self.0.lock().insert(process.pid, process.clone());
        let all = self.clone();
        tokio::spawn(async move {
            let ended = rpc::until(deadline, process.relay(&mut child)).await.flatten();
            if ended.is_err() {
                process.signal(Signal::KILL);
                let _ = child.wait().await;
            }
            all.0.lock().remove(&process.pid);
            process.finish(ended).await;
        });
        Ok(events)
    }

    /// Its output from now on.
    pub fn connect(&self, request: &Control) -> Result<rpc::Receiver> {
        Ok(self.find(&request.process)?.listen())
    }

    pub fn list(&self) -> Value {
        let describe = |process: &Arc<Process>| json!({"pid": process.pid, "config": process.request.process, "tag": process.request.tag});
        json!({"processes": self.0.lock().values().map(describe).collect::<Value>()})
    }

    pub fn resize(&self, request: &Control) -> Result<Value> {
        let process = self.find(&request.process)?;
        if let Some(terminal) = request.pty {
            spawn::resize(&process.outputs[0].1, terminal.size)
                .map_err(|_| invalid("the process has no terminal"))?;
        }
        Ok(json!({}))
    }

    pub async fn send_input(&self, request: Control) -> Result<Value> {
        self.find(&request.process)?.write(request.input).await.map(|()| json!({}))
    }

    pub async fn stream_input(&self, mut messages: Messages) -> Result<()> {
        let mut process = None;
        while let Some(StreamedInput { start, data }) = messages.next().await? {
            if let Some(start) = start {
                process = Some(self.find(&start.process)?);
            } else if let Some(data) = data {
                let process =
                    process.as_ref().ok_or_else(|| invalid("the input names no process"))?;
                process.write(data.input).await?;
            }
        }
        Ok(())
    }

    pub async fn close_stdin(&self, request: &Control) -> Result<Value> {
        let process = self.find(&request.process)?;
        if process.request.pty.is_some() {
            return Err(invalid("a terminal's input cannot be closed: send Control-D"));
        }
        *process.input.lock().await = None;
        Ok(json!({}))
    }

    pub fn signal(&self, request: &Control) -> Result<Value> {
        let signal = match request.signal.as_str() {
            "SIGNAL_SIGKILL" => Signal::KILL,
            "SIGNAL_SIGTERM" => Signal::TERM,
            other => return Err(invalid(format_args!("there is no signal {other:?}"))),
        };
        self.find(&request.process)?.signal(signal);
        Ok(json!({}))
    }

    fn find(&self, wanted: &Selector) -> Result<Arc<Process>> {
        let is_wanted = |process: &&Arc<Process>| {
            wanted.pid == Some(process.pid)
                || wanted.tag.is_some() && wanted.tag == process.request.tag
        };
        self.0.lock().values().find(is_wanted).cloned().ok_or_else(|| {
            let name = wanted.tag.clone().unwrap_or_else(|| wanted.pid.unwrap_or(0).to_string());
            Code::NotFound.because(format_args!("there is no process {name}"))
        })
    }
}

impl Process {
    fn listen(&self) -> rpc::Receiver {
        let (sender, receiver) = rpc::channel();
        let _ = sender.try_send(Ok(json!({"event": {"start": {"pid": self.pid}}})));
        let mut listeners = self.listeners.lock();
        listeners.retain(|listener| !listener.is_closed());
        listeners.push(sender);
        receiver
    }

    /// Reaches what it started too, unless that has left its group.
    fn signal(&self, signal: Signal) {
        if let Some(group) = Pid::from_raw(self.pid.cast_signed()) {
            // It may be ending by itself.
            let _ = kill_process_group(group, signal);
        }
    }

    async fn write(&self, input: Input) -> Result<()> {
        let bytes = input.decode()?;
        let pipe = self.input.lock().await;
        let pipe = pipe.as_ref().ok_or_else(|| invalid("the process's input is closed"))?;
        Ok(pipe.write_all(&bytes).await?)
    }

    /// Passes its output on until it ends. A listener that falls behind holds it up.
    async fn relay(&self, child: &mut Child) -> Result<ExitStatus> {
        let (_, first) = &self.outputs[0];
        let second = async || match self.outputs.get(1) {
            Some((_, pipe)) => pipe.read_or_wait().await,
            None => std::future::pending().await,
        };
        loop {
            let (stream, bytes) = tokio::select! {
                status = child.wait() => return Ok(status?),
                bytes = first.read_or_wait() => (0, bytes),
                bytes = second() => (1, bytes),
            };
            self.emit_output(self.outputs[stream].0, &bytes).await;
        }
    }

    async fn finish(&self, ended: Result<ExitStatus>) {
        for (stream, pipe) in &self.outputs {
            self.emit_output(stream, &pipe.take_held()).await;
        }
        self.emit(ended.map(|status| json!({"event": {"end": ending(status)}}))).await;
        self.listeners.lock().clear();
        // What it left behind must neither block nor get a SIGPIPE.
        let close_input = async { *self.input.lock().await = None };
        tokio::join!(close_input, join_all(self.outputs.iter().map(|(_, pipe)| pipe.drain())));
    }

    async fn emit_output(&self, stream: &str, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.emit(Ok(json!({"event": {"data": {stream: BASE64_STANDARD.encode(bytes)}}})))
                .await;
        }
    }

    async fn emit(&self, event: Result<Value>) {
        let listeners = self.listeners.lock().clone();
        for listener in listeners {
            // It may have left.
            let _ = listener.send(event.clone()).await;
        }
    }
}

fn ending(status: ExitStatus) -> Value {
    let words = match status.signal() {
        Some(signal) => format!("killed by signal {signal}"),
        None => format!("exit status {}", status.code().unwrap_or_default()),
    };
    json!({
        "exitCode": status.code().unwrap_or(-1),
        "exited": status.code().is_some(),
        "status": words,
        "error": (!status.success()).then_some(&words),
    })
}
