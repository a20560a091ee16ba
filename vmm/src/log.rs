//! The monitor's log: on stderr until it is given a file, and there in Firecracker's layout.

use std::fmt::Display;
use std::io::Write;
use std::panic::Location;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::line_writer::LineWriter;

/// The log's flags, which are also the body of `PUT /logger`. What is left out stays as it is.
#[derive(clap::Args, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// A file or FIFO for the log [default: stderr]
    #[arg(long, value_name = "PATH")]
    log_path: Option<PathBuf>,
    /// Off, Error, Warning, Info, Debug or Trace [default: Info, and on stderr Warning]
    #[arg(long)]
    level: Option<String>,
    /// Put the level in each line of the log file
    #[arg(long, num_args = 0, default_missing_value = "true")]
    show_level: Option<bool>,
    /// Put the source file and line there
    #[arg(long, num_args = 0, default_missing_value = "true")]
    show_log_origin: Option<bool>,
    /// Log only from the modules whose path starts with this
    #[arg(long)]
    module: Option<String>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Level {
    Off,
    Error,
    Warn,
    Info,
}

struct Log {
    instance_id: String,
    sink: Option<LineWriter>,
    level: Option<Level>,
    show_level: bool,
    show_origin: bool,
    module: String,
    missed: u64,
}

static LOG: Mutex<Log> = Mutex::new(Log {
    instance_id: String::new(),
    sink: None,
    level: None,
    show_level: false,
    show_origin: false,
    module: String::new(),
    missed: 0,
});

impl Settings {
    pub fn level(&self) -> anyhow::Result<Option<Level>> {
        let Some(name) = &self.level else { return Ok(None) };
        Ok(Some(match name.to_ascii_lowercase().as_str() {
            "off" => Level::Off,
            "error" => Level::Error,
            "warn" | "warning" => Level::Warn,
            // Nothing is logged in more detail than Info.
            "info" | "debug" | "trace" => Level::Info,
            _ => bail!("the level {name:?} is not Off, Error, Warning, Info, Debug or Trace"),
        }))
    }

    pub fn apply(&self, instance_id: &str) -> anyhow::Result<()> {
        let level = self.level()?;
        let open = |path: &PathBuf| {
            LineWriter::open(path).with_context(|| format!("cannot open the log {path:?}"))
        };
        let sink = self.log_path.as_ref().map(open).transpose()?;
        let log = &mut *LOG.lock();
        log.instance_id = instance_id.into();
        log.sink = sink.or(log.sink.take());
        log.level = level.or(log.level);
        log.show_level = self.show_level.unwrap_or(log.show_level);
        log.show_origin = self.show_log_origin.unwrap_or(log.show_origin);
        if let Some(module) = &self.module {
            log.module.clone_from(module);
        }
        Ok(())
    }
}

/// Why the process is ending. This reaches stderr whatever the settings are.
#[track_caller]
pub fn fatal(message: impl Display) {
    if LOG.lock().sink.is_some() {
        write(Level::Error, &message);
    }
    to_stderr(&message);
}

#[track_caller]
pub fn warn(message: impl Display) {
    write(Level::Warn, &message);
}

#[track_caller]
pub fn info(message: impl Display) {
    write(Level::Info, &message);
}

/// How many lines the log's file has had no room for.
pub fn missed() -> u64 {
    LOG.lock().missed
}

pub fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[track_caller]
fn write(level: Level, message: &dyn Display) {
    let (origin, mut guard) = (Location::caller(), LOG.lock());
    let log = &mut *guard;
    let default = if log.sink.is_some() { Level::Info } else { Level::Warn };
    if level > log.level.unwrap_or(default) || !module(origin).starts_with(&log.module) {
        return;
    }
    let Some(sink) = &mut log.sink else {
        drop(guard);
        return to_stderr(message);
    };
    let mut label = format!("{}:{}", log.instance_id, std::thread::current().name().unwrap_or("-"));
    if log.show_level {
        label += match level {
            Level::Off | Level::Error => ":ERROR",
            Level::Warn => ":WARN",
            Level::Info => ":INFO",
        };
    }
    if log.show_origin {
        label += &format!(":{}:{}", origin.file(), origin.line());
    }
    // A message may quote a user's text, which must not pass for a line of its own.
    let message = message.to_string().replace(char::is_control, " ");
    let line = format!("{} [{label}] {message}", timestamp(since_epoch()));
    log.missed += u64::from(!sink.write_line(&line));
}

/// Unlike `eprintln!`, this survives a closed stderr.
fn to_stderr(message: &dyn Display) {
    let _ = writeln!(std::io::stderr(), "coppice-vmm: {message}");
}

fn module(origin: &Location<'_>) -> String {
    let file = origin.file().rsplit("src/").next().unwrap_or_default();
    file.trim_end_matches(".rs").replace('/', "::")
}

/// In UTC. The C library's calendar would open time zone files, which a jail lacks.
fn timestamp(since_epoch: Duration) -> String {
    let is_leap = |y: u64| y.is_multiple_of(4) && (!y.is_multiple_of(100) || y.is_multiple_of(400));
    let (seconds, nanos) = (since_epoch.as_secs(), since_epoch.subsec_nanos());
    let (mut year, mut month, mut days) = (1970, 0, seconds / 86_400);
    loop {
        let february = 28 + u64::from(is_leap(year));
        let length = [31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        let Some(rest) = days.checked_sub(length) else { break };
        (days, year, month) = (rest, year + u64::from(month == 11), (month + 1) % 12);
    }
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    let (month, day) = (month + 1, days + 1);
    format!("{year}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}.{nanos:09}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_follow_the_calendar() {
        for (seconds, expected) in [
            (0, "1970-01-01T00:00:00.000000007"),
            (951_868_799, "2000-02-29T23:59:59.000000007"),
            (4_107_542_400, "2100-03-01T00:00:00.000000007"),
        ] {
            assert_eq!(timestamp(Duration::new(seconds, 7)), expected);
        }
    }
}
