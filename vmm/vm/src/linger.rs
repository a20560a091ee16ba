//! Waiting a moment without letting this core go idle.

use std::time::{Duration, Instant};

/// A peer that is at work has done its part sooner than this thread could be put to sleep and woken.
const LIMIT: Duration = Duration::from_micros(300);

/// Returns what `look` finds, unless that takes longer than a moment. Other threads get the core meanwhile.
pub fn linger<T>(mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let since = Instant::now();
    loop {
        let found = look();
        if found.is_some() || since.elapsed() >= LIMIT {
            return found;
        }
        std::thread::yield_now();
    }
}
