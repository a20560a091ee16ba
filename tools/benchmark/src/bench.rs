//! What every row shares: the programs under test, a scratch folder, and the clock.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use coppice_client::{Client, VmmProcess};
use rustix::process::{Resource, getrlimit, setrlimit};
use tempfile::TempDir;

/// The longest wait for any one answer.
pub const PATIENCE: Duration = Duration::from_secs(600);

pub struct Bench {
    /// Where cargo left our programs.
    programs: PathBuf,
    pub firecracker: Option<PathBuf>,
    scratch: TempDir,
    names: Cell<u64>,
}

impl Bench {
    pub fn new(firecracker: Option<PathBuf>) -> Result<Self> {
        let find = |path: PathBuf| {
            ensure!(path.is_file(), "--firecracker: {} is not a file", path.display());
            Ok(fs::canonicalize(path)?)
        };
        // A hundred live baselines hold three descriptors each.
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files).context("cannot raise the limit on open files")?;
        let mut programs = env::current_exe().context("cannot find this program")?;
        programs.pop();
        let scratch =
            TempDir::with_prefix("coppice-bench.").context("cannot make a scratch folder")?;
        let mut firecracker = firecracker.map(find).transpose()?;
        // The lab reads the checkout anew each time, but not the cache. So both start from a copy.
        if in_lab() {
            let copy = |from: &Path, name: &str| {
                let to = scratch.path().join(name);
                fs::copy(from, &to).with_context(|| format!("cannot copy {from:?}")).map(|_| to)
            };
            firecracker = firecracker.map(|path| copy(&path, "firecracker")).transpose()?;
            for name in ["coppice-vmm", "coppice-net"] {
                copy(&programs.join(name), name)?;
            }
        }
        Ok(Self { programs, firecracker, scratch, names: Cell::new(0) })
    }

    /// A program of this workspace.
    pub fn program(&self, name: &str) -> PathBuf {
        let copy = self.scratch.path().join(name);
        if copy.exists() { copy } else { self.programs.join(name) }
    }

    /// A script in the checkout's `tools`.
    pub fn script(&self, name: &str) -> PathBuf {
        self.programs.join("../../tools").join(name)
    }

    /// A new scratch folder, gone when it is dropped.
    pub fn folder(&self) -> Result<TempDir> {
        TempDir::new_in(self.scratch.path()).context("cannot make a scratch folder")
    }

    /// A scratch folder that stays for later rows.
    pub fn shared_folder(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Starts a monitor on a socket of its own, with its serial console piped or else unused.
    pub fn spawn(&self, command: &mut Command, console: bool) -> Result<(VmmProcess, Client)> {
        let serial = if console { Stdio::piped } else { Stdio::null };
        let socket = format!("{}.sock", self.names.replace(self.names.get() + 1));
        // Filling 8 GiB, or anything in the lab, outlasts the usual limits on a guest.
        command.env("COPPICE_TIME_SCALE", "20").stdin(serial()).stdout(serial());
        let socket = self.scratch.path().join(socket);
        let (process, client) = VmmProcess::spawn(command, &socket, PATIENCE)?;
        client.set_timeout(Some(PATIENCE))?;
        Ok((process, client))
    }
}

/// A process that ends when this is dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        // These fail only if it has ended.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Whether this process runs in the lab, however it got there.
pub fn in_lab() -> bool {
    Path::new("/run/lab").is_dir()
}

/// How many microseconds `work` takes.
pub fn time<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let start = Instant::now();
    let outcome = work()?;
    Ok((start.elapsed().as_secs_f64() * 1e6, outcome))
}

/// Lets one side's clearing up end before the other side is timed.
pub fn settle() {
    thread::sleep(Duration::from_millis(if in_lab() { 500 } else { 20 }));
}

pub fn read(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
