//! Waiting a moment without letting this core go idle.
//!
//! That saves a wake-up, but on a busy host it can cost a whole time slice. So it stops while the
//! host is busy.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A peer that is at work has done its part sooner than this thread could be put to sleep and woken.
const LIMIT: Duration = Duration::from_micros(300);
/// A wait that takes this long has lost its core to another thread, for a whole time slice.
const OVERRUN: Duration = Duration::from_millis(1);
/// So many of those among the last 32 waits cost more than the others have saved.
const OVERRUNS: u32 = 4;
/// How long the host then counts as busy.
const RESPITE: Duration = Duration::from_secs(1);

static HOST: Mutex<Load> = Mutex::new(Load::QUIET);

/// What this process's waits have shown of the host.
struct Load {
    /// A bit for each of the last waits, which is set for an overrun.
    overruns: u32,
    busy_until: Option<Instant>,
}

/// Returns what `look` finds, unless that takes longer than a moment. Other threads get the core
/// meanwhile. On a busy host it looks only once.
pub fn linger<T>(mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let since = Instant::now();
    let mut found = look();
    if found.is_some() || is_host_busy() {
        return found;
    }
    while found.is_none() && since.elapsed() < LIMIT {
        std::thread::yield_now();
        found = look();
    }
    // Otherwise nothing was kept waiting, whoever had the core.
    if found.is_some() {
        HOST.lock().note_wait(since, Instant::now());
    }
    found
}

/// Lets a thread that waits for this core go first, unless the host is busy.
pub fn give_way() {
    if !is_host_busy() {
        std::thread::yield_now();
    }
}

/// Whether a thread that sleeps is back sooner than one that gave way.
pub fn is_host_busy() -> bool {
    HOST.lock().is_busy(Instant::now())
}

/// Takes another process's word for that.
pub fn note_busy_host() {
    HOST.lock().busy_until = Some(Instant::now() + RESPITE);
}

impl Load {
    const QUIET: Self = Self { overruns: 0, busy_until: None };

    fn is_busy(&self, now: Instant) -> bool {
        self.busy_until.is_some_and(|until| now < until)
    }

    fn note_wait(&mut self, began: Instant, ended: Instant) {
        let is_overrun = ended - began >= OVERRUN;
        self.overruns = self.overruns << 1 | u32::from(is_overrun);
        if is_overrun && self.overruns.count_ones() >= OVERRUNS {
            self.busy_until = Some(ended + RESPITE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of these waits leave the host busy. After one that does, the next comes a respite later.
    fn busy_after(waits: impl IntoIterator<Item = Duration>) -> Vec<usize> {
        let mut load = Load::QUIET;
        let mut now = Instant::now();
        let mut busy = Vec::new();
        for (index, wait) in waits.into_iter().enumerate() {
            assert!(!load.is_busy(now));
            load.note_wait(now, now + wait);
            now += wait;
            if load.is_busy(now) {
                busy.push(index);
                now += RESPITE;
            }
        }
        busy
    }

    fn overrun_in_every(waits: usize) -> impl Iterator<Item = Duration> {
        (0..).map(move |index| if index % waits == 0 { OVERRUN } else { LIMIT })
    }

    #[test]
    fn a_host_is_busy_while_overruns_are_frequent_though_most_waits_end_in_time() {
        assert_eq!(busy_after(overrun_in_every(5).take(30)), [15, 20, 25]);
    }

    #[test]
    fn a_rare_overrun_does_not_make_it_busy() {
        assert!(busy_after(overrun_in_every(11).take(200)).is_empty());
    }

    #[test]
    fn old_overruns_are_forgotten() {
        let waits = [[OVERRUN; 4].as_slice(), &[LIMIT; 29], &[OVERRUN]].concat();
        assert_eq!(busy_after(waits), [3]);
    }
}
