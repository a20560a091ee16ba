//! `gateway` and `key`, which the gateway's own program carries out.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::installation::Installation;
use crate::output::Output;

/// Becomes that program.
pub fn run(out: Output, command: &str, arguments: &[OsString]) -> Result<()> {
    let installation = Installation::find()?;
    let program = installation.monitor.with_file_name("coppice-gateway");
    ensure!(program.is_file(), "{} is missing: {}", program.display(), installation.remedy());
    let mut gateway = Command::new(&program);
    gateway.arg(command).args(out.json.then_some("--json")).args(arguments);
    gateway.env("COPPICE_PROGRAM", std::env::current_exe()?);
    Err(gateway.exec()).with_context(|| format!("cannot run {}", program.display()))
}
