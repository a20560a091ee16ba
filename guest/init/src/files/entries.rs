//! The `files` commands that describe and remove.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_protocol::{FileEntry, MAX_ENTRIES, pack};

/// `files entries FOLDER`, by name.
pub fn list(folder: &Path) -> Result<Vec<u8>> {
    let listing = || format!("cannot list {folder:?}");
    let mut entries = Vec::new();
    for found in fs::read_dir(folder).with_context(listing)? {
        ensure!(entries.len() < MAX_ENTRIES, "{folder:?} has over {MAX_ENTRIES} entries");
        match found.and_then(|found| describe(&found.path(), &found.metadata()?)) {
            // It has been deleted since we saw its name.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            entry => entries.push(entry.with_context(listing)?),
        }
    }
    entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(pack(&entries))
}

/// `files stat PATH`, of a link itself.
pub fn stat(path: &Path) -> Result<Vec<u8>> {
    let entry = path.symlink_metadata().and_then(|metadata| describe(path, &metadata));
    Ok(pack(&entry.with_context(|| format!("cannot inspect {path:?}"))?))
}

/// `files remove PATH`: a file, a link or an empty folder.
pub fn remove(path: &Path) -> Result<()> {
    remove_with(path, |folder| fs::remove_dir(folder))
}

/// `files remove-all PATH`: the same, or a folder with all that it holds.
pub fn remove_all(path: &Path) -> Result<()> {
    remove_with(path, |folder| fs::remove_dir_all(folder))
}

fn remove_with(path: &Path, remove_folder: fn(&Path) -> io::Result<()>) -> Result<()> {
    ensure!(path.file_name().is_some(), "cannot remove {path:?}: give the folder's own name");
    // A slash at the end would lead through a link.
    let path = path.components().as_path();
    let removed = path.symlink_metadata().and_then(|metadata| match metadata.is_dir() {
        true => remove_folder(path),
        false => fs::remove_file(path),
    });
    removed.with_context(|| format!("cannot remove {path:?}"))
}

fn describe(path: &Path, metadata: &Metadata) -> io::Result<FileEntry> {
    // Some of the kernel's links can be seen and not read.
    let target = metadata.is_symlink().then(|| path.read_link().unwrap_or_default());
    let path = std::path::absolute(path)?;
    Ok(FileEntry {
        name: path.iter().next_back().unwrap_or_default().as_bytes().into(),
        mode: metadata.mode(),
        uid: metadata.uid(),
        gid: metadata.gid(),
        size: metadata.len(),
        modified_ms: metadata
            .mtime()
            .saturating_mul(1000)
            .saturating_add(metadata.mtime_nsec() / 1_000_000),
        target: target.map(|target| target.into_os_string().into_vec()),
    })
}
