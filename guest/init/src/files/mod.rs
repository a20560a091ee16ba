//! The `files` commands, with which the host reaches the guest's files. `docs/calls.md` lists them.

mod changes;
mod entries;
mod listing;
mod patch;
mod transfer;

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use coppice_accounts::expand_home;
use coppice_protocol::Selection;

use crate::pipes::unbuffered;
pub use listing::hex;

/// Runs the command with these words after `files`.
pub fn run(words: impl Iterator<Item = Vec<u8>>) -> Result<()> {
    let mut words: Vec<_> = words.collect();
    if matches!(&words[..], [verb] if verb == b"list" || verb == b"hash") {
        words.push(b"/".into());
    }
    let [verb, path, rest @ ..] = &words[..] else { bail!("`files` needs a verb and a path") };
    let home = std::env::var_os("HOME").unwrap_or_default();
    let path = &expand_home(OsStr::from_bytes(path), home.as_ref());
    let selection =
        |words| Selection::from_words(words).context("a word is no part of a selection");
    match (&verb[..], rest) {
        (b"read", []) => transfer::read(path),
        (b"write", [mode, size]) => {
            transfer::write(path, str::from_utf8(mode)?, str::from_utf8(size)?)
        }
        (b"pack", _) => coppice_archive::pack(path, &selection(rest)?, unbuffered(io::stdout())?),
        (b"unpack", _) => transfer::unpack(path, &selection(rest)?),
        (b"copy", [name, rest @ ..]) => {
            transfer::copy(path, OsStr::from_bytes(name), &selection(rest)?)
        }

        (b"entries", []) => print(&entries::list(path)?),
        (b"stat", []) => print(&entries::stat(path)?),
        (b"remove", []) => entries::remove(path),
        (b"remove-all", []) => entries::remove_all(path),
        (b"resolve", []) => print(std::path::absolute(path)?.as_os_str().as_bytes()),

        (b"list", []) => listing::list(path),
        (b"hash", []) => listing::hash(path),
        (b"select", _) => changes::select(path, &selection(rest)?),
        (b"bundle", []) => changes::bundle(path),
        (b"patch", []) => changes::patch(path),
        _ => bail!("there is no such `files` command"),
    }
}

fn print(bytes: &[u8]) -> Result<()> {
    Ok(unbuffered(io::stdout())?.write_all(bytes)?)
}

/// A path of a listing, such as `/a/b`, without the slash that stands for the listing's root.
fn from_root(listed: &[u8]) -> &Path {
    OsStr::from_bytes(listed.strip_prefix(b"/").unwrap_or(listed)).as_ref()
}
