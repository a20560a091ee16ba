//! Loading from the store: paging in by userfaultfd, against reading everything first.
//!
//! The store is in the page cache. The guest's memory is random, so the baseline has nothing to
//! decompress.

use anyhow::Result;
use serde_json::json;

use super::alternate;
use crate::bench::{Bench, settle, time};
use crate::probe::{self, BRIEF_STATE, Change, MEMORY_MIB, MIB, Model, PROBE};
use crate::reload::text;
use crate::report::{Baseline, Measured, Sample, percentile};

const ROUNDS: u64 = 10;

pub fn load(bench: &Bench) -> Result<Measured> {
    let images = probe::images(bench)?;
    let (reload, brief_state) = probe::reload(bench)?;
    let folder = bench.folder()?;
    let model = Model::filled(MEMORY_MIB);
    let store = ["--store", text(folder.path())?];
    let (snapshot, state) = {
        let monitor = images.serve_with(&store)?;
        let sandbox = monitor.create(PROBE)?;
        let (snapshot, _) = sandbox.checkpoint()?;
        monitor.request("POST", &format!("/v1/snapshots/{snapshot}/persist"), Some(&json!({})))?;
        (snapshot, sandbox.run("state")?)
    };
    // From the start of a process to the first answer, and to the end of the first work.
    let load = |flags: &[&str], work: Change| {
        settle();
        let answer = model.answer(work);
        let (started, monitor) = time(|| images.serve_with(&[&store, flags].concat()))?;
        let (answered, sandbox) = time(|| {
            let sandbox = monitor.create_with(&json!({"snapshot": snapshot}))?;
            sandbox.expect("state", &state).map(|()| sandbox)
        })?;
        let (worked, ()) = time(|| sandbox.expect(&work.command(), &answer))?;
        anyhow::Ok([started + answered, started + answered + worked])
    };
    let mut figures = Vec::new();
    let measured = alternate(Baseline::new("reading it whole (--no-uffd)"), ROUNDS, |round| {
        let work = Change::new(10 * MIB, round);
        let lazy = load(&[], work)?;
        let whole = load(&["--no-uffd"], work)?;
        let mapped = [
            reload.time(BRIEF_STATE, &brief_state)?,
            reload.time(&work.command(), &model.answer(work))?,
        ];
        figures.push([lazy, whole, mapped]);
        Ok((Sample { value: lazy[0], pages: None }, whole[0]))
    })?;

    let file_mapping = format!("a mapped file, by {}", reload.baseline().name);
    for (way, name) in ["userfaultfd", "read whole", &file_mapping].into_iter().enumerate() {
        let [answer, work] = [0, 1].map(|stage| {
            let rounds = figures.iter().rev().take(ROUNDS as usize);
            percentile(rounds.map(|round| round[way][stage] / 1e3), 50).unwrap_or(f64::NAN)
        });
        eprintln!(
            "bench:   {name}: answers after {answer:.1} ms, has dirtied 10 MiB after {work:.1} ms"
        );
    }
    Ok(measured)
}
