//! Checkpoint and rollback, in place.

use std::collections::VecDeque;

use anyhow::{Result, ensure};

use super::{alternate, sample};
use crate::bench::{Bench, time};
use crate::copy::{Buffers, COPY};
use crate::memory;
use crate::monitor::{Images, Monitor, Sandbox};
use crate::probe::{self, ARENA_PAGES, BRIEF_STATE, Change, MEMORY_MIB, MIB, Model, PROBE};
use crate::report::{Baseline, Measured, Sample};

const ROUNDS: u64 = 100;
/// Where the seeds of changes that are not rounds begin.
const OTHER_SEEDS: u64 = 1 << 20;

/// A probe, and what it is like at the snapshot that it stands on.
pub struct Subject<'a> {
    sandbox: Sandbox<'a>,
    model: Model,
    state: String,
}

impl<'a> Subject<'a> {
    /// One that is `depth` small snapshots below its golden one.
    fn new(monitor: &'a Monitor, image: &str, memory_mib: u64, depth: u64) -> Result<Self> {
        let sandbox = monitor.create(image)?;
        let mut model = Model::filled(memory_mib);
        for level in 0..depth {
            model.apply(&sandbox, Change::new(16, OTHER_SEEDS + level))?;
            sandbox.checkpoint()?;
        }
        let state = sandbox.run("state")?;
        Ok(Self { sandbox, model, state })
    }

    pub fn usual(monitor: &'a Monitor) -> Result<Self> {
        Self::new(monitor, PROBE, MEMORY_MIB, 0)
    }

    /// Makes the change, and stands on a snapshot of it.
    pub fn keep(&mut self, change: Change) -> Result<()> {
        self.model.apply(&self.sandbox, change)?;
        self.sandbox.checkpoint()?;
        self.state = self.sandbox.run("state")?;
        Ok(())
    }

    pub fn break_in(&self) -> Result<()> {
        break_in().try_for_each(|change| self.cycle(change).map(drop))?;
        self.sandbox.rollback().map(drop)
    }

    /// Makes the change, and times its rollback.
    pub fn rollback(&self, change: Change) -> Result<Sample> {
        self.model.try_out(&self.sandbox, change)?;
        let timed = time(|| {
            let pages = self.sandbox.rollback()?;
            self.sandbox.expect("state", &self.state)?;
            Ok(pages)
        })?;
        self.model.check(&self.sandbox, change)?;
        Ok(sample(timed))
    }

    /// Times a rollback of the last change, and then this one.
    fn cycle(&self, change: Change) -> Result<Sample> {
        let command = change.command();
        let answer = self.model.answer(change);
        let timed = time(|| {
            let pages = self.sandbox.rollback()?;
            self.sandbox.expect(&command, &answer)?;
            Ok(pages)
        });
        timed.map(sample)
    }

    fn check_all(&self) -> Result<()> {
        self.sandbox.rollback()?;
        self.model.check_all(&self.sandbox)
    }
}

/// Changes that between them reach 95% of the arena. A page's first write copies it, which leaves
/// it in the CPU's caches, and so warmer than the `copy` baseline's.
fn break_in() -> impl Iterator<Item = Change> {
    (0..3 * ARENA_PAGES / (10 * MIB)).map(|n| Change::new(10 * MIB, OTHER_SEEDS + n))
}

pub fn ten_mib(bench: &Bench) -> Result<Measured> {
    let images = probe::images(bench)?;
    let monitor = images.serve()?;
    let subject = Subject::usual(&monitor)?;
    let mut buffers = Buffers::new();
    subject.break_in()?;
    let measured = monitor.profile("rollback", || {
        alternate(COPY, ROUNDS, |round| {
            let change = Change::new(10 * MIB, round);
            Ok((subject.rollback(change)?, buffers.restore(change)))
        })
    })?;
    subject.check_all().map(|()| measured)
}

pub fn one_mib(bench: &Bench) -> Result<Measured> {
    let images = probe::images(bench)?;
    let (reload, state) = probe::reload(bench)?;
    let monitor = images.serve()?;
    let subject = Subject::usual(&monitor)?;
    monitor.profile("rollback", || {
        alternate(reload.baseline(), ROUNDS, |round| {
            let ours = subject.rollback(Change::new(MIB, round))?;
            Ok((ours, reload.time(BRIEF_STATE, &state)?))
        })
    })
}

