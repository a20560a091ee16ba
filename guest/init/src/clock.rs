//! Keeps the wall clock with the host's.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::time::{ClockId, Timespec, clock_gettime, clock_settime};

const SECOND: i128 = 1_000_000_000;
/// An error smaller than this is not worth a step.
const MARGIN: i128 = SECOND / 10;
/// Longer than a frame can be on its way without the monitor giving up on the guest.
const LONGEST_DELAY: i128 = 60 * SECOND;

#[derive(Default)]
pub struct Clock {
    /// Wall time less monotonic time when we last set it. Only a step changes this.
    offset: i128,
}

impl Clock {
    pub fn set(&mut self, host_ns: u64) -> Result<()> {
        let time = Timespec::try_from(Duration::from_nanos(host_ns))?;
        clock_settime(ClockId::Realtime, time).context("cannot set the clock")?;
        self.offset = read(ClockId::Realtime) - read(ClockId::Monotonic);
        Ok(())
    }

    /// Sets the clock only if it is wrong, given the time at which the host sent a frame.
    pub fn correct(&mut self, host_ns: u64) -> Result<()> {
        let now = read(ClockId::Realtime);
        let stepped = now - read(ClockId::Monotonic) - self.offset;
        if is_wrong(now - i128::from(host_ns), stepped) {
            self.set(host_ns)?;
        }
        Ok(())
    }
}

/// A frame that waited makes a right clock seem to lead. So a lead counts only if no wait explains
/// it, or if something in the guest has stepped the clock forward.
fn is_wrong(lead: i128, stepped: i128) -> bool {
    lead < -MARGIN || lead > if stepped > MARGIN { MARGIN } else { LONGEST_DELAY }
}

fn read(clock: ClockId) -> i128 {
    let time = clock_gettime(clock);
    i128::from(time.tv_sec) * SECOND + i128::from(time.tv_nsec)
}

/// The deadline of a time limit that starts now.
pub fn after(milliseconds: Option<u64>) -> Option<Instant> {
    Instant::now().checked_add(Duration::from_millis(milliseconds?))
}

/// Whether there is such a deadline, and it has come.
pub fn passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_frame_never_steps_the_clock_back() {
        assert!(!is_wrong(30 * SECOND, 0));
    }

    #[test]
    fn a_clock_that_lags_or_was_stepped_is_wrong() {
        assert!(!is_wrong(-SECOND / 100, 0));
        assert!(is_wrong(-SECOND, 0));
        assert!(is_wrong(2 * SECOND, 2 * SECOND));
        assert!(is_wrong(3600 * SECOND, 0));
    }
}
