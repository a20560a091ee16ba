//! Results go to stdout; notices and progress to stderr. Neither minds a reader that has left.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::values::size;

/// The form in which the user asked for results.
#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints a result: `value` if the user asked for JSON, else `lines`.
    pub fn result(self, value: &Value, lines: impl IntoIterator<Item: Display>) -> Result<()> {
        let mut stdout = BufWriter::new(io::stdout().lock());
        let written = if self.json {
            writeln!(stdout, "{value}")
        } else {
            lines.into_iter().try_for_each(|line| writeln!(stdout, "{line}"))
        };
        unless_closed(written.and_then(|()| stdout.flush()))
    }

    /// Prints a result that only JSON needs to state.
    pub fn quiet_result(self, value: &Value) -> Result<()> {
        self.result(value, None::<&str>)
    }
}

/// Passes a command's output on unchanged.
pub fn relay(mut stream: impl Write, bytes: &[u8]) -> Result<()> {
    unless_closed(stream.write_all(bytes).and_then(|()| stream.flush()))
}

fn unless_closed(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the result"),
    }
}

/// Tells the user something that is not the result.
pub fn notice(message: impl Display) {
    // Messages quote names, logs and guests, none of which may drive the terminal.
    let lines: Vec<_> = message.to_string().lines().map(escape_controls).collect();
    to_stderr(&format!("coppice: {}\n", lines.join("\n")));
}

fn to_stderr(text: &str) {
    // There is nowhere left to report that stderr failed.
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Runs `work`. If it takes over a second, says `label` and counts the seconds until it ends.
pub fn with_progress<T>(label: &str, work: impl FnOnce() -> T) -> T {
    narrate(|| label.into(), work)
}

/// [`with_progress`], for work that measures how far it has come towards `total` bytes.
pub fn with_meter<T>(label: &str, total: u64, work: impl FnOnce(&Meter) -> T) -> T {
    let meter = Meter(AtomicU64::new(0));
    let done = || size(meter.0.load(Ordering::Relaxed).min(total));
    narrate(|| format!("{label}: {} of {}", done(), size(total)), || work(&meter))
}

/// A count of bytes.
pub struct Meter(AtomicU64);

impl Meter {
    pub fn set(&self, bytes: u64) {
        self.0.store(bytes, Ordering::Relaxed);
    }

    /// Counts what is read from `stream`, or written to it.
    pub fn watch<S>(&self, stream: S) -> Metered<'_, S> {
        Metered(stream, self)
    }

    fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Ordering::Relaxed);
    }
}

pub struct Metered<'a, S>(S, &'a Meter);

impl<S: Read> Read for Metered<'_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&length| self.1.add(length))
    }
}

impl<S: Write> Write for Metered<'_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&length| self.1.add(length))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn narrate<T>(label: impl Fn() -> String + Send, work: impl FnOnce() -> T) -> T {
    let (working, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let terminal = io::stderr().is_terminal();
            let mut seconds = 0;
            while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                seconds += 1;
                let label = escape_controls(&label());
                if terminal {
                    to_stderr(&format!("\rcoppice: {label} ({seconds} s)\x1b[K"));
                } else if seconds == 1 || seconds % 20 == 0 {
                    notice(format_args!("{label} ({seconds} s)"));
                }
            }
            if terminal && seconds > 0 {
                to_stderr("\n");
            }
        });
        let result = work();
        drop(working);
        result
    })
}

/// Makes any bytes one line that is safe on a terminal, and distinct from that of other bytes.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text += &escape_controls(&chunk.valid().replace('\\', r"\\"));
        text += &chunk.invalid().escape_ascii().to_string();
    }
    text
}

fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Sets `name` in a JSON object to `bytes` as text. If they are not UTF-8, that loses some, so
/// `name_base64` is set too.
pub fn set_bytes(object: &mut Value, name: &str, bytes: &[u8]) {
    object[name] = String::from_utf8_lossy(bytes).into();
    if str::from_utf8(bytes).is_err() {
        object[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into();
    }
}

/// Lines up rows in columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell}{}", " ".repeat(width + 2 - cell.chars().count())));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_names_become_one_harmless_line() {
        assert_eq!(escape("/a b/é's".as_bytes()), "/a b/é's");
        assert_eq!(escape(b"a\nb\\n\x1b[2J\xff"), r"a\nb\\n\u{1b}[2J\xff");
    }
}
