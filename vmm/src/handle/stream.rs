//! Calls whose input and output flow while they run.

use std::sync::Arc;
use std::thread::JoinHandle;

use coppice_api::{ErrorKind, Result, host};
use coppice_confine::monitor::Role;
use coppice_protocol::{Request, Size};
use coppice_vm::{CallStream, CancelToken};

use super::Sandbox;
use crate::sandbox::{Call, Outcome};

/// A call in progress. One thread may write while another reads. Dropping it cancels the call.
///
/// A call that is not read waits, and holds up no other. So does a writer whose call does not read.
pub struct Stream {
    stream: Arc<CallStream>,
    cancel: CancelToken,
    runner: parking_lot::Mutex<Option<JoinHandle<Result<Outcome>>>>,
    /// The sandbox, if this is a connection or an attachment. Those carry many answers before they end.
    answering: Option<Sandbox>,
}

/// What a call has written since the last [`Stream::read`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Chunk {
    /// On its stdout, or its terminal.
    pub stdout: Vec<u8>,
    /// On its stderr.
    pub stderr: Vec<u8>,
}

impl Sandbox {
    /// Starts a call, whose output has no limit but [`Call::limits`].
    pub fn stream(&self, call: Call) -> Result<Stream> {
        self.stream_and(call, Ok)
    }

    /// The same, for a call whose outcome means something else.
    pub(super) fn stream_and(
        &self,
        call: Call,
        judge: impl FnOnce(Outcome) -> Result<Outcome> + Send + 'static,
    ) -> Result<Stream> {
        self.inner.report_loss()?;
        let stream = Arc::<CallStream>::default();
        let cancel = CancelToken::child_of(&[&self.cancel]);
        let request = call.to_request(Some(stream.clone()))?;
        let sandbox = Self { cancel: cancel.clone(), ..self.clone() };
        let answering = (!call.holds_gate).then(|| sandbox.clone());
        let runners_stream = stream.clone();
        let runner = Role::Control.spawn("call", move || {
            let outcome = sandbox.begin_change().and_then(|_change| {
                sandbox.durability.make_room();
                sandbox.inner.exec(&call, request, &sandbox.cancel)
            });
            let dropped = runners_stream.end();
            outcome.and_then(|it| judge(Outcome { truncated: it.truncated || dropped, ..it }))
        });
        let runner = Some(runner.map_err(host("start a thread for the call"))?).into();
        Ok(Stream { stream, cancel, runner, answering })
    }
}

impl Stream {
    /// Waits for output. After `None`, ask [`Self::finish`].
    pub fn read(&self) -> Option<Chunk> {
        let (stdout, stderr) = self.stream.read()?;
        if let Some(sandbox) = &self.answering {
            sandbox.durability.catch_up(&sandbox.inner, &self.cancel);
            sandbox.inner.note_answer();
        }
        Some(Chunk { stdout, stderr })
    }

    /// Gives input to an [interactive](Call::interactive) call. Returns false if it is over.
    pub fn write(&self, bytes: &[u8]) -> bool {
        !self.cancel.is_cancelled() && self.stream.write(bytes)
    }

    /// Ends its input. On a terminal this types Control-D.
    pub fn close_input(&self) {
        self.send(Request::CloseStdin);
    }

    /// Changes the size of its terminal, if it has one.
    pub fn resize(&self, size: Size) {
        self.send(Request::Resize(size));
    }

    /// Sends a signal to all its processes.
    pub fn signal(&self, signal: u8) -> Result<()> {
        check_signal(signal).map(|()| self.send(Request::Signal(signal)))
    }

    /// Kills the call, and rolls it back if it is atomic. One that attached only lets go.
    pub fn cancel(&self) {
        self.cancel.cancel();
    }

    /// Waits for the call's end, once. The outcome holds no output.
    pub fn finish(&self) -> Result<Outcome> {
        let outcome = self.runner.lock().take().and_then(|runner| runner.join().ok());
        outcome.unwrap_or_else(|| Err(ErrorKind::WrongState.because("the call is finished")))
    }

    fn send(&self, request: Request) {
        if !self.cancel.is_cancelled() {
            self.stream.send(request);
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.cancel();
    }
}

pub(super) fn check_signal(signal: u8) -> Result<()> {
    match signal {
        1..=31 => Ok(()),
        _ => Err(ErrorKind::BadRequest.because(format_args!("a signal is 1 to 31, not {signal}"))),
    }
}
