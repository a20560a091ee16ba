//! The tools that read, write and search files.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use coppice_api::{ExecRequest, FileQuery, routes};
use rmcp::model::CallToolResult;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use crate::clip;
use crate::report::Report;
use crate::run::milliseconds;
use crate::session::Job;
use crate::tool::{Effect, Tool, say};

/// How much of a file is fetched.
pub const MAX_FILE: usize = 8 << 20;
/// How much of that one call returns.
const PAGE: usize = 32 << 10;

/// Read a file in a sandbox. Text comes up to 32 KiB at a time, with a note on where to go on. A
/// PNG, JPEG, GIF or WebP file comes as an image. To list a folder, use `search`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    /// Absolute, or relative to where commands start.
    path: String,
    /// The first line to return. Default: 1.
    start_line: Option<NonZeroUsize>,
    /// The most lines to return.
    max_lines: Option<NonZeroUsize>,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for ReadFile {
    const NAME: &str = "read_file";
    const EFFECT: Effect = Effect::Reads;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let (mut client, id) = job.connect(self.sandbox.as_deref())?;
        let query = FileQuery { path: self.path.into(), ..FileQuery::default() };
        let bytes =
            client.download(routes::READ_FILE.at([&id]).with_query(&query), MAX_FILE + 1)?;
        if clip::image_type(&bytes).is_some() {
            let image = clip::image(&bytes).with_context(|| {
                format!("the image is over {} MiB: scale it down", clip::MAX_IMAGE >> 20)
            })?;
            return Ok(CallToolResult::success(vec![image]));
        }
        let first = self.start_line.map_or(1, NonZeroUsize::get);
        say(page(&bytes, first, self.max_lines.map_or(usize::MAX, NonZeroUsize::get))?)
    }
}

/// Whole lines from the line `first` on, as many as fit. `bytes` may be only the start of a file.
fn page(bytes: &[u8], first: usize, most: usize) -> Result<String> {
    if bytes.is_empty() {
        return Ok("[the file is empty]".into());
    }
    let all = || bytes.split_inclusive(|&byte| byte == b'\n');
    let is_whole = bytes.len() <= MAX_FILE;
    let mut total = all().count();
    // The last line of a start may be a part of one, unless it is too long to be returned anyway.
    if !is_whole && all().next_back().is_some_and(|last| last.len() <= PAGE) {
        total -= 1;
    }
    ensure!(!is_whole || first <= total, "the file has only {total} lines");
    ensure!(
        first <= total,
        "line {first} is too far into a large file: use `run` with sed or tail"
    );
    let mut shown = Vec::new();
    let mut last = first - 1;
    let mut notes = Vec::new();
    for line in all().take(total).skip(first - 1).take(most) {
        if shown.len() + line.len() > PAGE && !shown.is_empty() {
            break;
        }
        shown.extend(line.iter().take(PAGE));
        last += 1;
        if line.len() > PAGE {
            notes.push(format!("line {last} is cut after {PAGE} bytes"));
        }
    }
    ensure!(!shown.contains(&0), "the file is not UTF-8 text: look at it with `run`");
    if str::from_utf8(&shown).is_err_and(|error| error.error_len().is_some()) {
        notes.push("bytes that are not UTF-8 are shown as \u{fffd}".into());
    }
    if last < total || !is_whole {
        let of = if is_whole { format!("{total}") } else { format!("over {total}") };
        notes.push(format!("lines {first} to {last} of {of}; go on with start_line {}", last + 1));
    }
    let mut text = String::from_utf8_lossy(&shown).into_owned();
    if !notes.is_empty() {
        text += &format!("{}[{}]", if text.ends_with('\n') { "" } else { "\n" }, notes.join("; "));
    }
    Ok(text)
}

/// Write a text file in a sandbox, creating the folders above it. An existing file is replaced
/// whole, and keeps its mode. To change a part of one, use `edit_file`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    /// Absolute, or relative to where commands start.
    path: String,
    /// All that the file is to hold.
    content: String,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for WriteFile {
    const NAME: &str = "write_file";
    const EFFECT: Effect = Effect::Changes;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let (mut client, id) = job.connect(self.sandbox.as_deref())?;
        let query = FileQuery { path: self.path.into(), ..FileQuery::default() };
        client.upload(routes::WRITE_FILE.at([&id]).with_query(&query), self.content.as_bytes())?;
        say(format!("Wrote {} bytes.", self.content.len()))
    }
}

