//! The host memory of many sandboxes.

use anyhow::{Context, Result, ensure};
use coppice_probe::pattern::{PAGE_SIZE, scatter};
use serde_json::json;

use crate::bench::{Bench, settle};
use crate::memory::Meter;
use crate::monitor::{count, string};
use crate::probe::{self, Change, MEMORY_MIB, MIB, Model, PROBE};
use crate::report::{Baseline, Measured, Sample};

pub fn forks(bench: &Bench) -> Result<Measured> {
    const FORKS: u64 = 100;
    let images = probe::images(bench)?;
    let meter = Meter::start()?;
    let monitor = images.serve()?;
    let parent = monitor.create(PROBE)?;
    let mut model = Model::filled(MEMORY_MIB);
    let change = Change::new(200 * MIB, 0);
    model.apply(&parent, change)?;
    let state = parent.run("state")?;
    let before = monitor.pages_moved()?;
    let children = parent.fork(&json!({"count": FORKS}))?;
    let pages = monitor.pages_moved()?.saturating_sub(before);
    parent.delete()?;
    for child in &children {
        child.expect("state", &state)?;
        model.check(child, Change { count: MIB, ..change })?;
    }
    settle();
    let value = meter.read(monitor.process.pid())? as f64;
    for child in &children {
        ensure!(child.state()? == "running", "a fork is not running");
    }
    model.check_all(&children[0])?;
    let theirs = ((FORKS * MEMORY_MIB) << 20) as f64;
    Ok(Measured {
        baseline: Baseline::new("100 x 512 MiB"),
        rounds: vec![(Sample { value, pages: Some(pages) }, theirs)],
    })
}

pub fn idle(bench: &Bench) -> Result<Measured> {
    const SANDBOXES: u64 = 50_000;
    const WOKEN: usize = 200;
    let images = probe::images(bench)?;
    let meter = Meter::start()?;
    let monitor = images.serve()?;
    let parent = monitor.create(PROBE)?;
    let model = Model::filled(MEMORY_MIB);
    let (root, _) = parent.checkpoint()?;
    // Always the same page, so that the parent's own memory stays out of the figure.
    let change = |index| Change { places: 0, ..Change::new(1, index) };
    let mut sandboxes = Vec::new();
    for index in 0..SANDBOXES {
        model.try_out(&parent, change(index))?;
        sandboxes.extend(parent.fork(&json!({"count": 1, "suspended": true}))?);
        parent.post("rollback", &json!({"snapshot": root}))?;
    }
    parent.delete()?;
    settle();
    let total = meter.read(monitor.process.pid())?;

    let tree = monitor.request("GET", "/v1/snapshots", None)?;
    let mut own_pages = 0;
    for snapshot in tree["snapshots"].as_array().context("no list of snapshots")? {
        if !snapshot["parent"].is_null() && string(&snapshot["id"])? != root {
            own_pages += count(&snapshot["pages"])?;
        }
    }
    for index in scatter(SANDBOXES, 0).take(WOKEN) {
        let sandbox = &sandboxes[index as usize];
        let mut model = Model::filled(MEMORY_MIB);
        ensure!(sandbox.state()? == "suspended", "a sandbox is not suspended");
        model.record(change(index));
        model.check(sandbox, change(index))?;
    }
    let beyond = total.checked_sub(own_pages * PAGE_SIZE);
    let value = beyond.context("the snapshots list more pages than the monitor holds")? as f64;
    let ours = Sample { value: value / SANDBOXES as f64, pages: Some(own_pages / SANDBOXES) };
    Ok(Measured {
        baseline: Baseline::new("2 MiB, a Wasm instance's"),
        rounds: vec![(ours, f64::from(2 << 20))],
    })
}
