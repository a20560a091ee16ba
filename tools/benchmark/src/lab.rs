//! Sends the rows that this host cannot run to the lab.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use coppice_client::folders;
use tempfile::TempDir;

use crate::bench::{Bench, in_lab};
use crate::report::{Guest, Report, Spec};

pub fn is_needed_for(bench: &Bench, guest: Guest) -> Result<bool> {
    let has_kvm = File::options().write(true).open("/dev/kvm").is_ok();
    if in_lab() || (guest == Guest::Probe && has_kvm) {
        return Ok(false);
    }
    let status = Command::new(bench.script("lab")).arg("needed").status();
    match status.context("cannot run tools/lab")?.code() {
        Some(0) => Ok(true),
        Some(1) => Ok(false),
        _ => bail!("`tools/lab needed` failed"),
    }
}

/// Builds what the guest needs, unless it is cached.
pub fn prepare(bench: &Bench, guest: Guest) -> Result<()> {
    if guest == Guest::Linux && !in_lab() {
        let mut setup = Command::new(bench.script("setup"));
        let status = setup.arg("image").stdout(std::io::stderr()).status();
        ensure!(status.context("cannot run tools/setup")?.success(), "`tools/setup image` failed");
    }
    Ok(())
}

/// Has the traces recorded there.
pub fn record(bench: &Bench) -> Result<()> {
    let status = benchmark(bench).arg("--record").status().context("cannot run tools/lab")?;
    ensure!(status.success(), "the lab could not record the traces");
    Ok(())
}

fn benchmark(bench: &Bench) -> Command {
    let mut lab = Command::new(bench.script("lab"));
    lab.args(["run", "--"]).arg(bench.program("coppice-bench"));
    lab
}

pub fn run(bench: &Bench, rows: &[&Spec]) -> Result<Report> {
    if rows.iter().any(|row| row.guest == Guest::Linux) {
        prepare(bench, Guest::Linux)?;
    }
    let names: Vec<_> = rows.iter().map(|row| row.name).collect();
    let mut lab = benchmark(bench);
    lab.args(["--json", "--only", &names.join(",")]);
    // The lab sees the cache, but not wherever Firecracker is.
    let cache = folders::cache()?;
    fs::create_dir_all(&cache)?;
    let visible = TempDir::with_prefix_in("bench.", cache)?;
    if let Some(firecracker) = &bench.firecracker {
        let copy = visible.path().join("firecracker");
        fs::copy(firecracker, &copy).context("cannot copy Firecracker for the lab")?;
        lab.arg("--firecracker").arg(copy);
    }
    let output = lab.stderr(Stdio::inherit()).output().context("cannot run tools/lab")?;
    serde_json::from_slice(&output.stdout)
        .with_context(|| format!("no report from the lab ({})", output.status))
}
