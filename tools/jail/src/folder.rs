//! A jail's folder. Only `root` in it is the tenant's: the records beside that are ours.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::{cgroups, mounts};

pub struct Folder(PathBuf);

impl Folder {
    /// `BASE/NAME/ID`, with no symbolic link in its path.
    pub fn new(base: &Path, name: &Path, id: &str) -> Result<Self> {
        let this = Self(resolve(base)?.join(name).join(id));
        for folder in this.root().ancestors().take(3) {
            ensure!(!folder.is_symlink(), "{folder:?} is a symbolic link");
        }
        Ok(this)
    }

    pub fn root(&self) -> PathBuf {
        self.0.join("root")
    }

    /// The pid file in the root is the tenant's to change, so there is another here.
    pub fn pid_record(&self) -> PathBuf {
        self.0.join("pid")
    }

    pub fn cgroups_record(&self) -> PathBuf {
        self.0.join("cgroups")
    }

    /// Holds the jail until this process ends or has become the monitor.
    pub fn lock(&self) -> Result<File> {
        let folder = File::open(&self.0).with_context(|| format!("cannot open {:?}", self.0))?;
        ensure!(folder.try_lock().is_ok(), "another jailer is at work on {:?}", self.0);
        Ok(folder)
    }

    /// Its monitor, if that runs. The root tells it from another process that has the same id.
    pub fn monitor(&self) -> Option<Pid> {
        let pid = Pid::from_raw(fs::read_to_string(self.pid_record()).ok()?.parse().ok()?)?;
        let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        (identity(format!("/proc/{pid}/root").as_ref())? == identity(&self.root())?).then_some(pid)
    }

    /// Stops the jail, and removes its cgroups and all its files.
    pub fn clean_up(&self) -> Result<()> {
        if !self.0.is_dir() {
            return Ok(());
        }
        let _lock = self.lock()?;
        // rm cannot tell a bind mount from a folder, and would empty it.
        if let Some(mount) = mounts::all()?.iter().find(|mount| mount.point.starts_with(&self.0)) {
            let point = mount.point.to_string_lossy();
            bail!("'{}' is a mount point: unmount it first", point.escape_debug());
        }
        self.stop()?;
        cgroups::remove(&self.cgroups_record())?;
        // Unlike the standard library, rm copes with a tree of any depth.
        let mut rm = Command::new("/bin/rm");
        let status = rm.args(["-rf", "--one-file-system", "--"]).arg(&self.0).status();
        ensure!(status.context("cannot run rm")?.success(), "cannot remove {:?}", self.0);
        Ok(())
    }

    fn stop(&self) -> Result<()> {
        for signal in [Signal::TERM, Signal::KILL] {
            let Some(pid) = self.monitor() else { break };
            // It may have ended just now.
            let _ = kill_process(pid, signal);
            for _ in (0..100).take_while(|_| self.monitor().is_some()) {
                thread::sleep(Duration::from_millis(50));
            }
        }
        match self.monitor() {
            Some(pid) => bail!("the monitor, process {pid}, does not end"),
            None => Ok(()),
        }
    }
}

/// The real path of a folder, as far as that exists.
fn resolve(path: &Path) -> Result<PathBuf> {
    let mut real = PathBuf::new();
    for part in std::path::absolute(path)?.components() {
        if part == Component::ParentDir {
            real.pop();
        } else {
            real.push(part);
            real = real.canonicalize().unwrap_or(real);
        }
    }
    Ok(real)
}
