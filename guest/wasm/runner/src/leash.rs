//! What ends a call from outside: its time limit, and its client.

use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use coppice_wasm_wire::End;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use wasmtime::Result;

use crate::engine::TICK;
use crate::host::Halt;

#[derive(Clone)]
pub struct Leash {
    pub deadline: Option<Instant>,
    pub client: Arc<UnixStream>,
}

impl Leash {
    /// Whether time is up or the client has gone. One that has only finished sending is still there.
    pub fn is_taut(&self) -> bool {
        let mut watched = [PollFd::new(&self.client, PollFlags::empty())];
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
            || poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Wasm yields at every tick and host functions wait asynchronously, so dropping the work stops
    /// it wherever it is.
    pub async fn lead<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = pin!(work);
        loop {
            match tokio::time::timeout(TICK, &mut work).await {
                Ok(done) => return done,
                Err(_) if self.is_taut() => return Err(Halt(End::TimedOut).into()),
                Err(_) => {}
            }
        }
    }
}
