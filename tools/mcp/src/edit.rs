//! The tool that changes a part of a file.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail, ensure};
use coppice_api::{FileQuery, routes};
use memchr::memmem;
use rmcp::model::CallToolResult;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use crate::files::MAX_FILE;
use crate::session::Job;
use crate::sync::lock;
use crate::tool::{Effect, Tool, say};

const MOST_LINES_NAMED: usize = 10;

/// Change a part of a text file, by replacing exact text. If that text is not there, or is there more
/// than once, nothing changes and you are told.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditFile {
    /// Absolute, or relative to where commands start.
    path: String,
    /// The text to replace, with its exact indentation, and enough around it to be unique.
    old_text: String,
    /// What to put in its place.
    new_text: String,
    /// Replace every occurrence. Default: false.
    replace_all: Option<bool>,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for EditFile {
    const NAME: &str = "edit_file";
    const EFFECT: Effect = Effect::Changes;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let (mut client, id) = job.connect(self.sandbox.as_deref())?;
        let editing = edit_lock(&id);
        let _editing = lock(&editing);
        let query = FileQuery { path: self.path.into(), ..FileQuery::default() };
        let file = client.download(routes::READ_FILE.at([&id]).with_query(&query), MAX_FILE + 1)?;
        ensure!(file.len() <= MAX_FILE, "the file is over {} MiB: use `run`", MAX_FILE >> 20);
        let all = self.replace_all.unwrap_or_default();
        let (edited, lines) = replace(&file, &self.old_text, &self.new_text, all)?;
        client.upload(routes::WRITE_FILE.at([&id]).with_query(&query), &edited)?;
        say(format!("Replaced it {lines}."))
    }
}

/// A model sends several edits of one file at once, and each must see the one before.
fn edit_lock(sandbox: &str) -> Arc<Mutex<()>> {
    static LOCKS: Mutex<BTreeMap<String, Arc<Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let mut locks = lock(&LOCKS);
    locks.retain(|_, held| Arc::strong_count(held) > 1);
    locks.entry(sandbox.into()).or_default().clone()
}

/// Returns the new contents, and where the text was.
fn replace(file: &[u8], old: &str, new: &str, all: bool) -> Result<(Vec<u8>, String)> {
    ensure!(!old.is_empty(), "old_text is empty: to make a file, use `write_file`");
    let count = |text: &[u8]| memmem::find_iter(file, text).count();
    let is_crlf = count(b"\n") > 0 && count(b"\r\n") == count(b"\n");
    let [old, new] = [old, new].map(|text| match is_crlf {
        true => text.replace("\r\n", "\n").replace('\n', "\r\n"),
        false => text.into(),
    });
    let starts: Vec<_> = memmem::find_iter(file, &old).collect();
    let Some(&first) = starts.first() else {
        bail!("old_text is not in the file. Its spaces count too: see them with `read_file`")
    };
    let places = places(file, &starts);
    // Two occurrences may overlap.
    let is_unique = memmem::find(&file[first + 1..], old.as_bytes()).is_none();
    ensure!(
        all || is_unique,
        "old_text is there more than once, {places}: add lines around it, or give replace_all"
    );
    let growth = starts.len().saturating_mul(new.len());
    ensure!(growth <= 2 * MAX_FILE, "that would make the file too large: use `run`");
    let mut edited = Vec::new();
    let mut taken = 0;
    for start in starts {
        edited.extend(&file[taken..start]);
        edited.extend(new.as_bytes());
        taken = start + old.len();
    }
    edited.extend(&file[taken..]);
    Ok((edited, places))
}

fn places(file: &[u8], starts: &[usize]) -> String {
    let line =
        |&start: &usize| (memchr::memchr_iter(b'\n', &file[..start]).count() + 1).to_string();
    let mut lines: Vec<_> = starts.iter().take(MOST_LINES_NAMED).map(line).collect();
    lines.dedup();
    let named = format!("{} {}", if lines.len() == 1 { "line" } else { "lines" }, lines.join(", "));
    match starts.len() {
        count if count == lines.len() => format!("at {named}"),
        count @ ..=MOST_LINES_NAMED => format!("in {count} places, at {named}"),
        count => format!("in {count} places, first at {named}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(file: &[u8], old: &str, new: &str, all: bool) -> Vec<u8> {
        replace(file, old, new, all).map_or_else(|error| error.to_string().into(), |done| done.0)
    }

    #[test]
    fn a_file_keeps_its_line_ends_and_all_its_other_bytes() {
        let file = b"\xef\xbb\xbfa\r\nb\r\ncaf\xe9\r\n";
        assert_eq!(
            edited(file, "a\nb", "x\ny\r\nz", false),
            b"\xef\xbb\xbfx\r\ny\r\nz\r\ncaf\xe9\r\n"
        );
        assert_eq!(edited(b"a\nb\r\n", "a\n", "x\n", false), b"x\nb\r\n");
    }

    #[test]
    fn text_that_is_not_unique_is_replaced_only_on_request() {
        let refusal = String::from_utf8(edited(b"a\nb\na\n", "a", "x", false)).unwrap();
        assert!(refusal.contains("at lines 1, 3"), "{refusal}");
        assert_eq!(replace(b"a\na a", "a", "x", true).unwrap().1, "in 3 places, at lines 1, 2");
        assert!(replace(b"aaa", "aa", "x", false).is_err());
        assert_eq!(edited(b"a\nb\na\n", "a", "aa", true), b"aa\nb\naa\n");
    }
}
