//! Keeping clients from taking the descriptors that running and saving sandboxes need.
//!
//! When there are too many connections, the one that has waited longest for a request is closed. Some
//! places are only for such, so there is always room for a client that has come to shut us down.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use rustix::net::{SendFlags, send};
use rustix::process::{Resource, getrlimit};

const MOST: u64 = 4096;
/// They get one in so many of the process's descriptors. The store and the VMs have the rest.
const SHARE: u64 = 4;
/// Places that no lease or request may keep.
const SPARE: usize = 16;

pub struct Connections {
    /// How many may be busy.
    limit: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    open: usize,
    busy: usize,
    /// Those that wait for a request, longest first, each with its last words.
    idle: BTreeMap<u64, (Arc<UnixStream>, Refusal)>,
    tickets: u64,
}

/// How to tell a client why it is turned away.
pub type Refusal = fn(&str) -> Vec<u8>;

/// An open connection.
pub struct Connection {
    all: Arc<Connections>,
    pub stream: Arc<UnixStream>,
    refusal: Refusal,
    /// Its place among the idle ones, unless it is busy.
    ticket: Option<u64>,
}

impl Connections {
    pub fn within_limits() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let limit = (descriptors / SHARE).min(MOST) as usize;
        Self { limit, state: Mutex::default(), changed: Condvar::new() }
    }

    /// Makes room for a new connection, which starts out idle.
    pub fn admit(self: &Arc<Self>, stream: UnixStream, refusal: Refusal) -> Connection {
        let mut state = self.state.lock();
        while state.open >= self.limit + SPARE {
            let is_one_closing = state.open > state.busy + state.idle.len();
            if !is_one_closing && let Some((_, (oldest, refusal))) = state.idle.pop_first() {
                let _ = send(
                    &oldest,
                    &refusal(&self.full()),
                    SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
                );
                let _ = oldest.shutdown(Shutdown::Both);
            }
            self.changed.wait(&mut state);
        }
        state.open += 1;
        let stream = Arc::new(stream);
        let ticket = Some(state.add_idle(&stream, refusal));
        Connection { all: self.clone(), stream, refusal, ticket }
    }

    fn full(&self) -> String {
        format!("there are already {} connections", self.limit)
    }
}

impl State {
    fn add_idle(&mut self, stream: &Arc<UnixStream>, refusal: Refusal) -> u64 {
        self.tickets += 1;
        self.idle.insert(self.tickets, (stream.clone(), refusal));
        self.tickets
    }
}

impl Connection {
    /// Keeps it open for a request that has arrived, or gives the reply that is to be its last. A
    /// `vital` request may take a spare place.
    pub fn begin(&mut self, vital: bool) -> Result<(), Vec<u8>> {
        let Some(ticket) = self.ticket else { return Ok(()) };
        let mut state = self.all.state.lock();
        let has_room = vital || state.busy < self.all.limit;
        if !has_room || state.idle.remove(&ticket).is_none() {
            return Err((self.refusal)(&self.all.full()));
        }
        state.busy += 1;
        self.ticket = None;
        Ok(())
    }

    /// It holds nothing, and waits for its next request.
    pub fn rest(&mut self) {
        if self.ticket.is_none() {
            let mut state = self.all.state.lock();
            state.busy -= 1;
            self.ticket = Some(state.add_idle(&self.stream, self.refusal));
            self.all.changed.notify_all();
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut state = self.all.state.lock();
        match self.ticket {
            Some(ticket) => drop(state.idle.remove(&ticket)),
            None => state.busy -= 1,
        }
        state.open -= 1;
        self.all.changed.notify_all();
    }
}
