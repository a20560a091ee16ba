//! One descriptor for all that the host can have for the devices: sockets, frames and the time.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::layout::MAX_VIRTIO;

const TIMER: u64 = u64::MAX;
/// Reports only what is new, so that input which has to wait does not keep the descriptor readable.
pub(crate) const EDGES: EventFlags = EventFlags::IN.union(EventFlags::ET);

pub(crate) struct Watch {
    epoll: OwnedFd,
    timer: OwnedFd,
    bells: Vec<OwnedFd>,
    /// When the timer goes off, if it is still to.
    alarm: Option<Instant>,
}

impl Watch {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EDGES)?;
        Ok(Self { epoll, timer, bells: Vec::new(), alarm: None })
    }

    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.epoll.try_clone()
    }

    pub fn add(&self, source: impl AsFd, device: usize, events: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, source, EventData::new_u64(device as u64), events)?)
    }

    /// A new eventfd, each signal of which is input for the device. Its count is never read.
    pub fn add_bell(&mut self, device: usize) -> io::Result<BorrowedFd<'_>> {
        let bell = self.bells.push_mut(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        epoll::add(&self.epoll, &*bell, EventData::new_u64(device as u64), EDGES)?;
        Ok(OwnedFd::as_fd(bell))
    }

    /// As [`Self::add`], for a source that may have been added before.
    pub fn set(&self, source: impl AsFd, device: usize, events: EventFlags) -> io::Result<()> {
        match epoll::modify(&self.epoll, &source, EventData::new_u64(device as u64), events) {
            Err(Errno::NOENT) => self.add(source, device, events),
            modified => Ok(modified?),
        }
    }

    /// Makes the descriptor readable at `deadline`, or sooner.
    pub fn wake_by(&mut self, deadline: Instant) -> io::Result<()> {
        if self.alarm.is_some_and(|alarm| alarm <= deadline) {
            return Ok(());
        }
        // A wait of zero would stop the timer.
        let wait = deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let it_value = wait.try_into().map_err(io::Error::other)?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        self.alarm = Some(deadline);
        Ok(())
    }

    /// Which devices have input, without waiting for any.
    pub fn poll(&mut self) -> io::Result<[bool; MAX_VIRTIO]> {
        let mut events = [MaybeUninit::uninit(); MAX_VIRTIO + 1];
        let mut input = [false; _];
        let (events, _) = match epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) {
            Err(Errno::INTR) => return Ok(input),
            result => result?,
        };
        for event in events {
            match event.data.u64() {
                TIMER => self.alarm = None,
                device => input[device as usize] = true,
            }
        }
        Ok(input)
    }
}
