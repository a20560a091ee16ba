//! The programs around this executable: the monitor beside it, and its checkout's scripts.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};

/// Where this executable was built or installed.
pub struct Checkout {
    /// The monitor's executable, which may not be built yet.
    pub monitor: PathBuf,
    /// Absent if the executables were copied elsewhere.
    tools: Option<PathBuf>,
}

impl Checkout {
    pub fn find() -> Result<Self> {
        let executable = env::current_exe().context("cannot tell where this executable is")?;
        // Only where Cargo puts it: a script in any other folder above is not ours to run.
        let target = executable.ancestors().nth(2).filter(|folder| folder.ends_with("target"));
        let tools = target.map(|target| target.with_file_name("tools"));
        Ok(Self {
            monitor: executable.with_file_name("coppice-vmm"),
            tools: tools.filter(|tools| tools.join("lab").is_file()),
        })
    }

    /// A script under `tools`, with no input, and with its output among our notices.
    pub fn tool(&self, name: &str) -> Result<Command> {
        let tools = self.tools.as_ref().with_context(|| {
            format!("this needs tools/{name}: run the coppice in target/release of a checkout")
        })?;
        let mut command = Command::new(tools.join(name));
        command.stdin(Stdio::null()).stdout(io::stderr());
        Ok(command)
    }

    /// Whether the monitor should run in the lab, for lack of hardware KVM.
    pub fn lab_needed(&self) -> Result<bool> {
        if self.tools.is_none() {
            return Ok(false);
        }
        let status = self.tool("lab")?.arg("needed").status().context("cannot run tools/lab")?;
        match status.code() {
            Some(0) => Ok(true),
            Some(1) => Ok(false),
            _ => bail!("tools/lab needed failed ({status})"),
        }
    }
}

/// Runs a script that must succeed.
pub fn run(command: &mut Command) -> Result<()> {
    let program = PathBuf::from(command.get_program());
    let status = command.status().with_context(|| format!("cannot run {}", program.display()))?;
    ensure!(status.success(), "{} failed ({status})", program.display());
    Ok(())
}
