//! Changes that are taken back unless they are kept, even if a signal ends the command.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

type Reversals = Vec<Box<dyn FnOnce() + Send>>;

pub struct Undo(Arc<Mutex<Reversals>>);

impl Undo {
    pub fn new() -> Result<Self> {
        let signals = [SIGHUP, SIGINT, SIGTERM].into_iter().filter(|&signal| !is_ignored(signal));
        let mut signals = Signals::new(signals).context("cannot handle signals")?;
        let shared = Arc::default();
        let undo = Self(Arc::clone(&shared));
        thread::Builder::new().spawn(move || {
            for signal in signals.forever() {
                // Held to the end, so that no change comes after.
                let mut reversals = lock(&shared);
                take_back(&mut reversals);
                let _ = emulate_default_handler(signal);
            }
        })?;
        Ok(undo)
    }

    /// Makes a quick change, which no signal splits.
    pub fn make<T>(
        &self,
        change: impl FnOnce() -> T,
        reversal: impl FnOnce() + Send + 'static,
    ) -> T {
        let mut reversals = lock(&self.0);
        reversals.push(Box::new(reversal));
        change()
    }

    /// Takes back every change so far, last first.
    pub fn take_back(&self) {
        take_back(&mut lock(&self.0));
    }

    pub fn keep(&self) {
        lock(&self.0).clear();
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        self.take_back();
    }
}

fn lock(reversals: &Mutex<Reversals>) -> MutexGuard<'_, Reversals> {
    reversals.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take_back(reversals: &mut Reversals) {
    reversals.drain(..).rev().for_each(|reversal| reversal());
}

/// As `nohup` leaves `SIGHUP`.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the old.
    unsafe {
        let mut old: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut old) == 0
            && old.sa_sigaction == libc::SIG_IGN
    }
}
