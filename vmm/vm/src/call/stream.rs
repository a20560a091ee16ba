//! Where a streaming call's input and output meet the channel.

use std::sync::Weak;

use coppice_protocol::{MAX_CHUNK, Request};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::end::Output;

/// Where a running call's requests go.
pub trait CallInput: Send + Sync {
    /// Sends init a request about a call. Returns false if the call is over.
    fn tell_call(&self, id: u64, request: Request) -> bool;
}

type Route = (Weak<dyn CallInput>, u64);

/// The input and output of a streaming call. Every wait is over once the call has [ended](Self::end).
#[derive(Default)]
pub struct CallStream {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The call's bus and id, once init has been asked to start it.
    route: Option<Route>,
    unread: Output,
    /// How much input init has room for.
    credit: i64,
    ended: bool,
}

impl CallStream {
    pub(crate) fn connect(&self, bus: Weak<dyn CallInput>, id: u64) {
        self.update(|state| state.route = Some((bus, id)));
    }

    pub(crate) fn add_credit(&self, bytes: i64) {
        self.update(|state| state.credit = state.credit.saturating_add(bytes));
    }

    pub(crate) fn receive(&self, append: impl FnOnce(&mut Output)) {
        self.update(|state| append(&mut state.unread));
    }

    /// Says that the call is over. Returns whether any output was dropped.
    pub fn end(&self) -> bool {
        self.update(|state| state.ended = true);
        self.state.lock().unread.truncated
    }

    /// Takes the stdout and stderr that have come, and has init send more. `None` is their end.
    pub fn read(&self) -> Option<(Vec<u8>, Vec<u8>)> {
        let mut state = self.wait(State::has_output)?;
        let len = state.unread.len();
        let route = state.route.clone();
        let Output { stdout, stderr, .. } = &mut state.unread;
        let output = (std::mem::take(stdout), std::mem::take(stderr));
        drop(state);
        tell(route, Request::Credit(len as u32));
        Some(output)
    }

    /// Sends input as init has room for it. Returns false if the call ended first.
    pub fn write(&self, mut bytes: &[u8]) -> bool {
        while !bytes.is_empty() {
            let has_room = |state: &State| state.takes_requests() && state.credit > 0;
            let Some(mut state) = self.wait(has_room) else { return false };
            let (chunk, rest) = bytes.split_at(bytes.len().min(MAX_CHUNK));
            state.credit = state.credit.saturating_sub_unsigned(chunk.len() as u64);
            let route = state.route.clone();
            drop(state);
            if !tell(route, Request::Stdin(chunk.into())) {
                return false;
            }
            bytes = rest;
        }
        true
    }

    /// Sends a request once the call has started, unless it has ended.
    pub fn send(&self, request: Request) {
        let route = self.wait(State::takes_requests).and_then(|state| state.route.clone());
        tell(route, request);
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    fn wait(&self, ready: impl Fn(&State) -> bool) -> Option<MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        while !ready(&state) {
            if state.ended {
                return None;
            }
            self.changed.wait(&mut state);
        }
        Some(state)
    }
}

impl State {
    /// Output can come before the route by which to ask for more.
    fn has_output(&self) -> bool {
        self.unread.len() > 0 && (self.route.is_some() || self.ended)
    }

    fn takes_requests(&self) -> bool {
        self.route.is_some() && !self.ended
    }
}

fn tell(route: Option<Route>, request: Request) -> bool {
    let Some((bus, id)) = route else { return false };
    bus.upgrade().is_some_and(|bus| bus.tell_call(id, request))
}
