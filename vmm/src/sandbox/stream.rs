//! Calls whose input and output flow while they run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use coppice_protocol::{Request, Size};

use super::processes::check_signal;
use super::{Call, Outcome, Sandbox};
use crate::error::{ErrorKind, Result, host};
use crate::threads::Role;
use crate::vm::CallStream;

/// A call in progress. One thread may write while another reads. Dropping it cancels the call.
///
/// A call that is not read waits, and holds up no other. So does a writer whose call does not read.
/// Methods that wait ask their `give_up` every so often, and cancel the call if it says so.
pub struct Stream {
    stream: Arc<CallStream>,
    cancelled: Arc<AtomicBool>,
    runner: parking_lot::Mutex<Option<JoinHandle<Result<Outcome>>>>,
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
        let (stream, cancelled) = (Arc::<CallStream>::default(), Arc::<AtomicBool>::default());
        let call_request = call.to_request(Some(stream.clone()))?;
        let (sandbox, theirs, flag) = (self.clone(), stream.clone(), cancelled.clone());
        let runner = Role::Control.spawn("call", move || {
            let outcome =
                sandbox.exec_request(&call, call_request, &|| flag.load(Ordering::Relaxed));
            let dropped = theirs.end();
            outcome.and_then(|it| judge(Outcome { truncated: it.truncated || dropped, ..it }))
        });
        let runner = Some(runner.map_err(host("start a thread for the call"))?).into();
        Ok(Stream { stream, cancelled, runner })
    }
}

impl Stream {
    /// Waits for output. After `None`, ask [`Self::finish`].
    pub fn read(&self, give_up: &dyn Fn() -> bool) -> Option<Chunk> {
        let (stdout, stderr) = self.stream.read(&|| self.cancel_if(give_up()))?;
        Some(Chunk { stdout, stderr })
    }

    /// Gives input to an [interactive](Call::interactive) call. Returns false if it is over.
    pub fn write(&self, bytes: &[u8], give_up: &dyn Fn() -> bool) -> bool {
        !self.cancel_if(false) && self.stream.write(bytes, &|| self.cancel_if(give_up()))
    }

    /// Ends its input. On a terminal this types Control-D.
    pub fn close_input(&self, give_up: &dyn Fn() -> bool) {
        self.send(Request::CloseStdin, give_up);
    }

    /// Changes the size of its terminal, if it has one.
    pub fn resize(&self, size: Size, give_up: &dyn Fn() -> bool) {
        self.send(Request::Resize(size), give_up);
    }

    /// Sends a signal to all its processes.
    pub fn signal(&self, signal: u8, give_up: &dyn Fn() -> bool) -> Result<()> {
        check_signal(signal).map(|()| self.send(Request::Signal(signal), give_up))
    }

    /// Kills the call, and rolls it back if it is atomic. One that attached only lets go.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// Waits for the call's end, once. The outcome holds no output.
    pub fn finish(&self) -> Result<Outcome> {
        let outcome = self.runner.lock().take().and_then(|runner| runner.join().ok());
        outcome.unwrap_or_else(|| Err(ErrorKind::WrongState.because("the call is finished")))
    }

    fn send(&self, request: Request, give_up: &dyn Fn() -> bool) {
        if !self.cancel_if(false) {
            self.stream.send(request, &|| self.cancel_if(give_up()));
        }
    }

    /// Returns whether it is cancelled.
    fn cancel_if(&self, wanted: bool) -> bool {
        self.cancelled.fetch_or(wanted, Ordering::Relaxed) || wanted
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.cancel();
    }
}
