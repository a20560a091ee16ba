//! `gateway`, `key` and `node`, which programs beside this one carry out.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::installation::Installation;
use crate::output::Output;

/// Becomes that program.
pub fn run(out: Output, program: &str, command: &str, arguments: &[OsString]) -> Result<()> {
    let installation = Installation::find()?;
    let program = installation.monitor.with_file_name(program);
    ensure!(program.is_file(), "{} is missing: {}", program.display(), installation.remedy());
    let mut sibling = Command::new(&program);
    sibling.arg(command).args(out.json.then_some("--json")).args(arguments);
    sibling.env("COPPICE_PROGRAM", std::env::current_exe()?);
    Err(sibling.exec()).with_context(|| format!("cannot run {}", program.display()))
}
