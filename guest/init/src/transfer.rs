//! The `files` commands that move contents in and out, through stdin and stdout.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_archive::{Destination, replace};
use rustix::fs::{Access, access};
use rustix::process::geteuid;

/// `files read PATH`
pub fn read(path: &Path) -> Result<()> {
    let reading = || format!("cannot read {path:?}");
    let metadata = fs::metadata(path).with_context(reading)?;
    ensure!(!metadata.is_dir(), "{path:?} is a folder, which can only be read as an archive");
    ensure!(metadata.is_file(), "{path:?} is not a regular file");
    let mut file = File::open(path).with_context(reading)?;
    io::copy(&mut file, &mut unbuffered(io::stdout())?).map(drop).with_context(reading)
}

/// `files write PATH MODE SIZE`, where the last two may be `-`. A file that is replaced keeps its
/// owner if root writes it, and by default its mode.
pub fn write(path: &Path, mode: &str, size: &str) -> Result<()> {
    let mode = (mode != "-").then(|| u32::from_str_radix(mode, 8)).transpose()?;
    let size = (size != "-").then(|| size.parse::<u64>()).transpose()?;
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let old = fs::metadata(&path).ok();
    ensure!(old.as_ref().is_none_or(fs::Metadata::is_file), "{path:?} is not a regular file");
    if old.is_some() {
        // Replacing it asks only the folder.
        access(&path, Access::WRITE_OK).with_context(|| format!("cannot write {path:?}"))?;
    }
    let (folder, name) = path.parent().zip(path.file_name()).context("the path names no file")?;
    let fill = |file: &mut File| {
        let len = io::copy(&mut unbuffered(io::stdin())?, file)?;
        // As when a snapshot that was taken during the upload is restored.
        if size.is_some_and(|size| size != len) {
            return Err(io::Error::other("its contents ended early"));
        }
        if let Some(old) = old.as_ref().filter(|_| geteuid().is_root()) {
            fchown(&*file, Some(old.uid()), Some(old.gid()))?;
        }
        let mode = mode.or(old.as_ref().map(MetadataExt::mode)).unwrap_or(0o644);
        file.set_permissions(Permissions::from_mode(mode & 0o7777))
    };
    let folder = fs::create_dir_all(folder).and_then(|()| File::open(folder));
    let written = folder.and_then(|folder| replace(folder.as_fd(), name, fill));
    written.with_context(|| format!("cannot write {path:?}"))
}

/// `files pack PATH`
pub fn pack(path: &Path) -> Result<()> {
    coppice_archive::pack(path, unbuffered(io::stdout())?)
}

/// `files unpack FOLDER`
pub fn unpack(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {folder:?}"))?;
    receive(Destination { folder, name: None, modes: 0o7777 })
}

/// `files copy PATH NAME`: the archive of something called `NAME` goes where `cp` would put it.
pub fn copy(path: &Path, name: &str) -> Result<()> {
    receive(Destination::like_cp(path, name.as_ref(), 0o7777)?)
}

fn receive(destination: Destination) -> Result<()> {
    let mut input = unbuffered(io::stdin())?;
    coppice_archive::unpack(&mut input, destination)?;
    // An archive may be padded beyond its end.
    Ok(io::copy(&mut input, &mut io::sink()).map(drop)?)
}

pub fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}
