//! A checkpoint that is on disk when it returns.

use std::fs::{self, File};
use std::io::Write;

use anyhow::Result;
use coppice_probe::pattern::{self, PAGE_SIZE};
use serde_json::json;

use super::{alternate, sample};
use crate::bench::{Bench, settle, time};
use crate::monitor::{count, string};
use crate::probe::{self, ARENA_PAGES, Change, MEMORY_MIB, MIB, Model, PROBE};
use crate::reload::text;
use crate::report::{Baseline, Measured};

const ROUNDS: u64 = 40;

pub fn checkpoint(bench: &Bench) -> Result<Measured> {
    let images = probe::images(bench)?;
    let folder = bench.folder()?;
    let monitor = images.serve_with(&["--store", text(&folder.path().join("store"))?])?;
    let sandbox = monitor.create(PROBE)?;
    let mut model = Model::filled(MEMORY_MIB);
    let start = sandbox.post("checkpoint", &json!({"name": "start"}))?;
    let file = folder.path().join("baseline");
    let baseline = Baseline::new("writing and syncing those bytes to one file");
    alternate(baseline, ROUNDS, |round| {
        let change = Change::new(10 * MIB, round);
        model.apply(&sandbox, change)?;
        let state = sandbox.run("state")?;
        let (micros, reply) = time(|| {
            let reply = sandbox.post("checkpoint", &json!({"name": "durable"}))?;
            sandbox.expect("state", &state).map(|()| reply)
        })?;
        sandbox.post("rollback", &json!({"snapshot": start["id"]}))?;
        model = Model::filled(MEMORY_MIB);
        monitor.request("DELETE", &format!("/v1/snapshots/{}", string(&reply["id"])?), None)?;
        settle();

        // The probe fills its pages with bytes that do not compress.
        let words = |page| (0..PAGE_SIZE / 8).map(move |word| pattern::filled(page, word));
        let words = change.pages(ARENA_PAGES).flat_map(words);
        let bytes: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
        let (theirs, ()) = time(|| {
            let mut file = File::create(&file)?;
            file.write_all(&bytes)?;
            Ok(file.sync_all()?)
        })?;
        fs::remove_file(&file)?;
        File::open(folder.path())?.sync_all()?;
        settle();
        Ok((sample((micros, count(&reply["pages"])?)), theirs))
    })
}
