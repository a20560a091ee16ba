//! The flags that say how far the monitor confines itself.

use std::path::PathBuf;

use coppice_vmm::Confinement;

#[derive(clap::Args)]
#[group(id = "confinement")]
pub struct Flags {
    /// Do not filter system calls
    #[arg(long)]
    pub no_seccomp: bool,
    /// Open no path but this one and what is under it, for reading; can be repeated
    #[arg(long, value_name = "PATH")]
    allow_read: Vec<PathBuf>,
    /// The same, for reading and writing; the control socket's folder needs it
    #[arg(long, value_name = "PATH")]
    allow_write: Vec<PathBuf>,
}

impl Flags {
    /// Must come before the first thread.
    pub fn apply(&self) -> anyhow::Result<()> {
        let mut confinement = Confinement::default();
        confinement.seccomp = !self.no_seccomp;
        confinement.readable.clone_from(&self.allow_read);
        confinement.writable.clone_from(&self.allow_write);
        Ok(confinement.apply()?)
    }
}
