//! Turning a client's hang-up into a cancellation. One thread watches all the requests under way.
//!
//! A connection is registered once, so that its later requests cost no system call.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use coppice_vmm::{CancelToken, Role};
use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, send};

use crate::http::CONTINUE;

/// Until then no hang-up counts, so a quick request is carried out whoever listens.
const QUICK: Duration = Duration::from_millis(40);
/// How often to look again at a client that hung up sooner.
const RECHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// What to make of a client that has only stopped sending.
#[derive(Clone, Copy, PartialEq)]
pub enum HalfClose {
    /// It is still listening.
    Ignore,
    /// It may have gone, behind a proxy that passes on no more than that. An interim reply tells the
    /// two apart: the proxy fails to deliver it, and closes.
    Probe,
    /// It has given up. Its reader finds that out after its last frame, unless that is stuck.
    Cancel,
}

pub struct Hangups {
    epoll: OwnedFd,
    /// An entry outlives its connection, until another has the same descriptor.
    clients: Mutex<BTreeMap<RawFd, Client>>,
}

#[derive(Default)]
struct Client {
    socket: Weak<UnixStream>,
    /// Its one event has come, so a later request has to ask for that again.
    has_hung_up: bool,
    request: Option<Watched>,
}

struct Watched {
    socket: Arc<UnixStream>,
    half_close: HalfClose,
    /// When it began, or its reader began to pass on a frame. `None` between frames.
    began: Option<Instant>,
    cancel: CancelToken,
}

/// A request whose client is being watched. It must be dropped before the reply is sent.
pub struct Watch<'a> {
    hangups: &'a Hangups,
    socket: Arc<UnixStream>,
    pub cancel: CancelToken,
}

impl Hangups {
    pub fn start() -> io::Result<Arc<Self>> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let this = Arc::new(Self { epoll, clients: Mutex::default() });
        let watcher = this.clone();
        Role::Device.spawn("hang-ups", move || watcher.run())?;
        Ok(this)
    }

    pub fn watch(
        &self,
        socket: &Arc<UnixStream>,
        half_close: HalfClose,
    ) -> coppice_api::Result<Watch<'_>> {
        let cancel = CancelToken::default();
        let began = (half_close != HalfClose::Cancel).then(Instant::now);
        let watched = Watched { socket: socket.clone(), half_close, began, cancel: cancel.clone() };
        let key = EventData::new_u64(socket.as_raw_fd().cast_unsigned().into());
        let flags = EventFlags::RDHUP | EventFlags::ET;
        let refused = || coppice_api::host("watch the connection");
        let mut clients = self.clients.lock();
        let client = clients.entry(socket.as_raw_fd()).or_default();
        if client.socket.as_ptr() != Arc::as_ptr(socket) {
            epoll::add(&self.epoll, socket, key, flags).map_err(refused())?;
            *client = Client { socket: Arc::downgrade(socket), ..Client::default() };
        } else if client.has_hung_up {
            epoll::modify(&self.epoll, socket, key, flags).map_err(refused())?;
        }
        client.request = Some(watched);
        Ok(Watch { hangups: self, socket: socket.clone(), cancel })
    }

    fn update(&self, socket: &UnixStream, change: impl FnOnce(&mut Option<Watched>)) {
        if let Some(client) = self.clients.lock().get_mut(&socket.as_raw_fd()) {
            change(&mut client.request);
        }
    }

    /// Passes on a frame of a stream's client. If that gets stuck, a hang-up cancels the call.
    pub fn pass_on<T>(&self, socket: &UnixStream, send: impl FnOnce() -> T) -> T {
        let set = |began| {
            self.update(socket, |request| {
                if let Some(request) = request {
                    request.began = began;
                }
            });
        };
        set(Some(Instant::now()));
        let sent = send();
        set(None);
        sent
    }

    fn run(&self) {
        let mut events = Vec::with_capacity(64);
        let mut undecided = Vec::new();
        loop {
            let timeout = (!undecided.is_empty()).then_some(&RECHECK);
            // It fails only if it is interrupted.
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), timeout);
            undecided.extend(events.drain(..).map(|event| event.data.u64() as RawFd));
            let mut clients = self.clients.lock();
            undecided.retain(|fd| {
                let Some(client) = clients.get_mut(fd) else { return false };
                client.has_hung_up = true;
                client.request.as_mut().is_some_and(|request| !request.decide())
            });
        }
    }
}

impl Watched {
    /// Acts on the state of its socket, and returns true, unless it is too early.
    fn decide(&mut self) -> bool {
        if self.began.is_none_or(|began| began.elapsed() < QUICK) {
            return false;
        }
        let mut polled = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        let _ = poll(&mut polled, Some(&Timespec::default()));
        let events = polled[0].revents();
        match self.half_close {
            _ if events.is_empty() => {}
            HalfClose::Ignore if events == PollFlags::RDHUP => {}
            HalfClose::Probe if events == PollFlags::RDHUP => {
                self.half_close = HalfClose::Ignore;
                let _ = send(&self.socket, CONTINUE, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
            _ => self.cancel.cancel(),
        }
        true
    }
}

impl Watch<'_> {
    /// The reply has begun, so no interim one may be sent.
    pub fn stop_probing(&self) {
        self.hangups.update(&self.socket, |request| {
            if let Some(request) = request {
                request.half_close = HalfClose::Ignore;
            }
        });
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.hangups.update(&self.socket, |request| *request = None);
    }
}