/// Find the lines that match a regular expression, as `path:line:text`. With no pattern, list the
/// files instead. It goes through a whole folder, but for .git and what .gitignore leaves out.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Search {
    /// In ripgrep's syntax. Start it with (?i) to ignore case.
    pattern: Option<String>,
    /// A folder or a file. Default: where commands start.
    path: Option<String>,
    /// Only files with such a name, such as "*.py".
    glob: Option<String>,
    /// Default: "main".
    sandbox: Option<String>,
}

/// Takes the pattern, the path and the glob. An image of the user's may have no ripgrep.
const SEARCH: &str = r#"
pattern=$1 path=$2 glob=$3
if command -v rg >/dev/null; then
    set -- rg --hidden --no-require-git --sort path ${glob:+--glob "$glob"} --glob '!.git'
    [ -n "$pattern" ] || exec "$@" --files -- "$path"
    exec "$@" -Hn --max-columns 300 --max-columns-preview -e "$pattern" -- "$path"
fi
[ -n "$pattern" ] || exec find "$path" -name .git -prune -o -name "${glob:-*}" ! -type d -print
exec grep -rHnIP ${glob:+--include "$glob"} --exclude-dir .git -e "$pattern" -- "$path"
"#;

impl Tool for Search {
    const NAME: &str = "search";
    const EFFECT: Effect = Effect::Reads;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let path = match self.path.as_deref().unwrap_or(".") {
            // `find` would take it for an option, and one of those deletes.
            path if path.starts_with(['-', '!', '(']) => format!("./{path}"),
            path => path.into(),
        };
        let pattern = self.pattern.unwrap_or_default();
        let argv = ["sh", "-c", SEARCH, "search", &pattern, &path, &self.glob.unwrap_or_default()];
        let request = ExecRequest {
            argv: Some(argv.map(String::from).into()),
            ok_exit_codes: Some(vec![1]),
            timeout_ms: Some(milliseconds(None)?),
            ..ExecRequest::default()
        };
        let mut report = Report::new(job, self.sandbox.as_deref());
        let outcome = report.run(&request)?;
        if report.is_empty() && outcome.ok {
            report.note("nothing found");
        }
        Ok(report.finish(&outcome, Vec::new()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn following_the_notes_gives_every_line_once(
            lengths in prop::collection::vec(0..PAGE / 2, 1..9),
            most in 1..9usize,
        ) {
            let file: String = lengths.iter().map(|&n| "é".repeat(n / 2) + "\r\n").collect();
            let mut read = String::new();
            let mut next = Some(1);
            while let Some(first) = next {
                let text = page(file.as_bytes(), first, most).unwrap();
                let (lines, note) = text.split_once('[').unwrap_or((&text, ""));
                prop_assert!(lines.len() <= PAGE && lines.lines().count() <= most);
                read += lines;
                next = note.trim_end_matches(']').rsplit(' ').next().unwrap().parse().ok();
            }
            prop_assert!(read == file);
        }
    }

    #[test]
    fn what_cannot_be_shown_as_it_is_says_why() {
        let says = |bytes: &[u8], first| page(bytes, first, 2).unwrap_or_else(|e| e.to_string());
        assert_eq!(says(b"a\nb", 2), "b");
        assert!(says(b"a\nb", 3).contains("only 2 lines"));
        assert!(says(b"\x7fELF\0", 1).contains("not UTF-8 text"));
        assert!(says(b"caf\xe9\n", 1).starts_with("caf\u{fffd}\n[bytes that are not UTF-8"));
        let endless = says(&vec![b'x'; MAX_FILE + 1], 1);
        assert!(endless.len() < PAGE + 200 && endless.contains("line 1 is cut"));
        let large = b"1234567\n".repeat(MAX_FILE / 8 + 1);
        assert!(says(&large[..=MAX_FILE], MAX_FILE / 8).starts_with("1234567\n[lines"));
        assert!(says(&large[..=MAX_FILE], MAX_FILE / 8 + 1).contains("too far"));
    }
}
