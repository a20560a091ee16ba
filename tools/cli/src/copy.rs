//! `cp`. Init's own program packs or unpacks an archive at the sandbox's end.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use coppice_api::ExecRequest;
use coppice_archive::{Destination, Trust, pack, unpack};
use coppice_client::Client;
use coppice_protocol::{Selection, files_command};
use serde_json::json;

use crate::helper::Helper;
use crate::monitor;
use crate::output::{Output, with_progress};

/// Which files to copy.
#[derive(Args, Default)]
pub struct Choice {
    /// Leave this out, as a line of a .gitignore in the folder would (repeatable)
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Leave out what the folder's .gitignore files say
    #[arg(long)]
    gitignore: bool,
    /// Delete from the copy what the source lacks, but for what is left out and every .git
    #[arg(long)]
    mirror: bool,
}

/// A sandbox and a path in it.
pub type Remote<'a> = (&'a str, &'a Path);

pub fn run(out: Output, source: &Path, destination: &Path, choice: Choice) -> Result<()> {
    let Choice { exclude, gitignore, mirror } = choice;
    let selection = &Selection { exclude, gitignore, mirror };
    with_progress("copying", || match (remote(source), remote(destination)) {
        (Some(from), None) => download(monitor::connect()?, from, destination, selection),
        (None, Some(to)) => upload(monitor::connect()?, source, to, selection),
        (Some((id, path)), Some(to)) => {
            let archive = start(monitor::connect()?, id, "pack", &[path], selection)?;
            send(monitor::connect()?, &remote_name(path), to, selection, |input| {
                archive.copy_to(input)
            })
        }
        (None, None) => bail!("neither path is in a sandbox: write one as SANDBOX:PATH"),
    })?;
    let [source, destination] = [source, destination].map(Path::to_string_lossy);
    out.quiet_result(&json!({"source": source, "destination": destination}))
}

pub fn upload(client: Client, source: &Path, to: Remote, selection: &Selection) -> Result<()> {
    send(client, &name(source), to, selection, |input| pack(source, selection, input))
}

pub fn download(
    client: Client,
    (id, path): Remote,
    to: &Path,
    selection: &Selection,
) -> Result<()> {
    let name = remote_name(path);
    let destination = Destination::like_cp(to, name.as_os_str(), Trust::Foreign)?;
    let archive = start(client, id, "pack", &[path], selection)?;
    archive.read_with(|archive| unpack(archive, destination, selection))?.finish()
}

/// A local path with a colon starts with `./` or `/`.
pub fn remote(place: &Path) -> Option<Remote<'_>> {
    let bytes = place.as_os_str().as_bytes();
    let colon = bytes.iter().position(|&byte| byte == b':')?;
    let id = str::from_utf8(&bytes[..colon]).ok()?;
    let path = match &bytes[colon + 1..] {
        [] => Path::new("."),
        path => Path::new(OsStr::from_bytes(path)),
    };
    (!id.is_empty() && !id.contains('/')).then_some((id, path))
}

/// Only the guest knows what its user's home is called, and it does not get to choose a name here.
fn remote_name(source: &Path) -> PathBuf {
    match name(source) {
        name if source == Path::new("~") && name == source => "home".into(),
        name => name,
    }
}

/// What a copy is called in a folder. As with `cp`, `FOLDER/.` stands for what it holds.
fn name(source: &Path) -> PathBuf {
    let contents = source.as_os_str().as_encoded_bytes().ends_with(b"/.");
    source.file_name().filter(|_| !contents).unwrap_or(".".as_ref()).into()
}

fn send(
    client: Client,
    name: &Path,
    (id, path): Remote,
    selection: &Selection,
    write: impl FnOnce(&mut dyn io::Write) -> Result<()> + Send,
) -> Result<()> {
    start(client, id, "copy", &[path, name], selection)?.feed(write)
}

/// One of init's `files` commands.
fn start(
    client: Client,
    id: &str,
    verb: &str,
    paths: &[&Path],
    selection: &Selection,
) -> Result<Helper> {
    let selection = selection.to_words();
    let mut words = vec![verb.as_bytes()];
    words.extend(paths.iter().map(|path| path.as_os_str().as_bytes()));
    words.extend(selection.iter().map(String::as_bytes));
    Helper::start(
        client,
        id,
        ExecRequest { argv: Some(files_command(&words)), ..Default::default() },
    )
}
