//! What a process for each VM costs: other rows, against themselves in a monitor with no workers.

use anyhow::Result;

use super::alternate;
use super::fork::Parent;
use super::rollback::Subject;
use crate::bench::{Bench, settle};
use crate::probe::{self, Change, MIB};
use crate::report::{Baseline, Measured, Sample};

const ROUNDS: u64 = 200;

/// Each side goes first in every other round.
fn compare<T>(sides: &[T; 2], measure: impl Fn(&T, u64) -> Result<Sample>) -> Result<Measured> {
    alternate(Baseline::new("the same with --no-workers"), ROUNDS, |round| {
        let first = (round % 2) as usize;
        let mut samples = [measure(&sides[first], round)?, measure(&sides[1 - first], round)?];
        samples.rotate_left(first);
        let [ours, theirs] = samples;
        Ok((ours, theirs.value))
    })
}

fn rollback(bench: &Bench, pages: u64, over_own_pages: bool) -> Result<Measured> {
    let images = probe::images(bench)?;
    let monitors = [images.serve()?, images.serve_with(&["--no-workers"])?];
    let mut subjects = [Subject::usual(&monitors[0])?, Subject::usual(&monitors[1])?];
    for subject in &mut subjects {
        match over_own_pages {
            true => subject.keep(Change::new(pages, 0))?,
            false if pages > MIB => subject.break_in()?,
            false => {}
        }
    }
    compare(&subjects, |subject, round| {
        let places = if over_own_pages { 0 } else { round };
        subject.rollback(Change { places, ..Change::new(pages, round + 1) })
    })
}

pub fn rollback_1m(bench: &Bench) -> Result<Measured> {
    rollback(bench, MIB, false)
}

pub fn rollback_10m(bench: &Bench) -> Result<Measured> {
    rollback(bench, 10 * MIB, false)
}

pub fn rollback_own(bench: &Bench) -> Result<Measured> {
    rollback(bench, 5 * MIB, true)
}

pub fn fork_1(bench: &Bench) -> Result<Measured> {
    let images = probe::images(bench)?;
    let monitors = [images.serve()?, images.serve_with(&["--no-workers"])?];
    let parents = [Parent::new(&monitors[0])?, Parent::new(&monitors[1])?];
    compare(&parents, |parent, _| {
        let sample = parent.fork(1)?;
        settle();
        settle();
        Ok(sample)
    })
}
