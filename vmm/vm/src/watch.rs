//! Watching over a call, since a guest cannot be trusted to end it.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use coppice_api::Result;
use coppice_protocol::{Exit, Request, TIMED_OUT};
use coppice_snapshot::linger::linger;

use crate::attendant::Attendant;
use crate::call::{CallEnd, CallInput, CallRequest, Finished, MAX_BACKLOG, Tell, too_much_input};
use crate::cancel::CancelToken;
use crate::guest::Bus;
use crate::messages::{PendingCall, WaitLimits};

/// How often the guest is looked at.
const TICK: Duration = Duration::from_millis(50);
const PING_AFTER: Duration = Duration::from_secs(1);

/// The two ways between a call and its guest.
pub struct Line {
    pub bus: Arc<dyn Bus>,
    pub attendant: Arc<Attendant>,
}

pub struct WatchedCall {
    line: Arc<Line>,
    id: u64,
    /// Gives the call's end, or `None` when its caller gives up.
    news: Receiver<Option<Finished>>,
    waker: SyncSender<Option<Finished>>,
}

/// How long the guest has said nothing. After a ping it is counted in the time that the guest gets.
#[derive(Default)]
struct Silence {
    length: Duration,
    frames_heard: u64,
    pinged_at: Option<Duration>,
}

impl CallInput for Line {
    fn tell_call(&self, id: u64, request: Request) -> bool {
        let is_open = self.attendant.calls.lock().is_open(id);
        if is_open {
            self.bus.tell(Tell::Call(id, request.into()));
        }
        is_open
    }
}

impl WatchedCall {
    pub fn start(line: &Arc<Line>, request: CallRequest) -> Result<Self> {
        if request.stdin.len() > MAX_BACKLOG {
            return Err(too_much_input());
        }
        // Room for the end, and for one wake-up.
        let (waker, news) = mpsc::sync_channel(2);
        let stream = request.stream.clone();
        let calls = &line.attendant.calls;
        let opening = calls.lock().add(request, waker.clone());
        let id = opening.id;
        line.bus.start_call(opening).inspect_err(|_| calls.lock().end(id, CallEnd::Cancelled))?;
        if let Some(stream) = stream {
            let input: Weak<Line> = Arc::downgrade(line);
            stream.connect(input, id);
        }
        Ok(Self { line: line.clone(), id, news, waker })
    }
}

impl PendingCall for WatchedCall {
    fn wait(self: Box<Self>, limits: WaitLimits, cancel: &CancelToken) -> Finished {
        let Self { line, id, news, waker } = *self;
        let once = std::sync::Once::new();
        let _wakes = cancel.on_cancel(move || once.call_once(|| drop(waker.try_send(None))));
        // The end of a brief call then needs no idle core to be woken.
        let mut early = linger(|| news.try_recv().ok());
        let mut running = Duration::ZERO;
        let mut silence = Silence::default();
        loop {
            let began = Instant::now();
            if let Some(Some(finished)) = early.take().or_else(|| news.recv_timeout(TICK).ok()) {
                return finished;
            }
            if let Some(frames_heard) = line.attendant.frames_heard() {
                running += began.elapsed();
                silence.tick(&line, frames_heard);
            }
            let end = if cancel.is_cancelled() {
                CallEnd::Cancelled
            } else if silence.length > limits.silence {
                let why = format!("the guest stopped answering for {:?}", limits.silence);
                CallEnd::GuestFailed(why)
            } else if limits.deadline.is_some_and(|limit| running > limit) {
                CallEnd::Exited(Exit { code: TIMED_OUT, timed_out: true, ..Exit::default() }, None)
            } else {
                continue;
            };
            line.attendant.calls.lock().end(id, end);
            line.bus.tell(Tell::Abandon(id));
        }
    }
}

impl Silence {
    fn tick(&mut self, Line { bus, attendant }: &Line, frames_heard: u64) {
        if frames_heard != self.frames_heard || attendant.is_stalled() {
            *self = Self { frames_heard, ..Self::default() };
        } else if self.length < PING_AFTER {
            self.length += TICK;
            if self.length == PING_AFTER {
                bus.tell(Tell::Ping);
            }
        } else if let Some(now) = bus.guest_time() {
            self.length =
                PING_AFTER.saturating_add(now.saturating_sub(*self.pinged_at.get_or_insert(now)));
        }
    }
}
