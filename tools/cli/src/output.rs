//! Results go to stdout; notices and progress to stderr. Neither minds a reader that has left.

mod progress;

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};

pub use progress::{with_meter, with_progress};

/// The form in which the user asked for results.
#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints a result: `value` if the user asked for JSON, else `lines`.
    pub fn result(
        self,
        value: &impl Serialize,
        lines: impl IntoIterator<Item: Display>,
    ) -> Result<()> {
        let mut stdout = BufWriter::new(io::stdout().lock());
        let written = if self.json {
            writeln!(stdout, "{}", json!(value))
        } else {
            lines.into_iter().try_for_each(|line| writeln!(stdout, "{line}"))
        };
        unless_closed(written.and_then(|()| stdout.flush()))
    }

    /// Prints a result that only JSON needs to state.
    pub fn quiet_result(self, value: &impl Serialize) -> Result<()> {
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
    let text = format!("coppice: {}\n", lines.join("\n"));
    // There is nowhere left to report that stderr failed.
    let _ = progress::between_bars(|| io::stderr().write_all(text.as_bytes()));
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
