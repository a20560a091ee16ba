//! The audit log: a line of JSON for each denial, in a file of the host that no snapshot holds.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use coppice_snapshot::SandboxId;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::Tenant;
use crate::error::{ErrorKind, Result, host};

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
    turn: Mutex<()>,
    queued: Mutex<Vec<Value>>,
    warn: fn(&dyn std::fmt::Display),
}

/// A line, dated now. `details` are its other fields.
pub fn entry(id: SandboxId, name: Option<&str>, details: &[(&str, &str)]) -> Value {
    let time_ms = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    let mut entry = json!({"time_ms": time_ms, "sandbox": id, "sandbox_name": name});
    for (field, text) in details {
        entry[field] = text.chars().take(MAX_TEXT).collect::<String>().into();
    }
    entry
}

impl AuditLog {
    pub fn new(path: PathBuf, warn: fn(&dyn std::fmt::Display)) -> Self {
        Self { path, turn: Mutex::default(), queued: Mutex::default(), warn }
    }

    /// As [`Self::new`], for a file that must be usable now.
    pub fn checked(path: &Path, warn: fn(&dyn std::fmt::Display)) -> Result<Self> {
        let log = Self::new(path.into(), warn);
        log.open().map(|_| log).map_err(|why| {
            ErrorKind::BadRequest.because(format!("cannot open the audit log {path:?}: {why}"))
        })
    }

    /// The line is on disk when this returns, or else in the monitor's own log.
    pub fn record(&self, entry: Value) {
        self.write(Some(entry));
    }

    /// Leaves the line for the next [`flush`](Self::flush), as a thread that serves a guest must.
    /// Returns false if too many are waiting.
    pub fn queue(&self, entry: Value) -> bool {
        let mut queued = self.queued.lock();
        (queued.len() < MAX_LINES).then(|| queued.push(entry)).is_some()
    }

    pub fn flush(&self) {
        self.write(None);
    }

    fn write(&self, last: Option<Value>) {
        let turn = self.turn.lock();
        let mut entries = std::mem::take(&mut *self.queued.lock());
        entries.extend(last);
        if entries.is_empty() {
            return;
        }
        let appended = self.append(&entries);
        drop(turn);
        let sync = |log: File| if log.metadata()?.is_file() { log.sync_data() } else { Ok(()) };
        if let Err(why) = appended.and_then(sync) {
            for entry in entries {
                (self.warn)(&format_args!("cannot write to {:?}: {why}: {entry}", self.path));
            }
        }
    }

    fn append(&self, entries: &[Value]) -> io::Result<File> {
        if fs::metadata(&self.path).is_ok_and(|log| log.len() >= MAX_BYTES) {
            fs::rename(&self.path, self.older())?;
        }
        let mut log = self.open()?;
        // One write for each, so that a pipe, or a file that monitors share, has only whole lines.
        entries.iter().try_for_each(|entry| log.write_all(format!("{entry}\n").as_bytes()))?;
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
    fn read(&self, sandbox: Option<&str>, limit: usize) -> io::Result<Vec<Value>> {
        self.flush();
        let turn = self.turn.lock();
        let files = [open_regular(&self.path)?, open_regular(&self.older())?];
        drop(turn);
        // The text is searched first, since parsing all of a full log would take a second.
        let fields = ["sandbox", "sandbox_name"];
        let marks =
            sandbox.map(|wanted| fields.map(|field| format!("\"{field}\":{}", json!(wanted))));
        let mut entries = Vec::new();
        for mut file in files.into_iter().flatten().map(BufReader::new) {
            let (room, mut last, mut line) = (limit - entries.len(), VecDeque::new(), Vec::new());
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
            entries.splice(..0, last.iter().filter_map(|line| line.parse().ok()));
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

impl Tenant {
    /// The last `limit` lines of the audit log, up to 10,000 and oldest first: of every sandbox, or
    /// of the one with this id or name, which may have been deleted.
    pub fn audit(&self, sandbox: Option<&str>, limit: usize) -> Result<Vec<Value>> {
        if limit > MAX_LINES {
            return Err(ErrorKind::BadRequest
                .because(format_args!("the limit is at most {MAX_LINES} lines, not {limit}")));
        }
        // A name may have been another's before.
        let id = sandbox.and_then(|name| Some(self.sandbox(name).ok()?.id().to_string()));
        let log = &self.0.audit;
        let entries = log.read(id.as_deref().or(sandbox), limit);
        entries.map_err(host(&format!("read the audit log {:?}", log.path)))
    }
}
