//! `volume`, and the values of `--volume` and `--mount`.

use std::process;

use anyhow::{Result, ensure};
use clap::Subcommand;
use coppice_api::{FolderMount, VolumeInfo, VolumeMount, VolumeRequest, routes};
use coppice_client::folders;
use serde_json::json;
use tempfile::TempDir;

use crate::monitor;
use crate::output::{Output, table};
use crate::values::{self, size};

#[derive(Subcommand)]
pub enum Command {
    /// Create an empty volume, and print its name
    Create {
        /// What to call it
        name: String,
        /// How large it is, such as 100G. It takes room only for what it holds [default: 8G]
        #[arg(long, value_name = "SIZE", value_parser = values::mebibytes)]
        size: Option<u64>,
    },
    /// List the volumes, and the sandboxes that hold them
    Ls,
    /// Delete a volume that no sandbox holds
    Rm {
        /// Its name
        name: String,
    },
}

pub fn run(out: Output, command: Command) -> Result<()> {
    let mut client = monitor::connect_or_start(None)?;
    match command {
        Command::Create { name, size } => {
            let request = VolumeRequest { name, size_mib: size };
            let volume = client.call(routes::CREATE_VOLUME.at([]), &request)?;
            out.result(&volume, [&volume.name])
        }
        Command::Ls => {
            let reply = client.call(routes::LIST_VOLUMES.at([]), &())?;
            let mut rows = vec![["NAME", "SIZE", "USED", "WRITER", "READERS"].map(String::from)];
            rows.extend(reply.volumes.iter().map(row));
            out.result(&reply, table(&rows))
        }
        Command::Rm { name } => {
            client.call(routes::DELETE_VOLUME.at([&name]), &())?;
            out.quiet_result(&json!({"removed": [name]}))
        }
    }
}

fn row(volume: &VolumeInfo) -> [String; 5] {
    [
        volume.name.clone(),
        size(volume.size_mib << 20),
        size(volume.bytes),
        volume.writer.map_or("-".into(), |id| id.to_string()),
        volume.readers.len().to_string(),
    ]
}

/// `NAME:PATH[:ro]`.
pub fn parse_volume(text: &str) -> Result<VolumeMount, String> {
    let (name, rest) = text.split_once(':').ok_or("write it as NAME:PATH, or NAME:PATH:ro")?;
    if name.contains('/') || name.starts_with(['.', '~']) {
        return Err("a volume has a name. For a folder of this host, use --mount".into());
    }
    let (path, read_only) = match rest.rsplit_once(':') {
        Some((path, mode)) if mode.eq_ignore_ascii_case("ro") => (path, true),
        Some((path, mode)) if mode.eq_ignore_ascii_case("rw") => (path, false),
        Some((_, mode)) if !mode.contains('/') => return Err("its mode is ro or rw".into()),
        _ => (rest, false),
    };
    Ok(VolumeMount { name: name.into(), path: path.into(), read_only })
}

/// `FOLDER:PATH`. The folder's name may have colons.
pub fn parse_mount(text: &str) -> Result<FolderMount, String> {
    if text.ends_with(":rw") {
        return Err("a mount is read-only. To keep what a sandbox writes, use --volume".into());
    }
    let text = text.strip_suffix(":ro").unwrap_or(text);
    let colon = text.rfind(":/").ok_or("write it as FOLDER:PATH, with an absolute PATH")?;
    let folder = std::fs::canonicalize(&text[..colon]).map_err(|error| error.to_string())?;
    Ok(FolderMount { folder, path: text[colon + 1..].into() })
}

/// A monitor in the lab sees few of this host's folders, so it is given copies in the home. They last as
/// long as the result.
pub fn show_to_lab(mounts: &mut [FolderMount]) -> Result<Vec<TempDir>> {
    let mut copies = Vec::new();
    if mounts.is_empty() || monitor::named()?.is_some() {
        return Ok(copies);
    }
    let home = folders::home()?.canonicalize()?;
    let is_unseen = |mount: &&mut FolderMount| {
        monitor::in_lab(&home)
            && !mount.folder.starts_with(&home)
            && !home.starts_with(&mount.folder)
    };
    for mount in mounts.iter_mut().filter(is_unseen) {
        let copy = tempfile::Builder::new().prefix(".mount-").tempdir_in(&home)?;
        let folder = copy.path().join("folder");
        let mut cp = process::Command::new("cp");
        let status =
            cp.args(["-a", "--reflink=auto", "--"]).args([&mount.folder, &folder]).status()?;
        ensure!(status.success(), "cannot copy {:?} for the lab", mount.folder);
        mount.folder = folder;
        copies.push(copy);
    }
    Ok(copies)
}
