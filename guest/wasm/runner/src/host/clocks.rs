//! Clocks that are too coarse to time a cache with, unless precise ones are granted.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use wasmtime_wasi::{HostMonotonicClock, HostWallClock};

#[derive(Clone, Copy)]
pub struct Clock {
    step_ns: u64,
}

impl Clock {
    pub fn new(precise: bool) -> Self {
        Self { step_ns: if precise { 1 } else { 10_000_000 } }
    }

    fn read(self, id: ClockId) -> u64 {
        let now = Duration::try_from(clock_gettime(id)).unwrap_or_default().as_nanos() as u64;
        now - now % self.step_ns
    }
}

impl HostWallClock for Clock {
    fn resolution(&self) -> Duration {
        Duration::from_nanos(self.step_ns)
    }

    fn now(&self) -> Duration {
        Duration::from_nanos(self.read(ClockId::Realtime))
    }
}

impl HostMonotonicClock for Clock {
    fn resolution(&self) -> u64 {
        self.step_ns
    }

    fn now(&self) -> u64 {
        self.read(ClockId::Monotonic)
    }
}
