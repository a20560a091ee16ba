//! Token buckets. A device that is over its limit leaves requests in their queue and names the time
//! to look again, so nothing sleeps and a snapshot has nothing more to hold.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// No wait is longer, so that no sum of times overflows.
const MAX_WAIT: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// How fast a device may work. The default is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RateLimit {
    /// A token is a byte.
    pub bandwidth: Option<Bucket>,
    /// A token is a request or a frame.
    pub ops: Option<Bucket>,
}

/// A bucket of tokens. One with no size, or no refill time, limits nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Bucket {
    /// How many tokens it holds. It starts full.
    pub size: u64,
    /// Tokens that are spent first, and never replaced.
    pub one_time_burst: u64,
    /// How long it takes to fill from empty.
    pub refill_ms: u64,
}

/// What a [`RateLimit`] applies to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Limited {
    /// The drive with this id.
    Drive(String),
    /// Frames to the guest, on the interface with this id.
    Receive(String),
    /// Frames from the guest, on the interface with this id.
    Transmit(String),
    /// The entropy device.
    Entropy,
}

pub(crate) struct Limiter {
    bandwidth: Option<Level>,
    ops: Option<Level>,
    /// When the work that it last held back may go on.
    held_until: Option<Instant>,
}

impl Limiter {
    pub fn new(limit: RateLimit) -> Self {
        let mut limiter = Self { bandwidth: None, ops: None, held_until: None };
        limiter.set(limit);
        limiter
    }

    /// A bucket that does not change keeps its level.
    pub fn set(&mut self, limit: RateLimit) {
        let now = Instant::now();
        for (level, bucket) in [(&mut self.bandwidth, limit.bandwidth), (&mut self.ops, limit.ops)]
        {
            let bucket = bucket.filter(|bucket| bucket.size > 0 && bucket.refill_ms > 0);
            if level.as_ref().map(|level| level.bucket) != bucket {
                *level = bucket.map(|bucket| Level::full(bucket, now));
            }
        }
    }

    pub fn is_active(&self) -> bool {
        self.bandwidth.is_some() || self.ops.is_some()
    }

    /// Whether one more request may go now. It needs one token, and may leave a debt, so that no
    /// request is too large ever to be served.
    pub fn admits(&mut self) -> bool {
        if self.is_active() {
            let now = Instant::now();
            let levels = self.bandwidth.iter().chain(&self.ops);
            self.held_until = levels.filter_map(|level| level.empty_until(now)).max();
        }
        self.held_until.is_none()
    }

    /// Pays for one request.
    pub fn charge(&mut self, bytes: usize) {
        self.ops.iter_mut().for_each(|level| level.take(1, Instant::now()));
        self.charge_bytes(bytes as u64);
    }

    /// Pays for more bytes of that request.
    pub fn charge_bytes(&mut self, bytes: u64) {
        self.bandwidth.iter_mut().for_each(|level| level.take(bytes, Instant::now()));
    }

    /// When to serve again what was held back since the last call.
    pub fn take_deadline(&mut self) -> Option<Instant> {
        self.held_until.take()
    }
}

/// A bucket's level, kept as the time at which it will be full, so no fraction of a token is lost.
struct Level {
    bucket: Bucket,
    burst: u64,
    full_at: Instant,
}

impl Level {
    fn full(bucket: Bucket, now: Instant) -> Self {
        Self { bucket, burst: bucket.one_time_burst, full_at: now }
    }

    fn time_for(&self, tokens: u64) -> Duration {
        let nanos = (u128::from(self.bucket.refill_ms) * 1_000_000).saturating_mul(tokens.into());
        Duration::from_nanos_u128((nanos / u128::from(self.bucket.size)).min(MAX_WAIT.as_nanos()))
    }

    /// When it will have a token, unless it has one now.
    fn empty_until(&self, now: Instant) -> Option<Instant> {
        let lacking = self.full_at.saturating_duration_since(now);
        let wait = lacking.saturating_sub(self.time_for(self.bucket.size - 1));
        (self.burst == 0 && !wait.is_zero()).then(|| now + wait)
    }

    fn take(&mut self, tokens: u64, now: Instant) {
        let from_burst = tokens.min(self.burst);
        self.burst -= from_burst;
        let lacking = self.full_at.saturating_duration_since(now);
        self.full_at = now + (lacking + self.time_for(tokens - from_burst)).min(2 * MAX_WAIT);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// How many single tokens can be taken at `now`.
    fn drain(level: &mut Level, now: Instant) -> usize {
        std::iter::from_fn(|| level.empty_until(now).is_none().then(|| level.take(1, now))).count()
    }

    #[test]
    fn the_burst_is_spent_once_and_the_bucket_refills_evenly_to_its_size() {
        let start = Instant::now();
        let mut level = Level::full(Bucket { size: 10, one_time_burst: 5, refill_ms: 100 }, start);
        let taken = [0, 9, 10, 50, 10_000].map(|ms| drain(&mut level, start + ms * MS));
        assert_eq!(taken, [15, 0, 1, 4, 10]);
    }

    #[test]
    fn a_request_larger_than_the_bucket_goes_through_and_is_paid_off() {
        let start = Instant::now();
        let mut level = Level::full(Bucket { size: 10, one_time_burst: 0, refill_ms: 100 }, start);
        level.take(30, start);
        assert_eq!(level.empty_until(start), Some(start + 210 * MS));
    }

    proptest! {
        #![proptest_config(crate::tests::seeded())]
        #[test]
        fn no_bucket_overflows(shifts: [u8; 4]) {
            let [size, one_time_burst, refill_ms, tokens] = shifts.map(|n| u64::MAX >> (n % 64));
            let now = Instant::now();
            let mut level = Level::full(Bucket { size, one_time_burst, refill_ms }, now);
            prop_assert_eq!(level.empty_until(now), None);
            (0..4).for_each(|_| level.take(tokens, now));
            prop_assert!(level.empty_until(now).is_none_or(|then| then <= now + 2 * MAX_WAIT));
        }
    }
}
