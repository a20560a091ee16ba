//! The `files` commands that move contents in and out, through stdin and stdout.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_archive::{Destination, replace};
use rustix::fs::{Access, access};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

/// `files read PATH`
pub fn read(path: &Path) -> Result<()> {
    let reading = || format!("cannot read {path:?}");
    let metadata = fs::metadata(path).with_context(reading)?;
    check_regular(path, &metadata)?;
    // A file of the kernel's, such as its log, could keep a reader waiting for ever.
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let mut file = opened.with_context(reading)?;
    io::copy(&mut file, &mut unbuffered(io::stdout())?).map(drop).with_context(reading)
}

/// `files write PATH MODE SIZE`, where the last two may be `-`. A file that is replaced keeps its
/// owner, and by default its mode.
pub fn write(path: &Path, mode: &str, size: &str) -> Result<()> {
    let mode = (mode != "-").then(|| u32::from_str_radix(mode, 8)).transpose()?;
    let size = (size != "-").then(|| size.parse::<u64>()).transpose()?;
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let old = fs::metadata(&path).ok();
    old.iter().try_for_each(|old| check_regular(&path, old))?;
    let (folder, name) = path.parent().zip(path.file_name()).context("the path names no file")?;
    let fill = |file: &mut File| {
        let len = io::copy(&mut unbuffered(io::stdin())?, file)?;
        // As when a snapshot that was taken during the upload is restored.
        if size.is_some_and(|size| size != len) {
            return Err(io::Error::other("its contents ended early"));
        }
        Ok(())
    };
    let set_mode = |file: &File, mode| file.set_permissions(Permissions::from_mode(mode & 0o7777));
    let put = || match &old {
        Some(old) if !can_replace(&path, folder, old) => {
            let mut file = File::create(&path)?;
            fill(&mut file).and_then(|()| mode.map_or(Ok(()), |mode| set_mode(&file, mode)))
        }
        _ => {
            fs::create_dir_all(folder)?;
            replace(File::open(folder)?.as_fd(), name, |file| {
                fill(file)?;
                old.iter().try_for_each(|old| fchown(&*file, Some(old.uid()), Some(old.gid())))?;
                set_mode(file, mode.or(old.as_ref().map(MetadataExt::mode)).unwrap_or(0o644))
            })
        }
    };
    put().with_context(|| format!("cannot write {path:?}"))
}

/// Whether a new file can take its place and its owner, and this user could have written it.
fn can_replace(path: &Path, folder: &Path, old: &Metadata) -> bool {
    let ours = (old.uid(), old.gid()) == (geteuid().as_raw(), getegid().as_raw());
    let writable = [path, folder].into_iter().all(|path| access(path, Access::WRITE_OK).is_ok());
    geteuid().is_root() || ours && writable
}

fn check_regular(path: &Path, metadata: &Metadata) -> Result<()> {
    if metadata.is_dir() {
        let why = format!("{path:?} is a folder, which moves only as an archive");
        return Err(io::Error::from(Errno::ISDIR)).context(why);
    }
    ensure!(metadata.is_file(), "{path:?} is not a regular file");
    Ok(())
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
