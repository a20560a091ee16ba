//! When an idle VM gives back its copies of pages that equal the base's.
//!
//! Each costs the next call a fault. So a VM that has made one call gives them back at once, and one
//! that goes on making calls waits longer each time.

use std::time::Duration;

const SHORTEST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Release {
    /// How long it must be idle, if it may have any such pages.
    wait: Option<Duration>,
    calls: u32,
}

impl Release {
    /// Its copies may be those that were made ahead for its first call.
    pub fn note_restore(&mut self) {
        self.wait.get_or_insert(LONGEST_WAIT);
    }

    pub fn note_call(&mut self) {
        let wait = SHORTEST_WAIT.saturating_mul(4_u32.saturating_pow(self.calls));
        self.calls = self.calls.saturating_add(1);
        self.wait = Some(wait.min(LONGEST_WAIT));
    }

    pub fn is_due(&self, idle: Duration) -> bool {
        self.wait.is_some_and(|wait| idle >= wait)
    }

    pub fn note_done(&mut self) {
        self.wait = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_that_is_called_each_second_soon_keeps_its_pages() {
        let second = Duration::from_secs(1);
        let mut release = Release::default();
        release.note_restore();
        assert!(!release.is_due(second));
        let released = [(); 4].map(|()| {
            release.note_call();
            release.is_due(second).then(|| release.note_done()).is_some()
        });
        assert_eq!(released, [true, true, false, false]);
        assert!(release.is_due(LONGEST_WAIT));
    }

    #[test]
    fn a_vm_that_was_called_with_no_break_keeps_its_pages_over_its_first() {
        let mut release = Release::default();
        (0..100).for_each(|_| release.note_call());
        assert!(!release.is_due(LONGEST_WAIT / 2));
    }
}
