//! How many pages real Linux calls cost, each against a limit. Counts are real even in the lab.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{alternate_after, sample};
use crate::bench::Bench;
use crate::image::{self, LINUX};
use crate::monitor::{Sandbox, count};
use crate::report::{Baseline, Measured};
use crate::trace::{GCC, PYTHON};

const ROUNDS: u64 = 5;
const LIMIT: Baseline = Baseline::new("its limit");
/// The compiler and Node's library, which are larger than that together.
const READ: &str = "test $(cat $(gcc -print-prog-name=cc1) /usr/lib/*/libnode.so.* | head -c 62M | \
    wc -c) = $((62 << 20))";

pub fn undo_false(bench: &Bench) -> Result<Measured> {
    undo(bench, 250, "false")
}

pub fn undo_python(bench: &Bench) -> Result<Measured> {
    undo(bench, 900, &format!("{} && false", PYTHON.command))
}

pub fn undo_reading(bench: &Bench) -> Result<Measured> {
    undo(bench, 1000, &format!("{READ} && false"))
}

pub fn undo_gcc(bench: &Bench) -> Result<Measured> {
    undo(bench, 3500, &format!("{} && false", GCC.command))
}

pub fn keep_freed(bench: &Bench) -> Result<Measured> {
    keep(bench, 1500, "python3 -c 'b\"x\" * (64 << 20)'")
}

pub fn keep_file(bench: &Bench) -> Result<Measured> {
    keep(bench, 10_000, "head -c 32M /dev/urandom >/root/file; sync")
}

/// Each call is in a new sandbox, where nothing has been done for it ahead.
fn undo(bench: &Bench, limit: u32, command: &str) -> Result<Measured> {
    measure(bench, limit, |sandbox| {
        let reply = sandbox.post("exec", &json!({"command": command, "atomic": true}))?;
        let is_right = reply["exit_code"] == 1 && reply["stderr"] == "";
        ensure!(is_right && reply["rolled_back"] == true, "the call answered {reply}");
        count(&reply["pages"])
    })
}

fn keep(bench: &Bench, limit: u32, command: &str) -> Result<Measured> {
    measure(bench, limit, |sandbox| {
        sandbox.run(command)?;
        let reply = sandbox.post("checkpoint", &json!({}))?;
        Ok(count(&reply["pages"])? + count(&reply["blocks"])?)
    })
}

fn measure(bench: &Bench, limit: u32, work: impl Fn(&Sandbox) -> Result<u64>) -> Result<Measured> {
    let monitor = image::images(bench)?.serve()?;
    alternate_after(0, LIMIT, ROUNDS, |_| {
        let sandbox = monitor.create(LINUX)?;
        let pages = work(&sandbox)?;
        sandbox.delete()?;
        Ok((sample((pages as f64, pages)), limit.into()))
    })
}
