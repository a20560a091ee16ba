//! `diff`. These doc comments are the help text.

use std::io;

use anyhow::Result;
use clap::Args;
use coppice_api::{Change, DiffRequest, routes};
use serde_json::json;

use crate::call::decode;
use crate::monitor;
use crate::output::{Output, escape, relay, with_progress};

#[derive(Args)]
pub struct Diff {
    /// The snapshot or sandbox to compare from. A sandbox alone is compared with its last checkpoint
    #[arg(value_name = "A")]
    first: String,
    /// The snapshot or sandbox to compare to
    #[arg(value_name = "B")]
    second: Option<String>,
    /// Only what is in this folder [default: /]
    #[arg(long, value_name = "FOLDER")]
    path: Option<String>,
    /// Print a patch for `git apply`, with paths relative to the folder and nothing of .git
    #[arg(long)]
    patch: bool,
    /// Leave this out, as a line of a .gitignore in the folder would (repeatable)
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Leave out what the folder's .gitignore files say, as a patch does by default
    #[arg(long, conflicts_with = "no_gitignore")]
    gitignore: bool,
    /// Have a patch include what .gitignore files leave out
    #[arg(long)]
    no_gitignore: bool,
}

pub fn run(out: Output, diff: Diff) -> Result<()> {
    let (from, to) = match diff.second {
        Some(second) => (Some(diff.first), second),
        None => (None, diff.first),
    };
    let gitignore = (diff.gitignore || diff.no_gitignore).then_some(diff.gitignore);
    let request = DiffRequest { from, to, path: diff.path, exclude: Some(diff.exclude), gitignore };
    let mut client = monitor::connect()?;
    if !diff.patch {
        let diff = with_progress("reading files", || client.call(routes::DIFF.at([]), &request))?;
        return out.result(&diff, diff.changes.iter().map(line).collect::<Result<Vec<_>>>()?);
    }
    let fetch = || client.call_for_bytes(routes::PATCH.at([]), &request);
    let patch = with_progress("reading files", fetch)?;
    if out.json {
        return out.quiet_result(&json!({"patch": String::from_utf8_lossy(&patch)}));
    }
    relay(io::stdout(), &patch)
}

fn line(Change { change, path, path_base64 }: &Change) -> Result<String> {
    let exact = path_base64.as_deref().map(decode).transpose()?;
    Ok(format!("{} {}", change.letter(), escape(exact.as_deref().unwrap_or(path.as_bytes()))))
}
