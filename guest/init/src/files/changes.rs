//! The `files` commands that take changes, which the host has found between two listings.
//!
//! On stdin, a change is `A`, `D` or `M`, then `d` for a folder or else `-`, a listed path and a NUL.
//! A patch needs both snapshots: the older one's `bundle` is the input of the newer one's `patch`.

use std::fs;
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use coppice_archive::{Filter, read_regular};
use coppice_protocol::Selection;

use super::from_root;
use super::patch::{self, Blob};
use crate::pipes::unbuffered;

/// Both versions are held in memory.
const LARGEST_FILE: u64 = 100 << 20;

struct Change<'a> {
    letter: u8,
    is_folder: bool,
    path: &'a Path,
}

impl<'a> Change<'a> {
    fn parse(record: &'a [u8]) -> Result<Self> {
        let [letter, kind, path @ ..] = record else { bail!("a change is malformed") };
        Ok(Self { letter: *letter, is_folder: *kind == b'd', path: from_root(path) })
    }
}

/// `files select ROOT`: for each change, `1` if it is selected and else `0`.
pub fn select(root: &Path, selection: &Selection) -> Result<()> {
    let mut filter = Filter::new(root, selection);
    let mut out = BufWriter::new(unbuffered(io::stdout())?);
    for record in io::stdin().lock().split(0) {
        let record = record?;
        let Change { path, is_folder, .. } = Change::parse(&record)?;
        out.write_all(if filter.leaves_out(path, is_folder) { b"0" } else { b"1" })?;
    }
    Ok(out.flush()?)
}

/// `files bundle ROOT`: each change, and then the mode, length and contents that its file has here.
pub fn bundle(root: &Path) -> Result<()> {
    let mut out = BufWriter::new(unbuffered(io::stdout())?);
    for record in io::stdin().lock().split(0) {
        let record = record?;
        let change = Change::parse(&record)?;
        let old = if change.letter == b'A' { None } else { read(&root.join(change.path))? };
        let Blob { mode, contents } = old.unwrap_or_default();
        let len = contents.len() as u32;
        for part in [&record[..], b"\0", &mode.to_le_bytes(), &len.to_le_bytes(), &contents] {
            out.write_all(part)?;
        }
    }
    Ok(out.flush()?)
}

/// `files patch ROOT`: the patch from a bundle's files to those here.
pub fn patch(root: &Path) -> Result<()> {
    let mut input = io::stdin().lock();
    let mut out = BufWriter::new(unbuffered(io::stdout())?);
    let mut record = Vec::new();
    while input.read_until(0, &mut record)? > 0 {
        let change = Change::parse(&record[..record.len() - 1])?;
        let old = receive(&mut input).context("the bundle is cut short")?;
        let new = if change.letter == b'D' { None } else { read(&root.join(change.path))? };
        patch::write(change.path.as_os_str().as_bytes(), old.as_ref(), new.as_ref(), &mut out)?;
        record.clear();
    }
    Ok(out.flush()?)
}

fn receive(input: &mut impl Read) -> io::Result<Option<Blob>> {
    let mut head = [[0; 4]; 2];
    input.read_exact(head.as_flattened_mut())?;
    let [mode, len] = head.map(u32::from_le_bytes);
    let mut contents = vec![0; u64::from(len).min(LARGEST_FILE) as usize];
    input.read_exact(&mut contents)?;
    Ok((mode != 0).then_some(Blob { mode, contents }))
}

/// `None` for a folder, a device and all else that git does not keep.
fn read(path: &Path) -> Result<Option<Blob>> {
    let reading = || format!("cannot read {path:?}");
    let metadata = path.symlink_metadata().with_context(reading)?;
    if metadata.is_symlink() {
        let contents = fs::read_link(path).with_context(reading)?.into_os_string().into_vec();
        return Ok(Some(Blob { mode: patch::LINK, contents }));
    } else if !metadata.is_file() {
        return Ok(None);
    }
    let mib = LARGEST_FILE >> 20;
    ensure!(metadata.len() <= LARGEST_FILE, "{path:?} is over {mib} MiB: exclude it, and copy it");
    let mode = if metadata.mode() & 0o100 == 0 { patch::FILE } else { patch::PROGRAM };
    Ok(Some(Blob { mode, contents: read_regular(path, LARGEST_FILE).with_context(reading)? }))
}