pub fn checkpoint(bench: &Bench) -> Result<Measured> {
    const KEPT: usize = 4;
    let images = probe::images(bench)?;
    let monitor = images.serve()?;
    let mut subject = Subject::usual(&monitor)?;
    let mut buffers = Buffers::new();
    let mut snapshots = VecDeque::new();
    let mut step = |change| {
        let sandbox = &subject.sandbox;
        subject.model.apply(sandbox, change)?;
        let state = sandbox.run("state")?;
        let (micros, (id, pages)) = time(|| {
            let snapshot = sandbox.checkpoint()?;
            sandbox.expect("state", &state).map(|()| snapshot)
        })?;
        let theirs = buffers.save(change);
        snapshots.push_back(id);
        for old in snapshots.drain(..snapshots.len().saturating_sub(KEPT)) {
            monitor.request("DELETE", &format!("/v1/snapshots/{old}"), None)?;
        }
        Ok((sample((micros, pages)), theirs))
    };
    break_in().try_for_each(|change| step(change).map(drop))?;
    let measured = monitor.profile("checkpoint", || {
        alternate(COPY, ROUNDS, |round| step(Change::new(10 * MIB, round)))
    })?;
    // With all of RAM overwritten, what comes back can only be from the snapshots.
    subject.model.try_out(&subject.sandbox, Change::new(ARENA_PAGES, 2 * OTHER_SEEDS))?;
    subject.check_all().map(|()| measured)
}

pub fn cycle(bench: &Bench) -> Result<Measured> {
    let images = probe::images(bench)?;
    let monitor = images.serve()?;
    let subject = Subject::usual(&monitor)?;
    let mut buffers = Buffers::new();
    // Nothing ever collects this one's dirty pages, so after one round they take no faults.
    let mut untracked = Subject::usual(&monitor)?;
    let measured = monitor.profile("rollback", || {
        alternate(COPY, 3 * ROUNDS, |round| {
            let change = Change { places: 0, ..Change::new(10 * MIB, round) };
            let mut ours = subject.cycle(change)?;
            let command = change.command();
            let answer = untracked.model.answer(change);
            ours.value -= time(|| untracked.sandbox.expect(&command, &answer))?.0;
            untracked.model.record(change);
            Ok((ours, buffers.restore(change)))
        })
    })?;
    subject.check_all().map(|()| measured)
}

pub fn moving_cycle(bench: &Bench) -> Result<Measured> {
    let images = probe::images(bench)?;
    let (reload, _) = probe::reload(bench)?;
    let monitor = images.serve()?;
    let subject = Subject::usual(&monitor)?;
    break_in().try_for_each(|change| subject.cycle(change).map(drop))?;
    let measured = monitor.profile("rollback", || {
        alternate(reload.baseline(), ROUNDS / 2, |round| {
            let change = Change::new(10 * MIB, round);
            let ours = subject.cycle(change)?;
            Ok((ours, reload.time(&change.command(), &subject.model.answer(change))?))
        })
    })?;
    subject.check_all().map(|()| measured)
}

pub fn big_ram(bench: &Bench) -> Result<Measured> {
    const BIG_MIB: u64 = 8192;
    let free_mib = memory::available()? >> 20;
    ensure!(
        free_mib > BIG_MIB + 1024,
        "it needs 9 GiB of free memory, and there are {free_mib} MiB"
    );
    let big = probe::image(bench, BIG_MIB)?;
    let usual = probe::image(bench, MEMORY_MIB)?;
    let images = Images::new(bench, &[("big", big), (PROBE, usual)])?;
    // A monitor each, so that a cost that follows the whole process cannot cancel out.
    let ours = images.serve()?;
    let theirs = images.serve()?;
    let subjects = [Subject::new(&ours, "big", BIG_MIB, 0)?, Subject::usual(&theirs)?];
    against_itself("itself at 512 MiB", subjects)
}

pub fn deep(bench: &Bench) -> Result<Measured> {
    let images = probe::images(bench)?;
    let ours = images.serve()?;
    let theirs = images.serve()?;
    let at_depth = |monitor, depth| Subject::new(monitor, PROBE, MEMORY_MIB, depth);
    against_itself("itself at depth 1", [at_depth(&ours, 1000)?, at_depth(&theirs, 1)?])
}

fn against_itself(name: &'static str, [ours, theirs]: [Subject; 2]) -> Result<Measured> {
    alternate(Baseline::new(name), 2 * ROUNDS, |round| {
        let change = Change::new(MIB, round);
        Ok((ours.rollback(change)?, theirs.rollback(change)?.value))
    })
}
