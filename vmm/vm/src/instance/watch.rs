//! Watching over a call, since a guest cannot be trusted to end it.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use coppice_api::Result;
use coppice_protocol::{Exit, TIMED_OUT};

use super::device_bus::DeviceBus;
use crate::call::{CallEnd, CallRequest, Finished};
use crate::cancel::CancelToken;
use crate::messages::{PendingCall, WaitLimits};

/// How often the guest is looked at.
const TICK: Duration = Duration::from_millis(50);
const PING_AFTER: Duration = Duration::from_secs(1);

pub struct WatchedCall {
    bus: Arc<DeviceBus>,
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

impl WatchedCall {
    pub fn start(bus: &Arc<DeviceBus>, request: CallRequest) -> Result<Self> {
        // Room for the end, and for one wake-up.
        let (waker, news) = mpsc::sync_channel(2);
        let id = bus.start_call(request, waker.clone())?;
        Ok(Self { bus: bus.clone(), id, news, waker })
    }
}

impl PendingCall for WatchedCall {
    fn wait(self: Box<Self>, limits: WaitLimits, cancel: &CancelToken) -> Finished {
        let Self { bus, id, news, waker } = *self;
        let once = std::sync::Once::new();
        let _wakes = cancel.on_cancel(move || once.call_once(|| drop(waker.try_send(None))));
        let mut running = Duration::ZERO;
        let mut silence = Silence::default();
        loop {
            let began = Instant::now();
            if let Ok(Some(finished)) = news.recv_timeout(TICK) {
                return finished;
            }
            if let Some(frames_heard) = bus.frames_heard() {
                running += began.elapsed();
                silence.tick(&bus, frames_heard);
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
            bus.abandon_call(id, end);
        }
    }
}

impl Silence {
    fn tick(&mut self, bus: &DeviceBus, frames_heard: u64) {
        if frames_heard != self.frames_heard {
            *self = Self { frames_heard, ..Self::default() };
        } else if self.length < PING_AFTER {
            self.length += TICK;
            if self.length == PING_AFTER {
                bus.ping();
            }
        } else {
            let now = bus.guest_time();
            self.length = PING_AFTER + (now - *self.pinged_at.get_or_insert(now));
        }
    }
}
