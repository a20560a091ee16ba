//! The audit log: a line of JSON for each denial and each use of a secret, in a file of the host that no snapshot holds.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use coppice_api::{AuditEntry, ErrorKind, Result, SandboxId, host};
use parking_lot::Mutex;
use serde_json::json;

/// A log of this size becomes `NAME.1`, in place of the one before.
const MAX_BYTES: u64 = 64 << 20;
/// The most characters of a name, a target or a reason.
const MAX_TEXT: usize = 512;
/// Longer than any line of ours.
const MAX_LINE: u64 = 16 << 10;
/// The most lines that wait to be written, or are read at once.
const MAX_LINES: usize = 10_000;

pub struct AuditLog {
    path: PathBuf,
    /// Held while the files are renamed, written or opened.
    files_lock: Mutex<()>,
    queued: Mutex<Vec<AuditEntry>>,
}

/// A line, dated now.
pub fn entry(sandbox: SandboxId, name: Option<&str>, target: &str) -> AuditEntry {
    AuditEntry {
        time_ms: UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
        sandbox,
        sandbox_name: name.map(String::from),
        denied: None,
        secret: None,
        target: clip(target),
        tool: None,
        reason: None,
        skipped: None,
    }
}

/// As much of a text as a line may hold.
pub fn clip(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

impl AuditLog {
    pub fn new(path: PathBuf) -> Self {
        Self { path, files_lock: Mutex::default(), queued: Mutex::default() }
    }

    /// As [`Self::new`], for a file that must be usable now.
    pub fn checked(path: &Path) -> Result<Self> {
        let log = Self::new(path.into());
        log.open().map(|_| log).map_err(|why| {
            ErrorKind::BadRequest.because(format!("cannot open the audit log {path:?}: {why}"))
        })
    }

    /// The line is on disk when this returns, or else in the monitor's own log.
    pub fn record(&self, entry: AuditEntry) {
        self.write(Some(entry));
    }

    /// Leaves the line for the next [`flush`](Self::flush), as a thread that serves a guest must.
    /// Returns false if too many are waiting.
    pub fn queue(&self, entry: AuditEntry) -> bool {
        let mut queued = self.queued.lock();
        (queued.len() < MAX_LINES).then(|| queued.push(entry)).is_some()
    }

    pub fn flush(&self) {
        self.write(None);
    }

    fn write(&self, last: Option<AuditEntry>) {
        let files_lock = self.files_lock.lock();
        let mut entries = std::mem::take(&mut *self.queued.lock());
        entries.extend(last);
        if entries.is_empty() {
            return;
        }
        let appended = self.append(&entries);
        drop(files_lock);
        let sync = |log: File| if log.metadata()?.is_file() { log.sync_data() } else { Ok(()) };
        if let Err(why) = appended.and_then(sync) {
            for entry in entries {
                tracing::warn!("cannot write to {:?}: {why}: {}", self.path, json!(entry));
            }
        }
    }

    fn append(&self, entries: &[AuditEntry]) -> io::Result<File> {
        if fs::metadata(&self.path).is_ok_and(|log| log.len() >= MAX_BYTES) {
            fs::rename(&self.path, self.older())?;
        }
        let mut log = self.open()?;
        // One write for each, so that a pipe, or a file that monitors share, has only whole lines.
        entries
            .iter()
            .try_for_each(|entry| log.write_all(format!("{}\n", json!(entry)).as_bytes()))?;
        Ok(log)
    }

    /// Anew each time, so that whoever collects the log can move it away.
    fn open(&self) -> io::Result<File> {
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut options = File::options();
        options.append(true).create(true).mode(0o600);
        options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(&self.path)
    }

    fn older(&self) -> PathBuf {
        self.path.with_added_extension("1")
    }

    /// The last lines of the sandbox with this id or name, or of all. Damaged ones are passed over.
    pub fn tail(&self, sandbox: Option<&str>, limit: usize) -> Result<Vec<AuditEntry>> {
        if limit > MAX_LINES {
            return Err(ErrorKind::BadRequest
                .because(format_args!("the limit is at most {MAX_LINES} lines, not {limit}")));
        }
        self.read(sandbox, limit).map_err(host(&format!("read the audit log {:?}", self.path)))
    }

    fn read(&self, sandbox: Option<&str>, limit: usize) -> io::Result<Vec<AuditEntry>> {
        self.flush();
        let files_lock = self.files_lock.lock();
        let files = [open_regular(&self.path)?, open_regular(&self.older())?];
        drop(files_lock);
        // The text is searched first, since parsing all of a full log would take a second.
        let fields = ["sandbox", "sandbox_name"];
        let marks =
            sandbox.map(|wanted| fields.map(|field| format!("\"{field}\":{}", json!(wanted))));
        let mut entries = Vec::new();
        for mut file in files.into_iter().flatten().map(BufReader::new) {
            let room = limit - entries.len();
            let mut last = VecDeque::new();
            let mut line = Vec::new();
            while room > 0 && file.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
                let text = str::from_utf8(&line).unwrap_or_default();
                let marked = |marks: &[String; 2]| marks.iter().any(|mark| text.contains(mark));
                if text.starts_with('{')
                    && text.ends_with("}\n")
                    && marks.as_ref().is_none_or(marked)
                {
                    last.drain(..usize::from(last.len() == room));
                    last.push_back(text.to_owned());
                }
                line.clear();
            }
            entries.splice(..0, last.iter().filter_map(|line| serde_json::from_str(line).ok()));
        }
        Ok(entries)
    }
}

/// Opening a pipe would take lines from its reader.
fn open_regular(path: &Path) -> io::Result<Option<File>> {
    match path.metadata() {
        Ok(found) if found.is_file() => File::open(path).map(Some),
        Ok(_) => Err(io::Error::other("it is not a regular file")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
