//! Loading from the store, by userfaultfd.
//!
//! The store is in the page cache. The guest's memory is random, so there is nothing to decompress.

use anyhow::Result;
use serde_json::json;
use tempfile::TempDir;

use super::alternate;
use crate::bench::{Bench, settle, time};
use crate::monitor::Images;
use crate::probe::{self, Change, MEMORY_MIB, MIB, Model, PROBE};
use crate::reload::text;
use crate::report::{Baseline, Measured, Sample};

const ROUNDS: u64 = 10;

/// A store with one snapshot of the probe.
pub struct Stored<'a> {
    pub images: Images<'a>,
    pub folder: TempDir,
    pub snapshot: String,
    pub state: String,
}

impl<'a> Stored<'a> {
    pub fn new(bench: &'a Bench) -> Result<Self> {
        let images = probe::images(bench)?;
        let folder = bench.folder()?;
        let monitor = images.serve_with(&["--store", text(folder.path())?])?;
        let sandbox = monitor.create(PROBE)?;
        let (snapshot, _) = sandbox.checkpoint()?;
        monitor.request("POST", &format!("/v1/snapshots/{snapshot}/persist"), Some(&json!({})))?;
        let state = sandbox.run("state")?;
        Ok(Self { images, folder, snapshot, state })
    }

    /// The microseconds from the start of a monitor to the answer of a sandbox of that snapshot.
    fn time(&self, flags: &[&str], command: &str, answer: &str) -> Result<f64> {
        let flags = [&["--store", text(self.folder.path())?], flags].concat();
        settle();
        let (micros, _monitor) = time(|| {
            let monitor = self.images.serve_with(&flags)?;
            monitor.create_with(&json!({"snapshot": self.snapshot}))?.expect(command, answer)?;
            Ok(monitor)
        })?;
        Ok(micros)
    }
}

pub fn load(bench: &Bench) -> Result<Measured> {
    let stored = Stored::new(bench)?;
    alternate(Baseline::new("reading it whole (--no-uffd)"), ROUNDS, |_| {
        let value = stored.time(&[], "state", &stored.state)?;
        Ok((Sample { value, pages: None }, stored.time(&["--no-uffd"], "state", &stored.state)?))
    })
}

pub fn work(bench: &Bench) -> Result<Measured> {
    let stored = Stored::new(bench)?;
    let (reload, _) = probe::reload(bench)?;
    let model = Model::filled(MEMORY_MIB);
    alternate(reload.baseline(), ROUNDS, |round| {
        let change = Change::new(10 * MIB, round);
        let command = change.command();
        let answer = model.answer(change);
        let value = stored.time(&[], &command, &answer)?;
        Ok((Sample { value, pages: None }, reload.time(&command, &answer)?))
    })
}
