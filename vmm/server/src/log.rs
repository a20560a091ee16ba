//! The monitor's log: on stderr until it is given a file, and there in Firecracker's layout.

use std::fmt::{self, Display, Write as _};
use std::io::Write;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, bail};
use parking_lot::Mutex;
use serde::Deserialize;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{self, Layer, SubscriberExt};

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

/// Writes events as [`LOG`] says.
struct FirecrackerLayer;

struct Log {
    instance_id: String,
    file: Option<LineWriter>,
    level: Option<LevelFilter>,
    show_level: bool,
    show_origin: bool,
    module: String,
    missed: u64,
}

static LOG: Mutex<Log> = Mutex::new(Log {
    instance_id: String::new(),
    file: None,
    level: None,
    show_level: false,
    show_origin: false,
    module: String::new(),
    missed: 0,
});

impl Settings {
    pub fn level(&self) -> anyhow::Result<Option<LevelFilter>> {
        let Some(name) = &self.level else { return Ok(None) };
        Ok(Some(match name.to_ascii_lowercase().as_str() {
            "off" => LevelFilter::OFF,
            "error" => LevelFilter::ERROR,
            "warn" | "warning" => LevelFilter::WARN,
            // Nothing is logged in more detail than Info.
            "info" | "debug" | "trace" => LevelFilter::INFO,
            _ => bail!("the level {name:?} is not Off, Error, Warning, Info, Debug or Trace"),
        }))
    }

    pub fn apply(&self, instance_id: &str) -> anyhow::Result<()> {
        let level = self.level()?;
        let open = |path: &PathBuf| {
            LineWriter::open(path).with_context(|| format!("cannot open the log {path:?}"))
        };
        let file = self.log_path.as_ref().map(open).transpose()?;
        let log = &mut *LOG.lock();
        log.instance_id = instance_id.into();
        log.file = file.or(log.file.take());
        log.level = level.or(log.level);
        log.show_level = self.show_level.unwrap_or(log.show_level);
        log.show_origin = self.show_log_origin.unwrap_or(log.show_origin);
        if let Some(module) = &self.module {
            log.module.clone_from(module);
        }
        Ok(())
    }
}

/// Sends every event of this process to the log.
pub fn install() {
    // It fails only if there is a subscriber already.
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(FirecrackerLayer),
    );
}

/// Why the process is ending. This reaches stderr whatever the settings are.
pub fn fatal(message: impl Display) {
    if LOG.lock().file.is_some() {
        tracing::error!("{message}");
    }
    to_stderr(&message);
}

/// An error and its causes, up to the first of the library's, whose message is complete.
pub fn describe(error: &anyhow::Error) -> String {
    let complete = error.chain().position(|cause| cause.is::<coppice_vmm::Error>());
    let causes = error.chain().take(complete.map_or(usize::MAX, |at| at + 1));
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// How many lines the log's file has had no room for.
pub fn missed() -> u64 {
    LOG.lock().missed
}

impl<S: Subscriber> Layer<S> for FirecrackerLayer {
    fn on_event(&self, event: &Event<'_>, _: layer::Context<'_, S>) {
        let origin = event.metadata();
        let module = origin.target().split_once("::").unwrap_or_default().1;
        let mut guard = LOG.lock();
        let log = &mut *guard;
        let default = if log.file.is_some() { LevelFilter::INFO } else { LevelFilter::WARN };
        if *origin.level() > log.level.unwrap_or(default) || !module.starts_with(&log.module) {
            return;
        }
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| _ = write!(message, "{value:?}"));
        let Some(file) = &mut log.file else {
            drop(guard);
            return to_stderr(&message);
        };
        let thread = std::thread::current();
        let mut label = format!("{}:{}", log.instance_id, thread.name().unwrap_or("-"));
        if log.show_level {
            label += &format!(":{}", origin.level());
        }
        if log.show_origin {
            label += &format!(":{}:{}", origin.file().unwrap_or("-"), origin.line().unwrap_or(0));
        }
        // A message may quote a user's text, which must not pass for a line of its own.
        let message = message.replace(char::is_control, " ");
        let time = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
        let line = format!("{} [{label}] {message}", time.trim_end_matches('Z'));
        log.missed += u64::from(!file.write_line(&line));
    }
}

/// Unlike `eprintln!`, this survives a closed stderr.
fn to_stderr(message: &dyn Display) {
    let _ = writeln!(std::io::stderr(), "coppice-vmm: {message}");
}
