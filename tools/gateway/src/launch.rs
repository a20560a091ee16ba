//! Where tenants' monitors come from, and the programs that are run for tenants.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use coppice_client::folders;

/// Something that answers as a monitor does, for each tenant.
pub trait Monitors: Send + Sync {
    /// Where the tenant's is, or will be once it is started.
    fn socket(&self, tenant: &str) -> PathBuf;

    /// Returns once it listens.
    fn start(&self, tenant: &str, flags: &[String]) -> Result<()>;

    /// Whether a tenant of this name may have sandboxes.
    fn exists(&self, tenant: &str) -> bool;

    /// Whether a sandbox can move, which it does only while nothing is connected to its ports.
    fn moves_sandboxes(&self) -> bool;
}

/// Starts monitors and builds.
pub struct Launcher {
    /// The monitors.
    pub monitors: Box<dyn Monitors>,
    home: PathBuf,
    command: PathBuf,
}

/// The `coppice` command.
pub fn coppice_program() -> Result<PathBuf> {
    let beside = env::current_exe()?.with_file_name("coppice");
    Ok(folders::from_env("COPPICE_PROGRAM").unwrap_or(beside))
}

impl Launcher {
    /// One that keeps uploads in `home`.
    pub fn new(home: &Path, monitors: impl Monitors + 'static) -> Result<Self> {
        Ok(Self { monitors: Box::new(monitors), home: home.into(), command: coppice_program()? })
    }

    pub(crate) fn uploads(&self, tenant: &str) -> PathBuf {
        self.home.join("uploads").join(tenant)
    }

    /// The `coppice` command, as a client of this tenant's monitor.
    pub(crate) fn command_for(&self, tenant: &str) -> Command {
        let mut command = Command::new(&self.command);
        command.env("COPPICE_SOCKET", self.monitors.socket(tenant)).env_remove("COPPICE_URL");
        command
    }
}
