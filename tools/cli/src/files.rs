//! `files`: a sandbox's files, with no shell. These doc comments are the help text.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Subcommand;
use coppice_api::{FileInfo, FileKind, PathQuery, routes};
use serde_json::json;

use crate::call::decode;
use crate::copy::remote;
use crate::monitor;
use crate::output::{Output, escape, table};

#[derive(Subcommand)]
pub enum Command {
    /// List what a folder holds
    Ls {
        /// The folder
        #[arg(value_name = "SANDBOX:PATH")]
        place: PathBuf,
    },
    /// Describe a file, a folder, or a link itself
    Stat {
        /// What to describe
        #[arg(value_name = "SANDBOX:PATH")]
        place: PathBuf,
    },
    /// Remove a file, a link or an empty folder
    Rm {
        /// What to remove
        #[arg(value_name = "SANDBOX:PATH")]
        place: PathBuf,
        /// A folder goes with all that it holds
        #[arg(short, long)]
        recursive: bool,
    },
}

pub fn run(out: Output, command: &Command) -> Result<()> {
    let (Command::Ls { place } | Command::Stat { place } | Command::Rm { place, .. }) = command;
    let (id, path) = remote(place).with_context(|| format!("write {place:?} as SANDBOX:PATH"))?;
    let query = PathQuery { path: path.into(), ..PathQuery::default() };
    let mut client = monitor::connect()?;
    match *command {
        Command::Ls { .. } => {
            let listed = client.call(routes::LIST_FILES.at([id]).with_query(&query), &())?;
            out.result(&listed, rows(&listed.files)?)
        }
        Command::Stat { .. } => {
            let file = client.call(routes::STAT_FILE.at([id]).with_query(&query), &())?;
            out.result(&file, rows(std::slice::from_ref(&file))?)
        }
        Command::Rm { recursive, .. } => {
            let query = PathQuery { recursive, ..query };
            client.call(routes::REMOVE_FILE.at([id]).with_query(&query), &())?;
            out.quiet_result(&json!({"removed": Path::to_string_lossy(path)}))
        }
    }
}

fn rows(files: &[FileInfo]) -> Result<Vec<String>> {
    let mut rows = vec![["MODE", "OWNER", "SIZE", "MODIFIED", "NAME"].map(String::from)];
    for file in files {
        let exact = file.name_base64.as_deref().map(decode).transpose()?;
        let name = escape(exact.as_deref().unwrap_or(file.name.as_bytes()));
        let name = match (&file.target, file.kind) {
            (Some(target), _) => format!("{name} -> {}", escape(target.as_bytes())),
            (None, FileKind::Folder) if name != "/" => format!("{name}/"),
            (None, _) => name,
        };
        let modified = jiff::Timestamp::from_second(file.modified_ms.div_euclid(1000));
        rows.push([
            format!("{:o}", file.mode),
            format!("{}:{}", file.uid, file.gid),
            file.size.to_string(),
            modified.map_or("-".into(), |time| time.to_string()),
            name,
        ]);
    }
    Ok(table(&rows))
}
