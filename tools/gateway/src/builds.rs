//! A tenant's builds of templates. Each runs as `coppice image template`, and ends with the gateway.

use std::collections::VecDeque;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::{ErrorKind, Result, bad_request, host};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::io::{self, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::sync::Semaphore;

use crate::launch::Launcher;
use crate::uploads::Uploads;

/// How many of a tenant's builds are remembered, and so may be under way.
const MOST_KEPT: usize = 128;
const BUILD_LIMIT: Duration = Duration::from_secs(3600);
const LONGEST_LINE: u64 = 4096;
const LONGEST_CAUSE: u64 = 8192;
const LARGEST_LOG: usize = 1 << 20;
/// What a line takes in memory beyond its text.
const LINE_CHARGE: usize = 64;

pub struct Builds {
    pub uploads: Uploads,
    tenant: String,
    launcher: Arc<Launcher>,
    /// Oldest first.
    kept: Mutex<VecDeque<Arc<Build>>>,
    places: Semaphore,
}

pub struct Build {
    pub id: String,
    pub name: String,
    pub tags: Vec<String>,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub progress: Mutex<Progress>,
}

#[derive(Default)]
pub struct Progress {
    pub state: State,
    pub log: Vec<(Timestamp, String)>,
    log_bytes: usize,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub enum State {
    /// Its client is uploading its files.
    #[default]
    Announced,
    Queued,
    Running,
    Ready,
    Failed(String),
}

impl Builds {
    pub fn new(tenant: &str, launcher: Arc<Launcher>, at_once: u32, upload_mib: u32) -> Self {
        Self {
            uploads: Uploads::new(launcher.uploads(tenant), upload_mib),
            tenant: tenant.into(),
            launcher,
            kept: Mutex::default(),
            places: Semaphore::new(at_once as usize),
        }
    }

    /// Forgets the oldest that is not under way, if need be.
    pub fn add(&self, build: Build) -> Result<()> {
        let mut kept = self.kept.lock();
        if kept.len() == MOST_KEPT {
            let is_idle = |it: &Arc<Build>| {
                !matches!(it.progress.lock().state, State::Queued | State::Running)
            };
            let full = format_args!("this tenant has {MOST_KEPT} builds under way");
            let oldest = kept.iter().position(is_idle);
            kept.remove(oldest.ok_or_else(|| ErrorKind::OverBudget.because(full))?);
        }
        kept.push_back(build.into());
        Ok(())
    }

    pub fn find(&self, name: &str, id: &str) -> Option<Arc<Build>> {
        self.kept.lock().iter().find(|build| build.id == id && build.name == name).cloned()
    }

    /// Waits for its turn, and carries out the order, which is a line of JSON. Dropping the future ends the build.
    pub async fn run(&self, build: &Build, order: &str) -> Result<()> {
        let _place = self.places.acquire().await.map_err(host("wait for a turn"))?;
        build.progress.lock().state = State::Running;
        let ended = tokio::time::timeout(BUILD_LIMIT, self.run_builder(build, order)).await;
        let ended = ended.map_err(|_| bad_request("the build did not end in an hour"))?;
        ended.map_err(host("run the builder"))?.map_or(Ok(()), |cause| Err(bad_request(cause)))
    }

    /// Returns the cause, if it failed.
    async fn run_builder(&self, build: &Build, order: &str) -> io::Result<Option<String>> {
        self.uploads.create_folder()?;
        let mut command = Command::from(self.launcher.command_for(&self.tenant));
        command.args(["image", "template"]).current_dir(&self.uploads.folder);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn()?;
        let streams = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(mut stdin), Some(stdout), Some(stderr)) = streams else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        // It stays open, since the builder takes its end for ours.
        stdin.write_all(format!("{order}\n").as_bytes()).await?;
        let mut cause = Vec::new();
        let read_cause = async { stdout.take(LONGEST_CAUSE).read_to_end(&mut cause).await };
        tokio::try_join!(read_cause, self.keep_log(build, stderr))?;
        let status = child.wait().await?;
        let cause = if cause.is_empty() { status.to_string() } else { self.for_tenant(&cause) };
        Ok((!status.success()).then_some(cause))
    }

    async fn keep_log(&self, build: &Build, log: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut log = BufReader::new(log);
        let mut line = Vec::new();
        while (&mut log).take(LONGEST_LINE).read_until(b'\n', &mut line).await? > 0 {
            if !build.progress.lock().note(self.for_tenant(&line)) {
                return io::copy(&mut log, &mut io::sink()).await.map(drop);
            }
            line.clear();
        }
        Ok(())
    }

    /// The builder's words, without the host's path.
    fn for_tenant(&self, bytes: &[u8]) -> String {
        let socket = self.launcher.monitors.socket(&self.tenant);
        let text = String::from_utf8_lossy(bytes);
        let text = text.trim_end().trim_start_matches("coppice: ");
        text.replace(&*socket.to_string_lossy(), "its socket")
    }
}

impl Progress {
    /// Returns whether the log takes more.
    fn note(&mut self, line: String) -> bool {
        self.log_bytes += line.len() + LINE_CHARGE;
        let fits = self.log_bytes <= LARGEST_LOG;
        let line = if fits { line } else { "the log is over 1 MiB, and ends here".into() };
        self.log.push((Timestamp::now(), line));
        fits
    }
}
