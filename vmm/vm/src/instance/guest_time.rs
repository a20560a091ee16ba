//! Telling a guest that is silent from one that the host does not run.
//!
//! CPU time would miss a guest that has halted for good, and the scheduler's own figures are in
//! `/proc`, which a jail lacks. So each vCPU's thread is kicked now and then, and the time until the
//! next kick counts only if it answered at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const INTERVAL: Duration = Duration::from_millis(50);
/// How soon a thread that has a CPU answers, before the tenant's time scale.
const PROMPT: Duration = Duration::from_millis(2);
/// One that never does still gets this share of the time, so that no wait is endless.
const LEAST_SHARE: u32 = 60;

/// The time that one vCPU has had.
#[derive(Default)]
pub struct VcpuClock {
    awaited: AtomicBool,
    samples: Mutex<Samples>,
}

#[derive(Default)]
struct Samples {
    kicked: Option<Instant>,
    answered_in: Option<Duration>,
    total: Duration,
}

impl VcpuClock {
    /// For the vCPU's thread, whenever it is out of the guest.
    pub fn answer(&self) {
        if self.awaited.load(Ordering::Acquire) {
            let mut samples = self.samples.lock();
            self.awaited.store(false, Ordering::Relaxed);
            samples.answered_in = samples.kicked.map(|kicked| kicked.elapsed());
        }
    }

    /// Returns the time so far. If a new sample is due, it calls `kick`.
    pub fn read(&self, time_scale: u32, kick: impl FnOnce()) -> Duration {
        let mut samples = self.samples.lock();
        if let Some(kicked) = samples.kicked {
            if kicked.elapsed() < INTERVAL {
                return samples.total;
            }
            let was_prompt = samples.answered_in.is_some_and(|time| time < PROMPT * time_scale);
            samples.total += if was_prompt { INTERVAL } else { INTERVAL / LEAST_SHARE };
        }
        samples.kicked = Some(Instant::now());
        samples.answered_in = None;
        self.awaited.store(true, Ordering::Release);
        let total = samples.total;
        drop(samples);
        kick();
        total
    }
}
