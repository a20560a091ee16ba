//! The audit log: a line of JSON for each denial, in a file of the host that no snapshot holds.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use coppice_wasm_wire::Capability;
use parking_lot::Mutex;
use serde_json::json;

use crate::Sandbox;
use crate::error::{ErrorKind, Result};

/// A log of this size becomes `NAME.1`, in place of the one before.
const MAX_BYTES: u64 = 64 << 20;
/// The most characters of a name or a target.
const MAX_TEXT: usize = 512;

pub struct AuditLog {
    path: PathBuf,
    turn: Mutex<()>,
    warn: fn(&dyn std::fmt::Display),
}

impl AuditLog {
    pub fn new(path: PathBuf, warn: fn(&dyn std::fmt::Display)) -> Self {
        Self { path, turn: Mutex::default(), warn }
    }

    pub fn check(&self) -> Result<()> {
        self.open().map(drop).map_err(|why| {
            ErrorKind::BadRequest
                .because(format!("cannot open the audit log {:?}: {why}", self.path))
        })
    }

    /// Notes what a tool was denied, or with `None` that there is no such tool. The line is on disk
    /// when this returns, or else in the monitor's own log.
    pub fn record(&self, sandbox: &Sandbox, tool: &str, denial: Option<(Capability, &str)>) {
        let cut = |text: &str| text.chars().take(MAX_TEXT).collect::<String>();
        let line = json!({
            "time_ms": UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            "sandbox": sandbox.id(),
            "sandbox_name": sandbox.core.tags.name,
            "tool": cut(tool),
            "denied": denial.map_or(json!("tool"), |(capability, _)| json!(capability)),
            "target": cut(denial.map_or(tool, |(_, target)| target)),
        });
        if let Err(why) = self.append(&format!("{line}\n")) {
            (self.warn)(&format_args!("cannot write to {:?}: {why}: {line}", self.path));
        }
    }

    fn append(&self, line: &str) -> io::Result<()> {
        let turn = self.turn.lock();
        if fs::metadata(&self.path).is_ok_and(|log| log.len() >= MAX_BYTES) {
            fs::rename(&self.path, self.path.with_added_extension("1"))?;
        }
        let mut log = self.open()?;
        log.write_all(line.as_bytes())?;
        drop(turn);
        if log.metadata()?.is_file() { log.sync_data() } else { Ok(()) }
    }

    /// Anew for each line, so that whoever collects the log can move it away.
    fn open(&self) -> io::Result<File> {
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut options = File::options();
        options.append(true).create(true).mode(0o600);
        options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(&self.path)
    }
}
