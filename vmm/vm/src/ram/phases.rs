//! Where the time of checkpoints, rollbacks and forks goes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub enum Phase {
    /// Getting the vCPUs out of the guest.
    Pause,
    /// Reading which pages are dirty.
    DirtyLog,
    /// Finding pages in snapshots, and entering them in a new one.
    Index,
    /// Mapping a snapshot's memory into a new VM.
    Map,
    /// Comparing and copying pages.
    Copy,
    /// Write-protecting pages again. A second thread may be copying meanwhile.
    Protect,
    /// Saving or restoring the devices and disks.
    Devices,
    /// Saving or restoring registers, clocks and interrupt chips.
    Kvm,
    /// Letting the guest go on.
    Resume,
}

const NAMES: [&str; 9] =
    ["pause", "dirty_log", "index", "map", "copy", "protect", "devices", "kvm", "resume"];

/// The nanoseconds spent in each phase.
#[derive(Default)]
pub struct Phases([AtomicU64; NAMES.len()]);

/// The same, on their way from a worker.
pub type PhaseTotals = [u64; NAMES.len()];

/// Times phases that follow one another.
pub struct PhaseTimer<'a> {
    phases: &'a Phases,
    since: Instant,
}

impl Phases {
    pub fn start(&self) -> PhaseTimer<'_> {
        PhaseTimer { phases: self, since: Instant::now() }
    }

    /// Returns the totals, and starts again from nothing.
    pub fn take(&self) -> PhaseTotals {
        self.0.each_ref().map(|nanos| nanos.swap(0, Relaxed))
    }

    pub fn add(&self, more: PhaseTotals) {
        for (nanos, more) in self.0.iter().zip(more) {
            nanos.fetch_add(more, Relaxed);
        }
    }

    pub fn totals(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        NAMES.into_iter().zip(self.0.iter().map(|nanos| Duration::from_nanos(nanos.load(Relaxed))))
    }
}

impl PhaseTimer<'_> {
    /// Puts the time since the last phase ended down to `phase`.
    pub fn end(&mut self, phase: Phase) {
        let began = std::mem::replace(&mut self.since, Instant::now());
        self.phases.0[phase as usize].fetch_add((self.since - began).as_nanos() as u64, Relaxed);
    }
}
