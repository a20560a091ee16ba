//! Waiting a moment without letting this core go idle.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A peer that is at work has done its part sooner than this thread could be put to sleep and woken.
const LIMIT: Duration = Duration::from_micros(300);
/// A wait that takes this long has lost its core to another thread, for a whole time slice.
const OVERRUN: Duration = Duration::from_millis(1);
/// After so many of those in a row the host is busy, and a thread that sleeps is back sooner.
const OVERRUNS: u32 = 3;
/// How long it then counts as busy.
const RESPITE: Duration = Duration::from_secs(1);

static HOST: Mutex<Load> = Mutex::new(Load { overruns: 0, busy_until: None });

/// What this process's waits have shown of the host.
struct Load {
    overruns: u32,
    busy_until: Option<Instant>,
}

/// Returns what `look` finds, unless that takes longer than a moment. Other threads get the core
/// meanwhile. On a busy host it looks only once.
pub fn linger<T>(mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let since = Instant::now();
    let mut found = look();
    if found.is_some() || HOST.lock().is_busy(since) {
        return found;
    }
    while found.is_none() && since.elapsed() < LIMIT {
        std::thread::yield_now();
        found = look();
    }
    HOST.lock().note_wait(since, Instant::now());
    found
}

impl Load {
    fn is_busy(&self, now: Instant) -> bool {
        self.busy_until.is_some_and(|until| now < until)
    }

    fn note_wait(&mut self, began: Instant, ended: Instant) {
        self.overruns = if ended - began < OVERRUN { 0 } else { self.overruns.saturating_add(1) };
        if self.overruns >= OVERRUNS {
            self.busy_until = Some(ended + RESPITE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_busy_after_overruns_in_a_row_and_is_tried_again_later() {
        let mut load = Load { overruns: 0, busy_until: None };
        let mut now = Instant::now();
        let mut is_busy_after = |rest: Duration, wait: Duration| {
            now += rest;
            assert!(!load.is_busy(now));
            load.note_wait(now, now + wait);
            now += wait;
            load.is_busy(now)
        };
        for wait in [OVERRUN, OVERRUN, LIMIT, OVERRUN, OVERRUN] {
            assert!(!is_busy_after(Duration::ZERO, wait));
        }
        assert!(is_busy_after(Duration::ZERO, OVERRUN));
        assert!(is_busy_after(RESPITE, OVERRUN));
        assert!(!is_busy_after(RESPITE, LIMIT));
        assert!(!is_busy_after(Duration::ZERO, OVERRUN));
    }
}
