//! The writes of real Linux calls, made by the probe, so that the times are native.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use coppice_probe::pattern;
use serde_json::json;

use super::{alternate, sample};
use crate::bench::{Bench, time};
use crate::monitor::{Images, Sandbox, expect, string};
use crate::probe::{self, MEMORY_MIB, PROBE};
use crate::reload::text;
use crate::report::{Baseline, Measured, Sample};
use crate::trace::{GCC, PYTHON, Trace};

const ROUNDS: u64 = 100;
/// What a model takes to think, at the very least.
const QUIET: Duration = Duration::from_millis(100);

pub fn python(bench: &Bench) -> Result<Measured> {
    cycle(bench, &Trace::of(bench, PYTHON)?)
}

pub fn gcc(bench: &Bench) -> Result<Measured> {
    cycle(bench, &Trace::of(bench, GCC)?)
}

fn images<'a>(bench: &'a Bench, trace: &Trace) -> Result<Images<'a>> {
    let mut image = probe::image(bench, MEMORY_MIB)?;
    image["initrd"] = text(&trace.path)?.into();
    image["warm"] = json!([["fill"], ["idle"]]);
    Images::new(bench, &[(PROBE, image)])
}

/// What a replay answers, after one of the value `last` or else in a filled arena.
fn answer(trace: &Trace, last: Option<u64>) -> u64 {
    let words = trace.writes.iter().flat_map(|write| write.words().map(|word| (write.page, word)));
    let old = words.map(|(page, word)| match last {
        Some(value) => pattern::dirtied(page, word, value),
        None => pattern::filled(page, word),
    });
    old.fold(0, u64::wrapping_add)
}

/// Each timed cycle follows an untimed one at once, so it pays for all that the other put off.
fn cycle(bench: &Bench, trace: &Trace) -> Result<Measured> {
    let images = images(bench, trace)?;
    let (reload, _) = probe::reload_with(bench, Some(&trace.path))?;
    let monitor = images.serve()?;
    let sandbox = monitor.create(PROBE)?;
    let answer = answer(trace, None).to_string();
    monitor.profile("rollback", || {
        alternate(reload.baseline(), ROUNDS, |round| {
            let command = format!("replay {round}");
            let cycle = || {
                let pages = sandbox.rollback()?;
                sandbox.expect(&command, &answer).map(|()| pages)
            };
            cycle()?;
            Ok((sample(time(cycle)?), reload.time(&command, &answer)?))
        })
    })
}

pub fn atomic_reply(bench: &Bench) -> Result<Measured> {
    let trace = Trace::of(bench, PYTHON)?;
    let images = images(bench, &trace)?;
    let monitor = images.serve()?;
    let undone = monitor.create(PROBE)?;
    let kept = monitor.create(PROBE)?;
    let fail = |sandbox: &Sandbox, atomic: bool, round: u64, answer: u64| {
        let command = format!("replay {round}; exit 1");
        let body = json!({"command": command, "atomic": atomic, "count_pages": false});
        sleep(QUIET);
        let (micros, reply) = time(|| sandbox.post("exec", &body))?;
        ensure!(reply["rolled_back"] == atomic, "the call answered {reply}");
        expect(&command, string(&reply["stdout"])?, &format!("{answer}\n1\n")).map(|()| micros)
    };
    alternate(Baseline::new("the same call, not atomic"), ROUNDS / 2, |round| {
        let value = fail(&undone, true, round, answer(&trace, None))?;
        let theirs = fail(&kept, false, round, answer(&trace, round.checked_sub(1)))?;
        Ok((Sample { value, pages: None }, theirs))
    })
}
