//! The `files` commands that move contents in and out, through stdin and stdout.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_archive::{Destination, Trust, overwrite, replace};
use coppice_protocol::Selection;
use rustix::io::Errno;

use crate::pipes::unbuffered;

/// As many as Linux follows in one path.
const MOST_LINKS: usize = 40;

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

/// `files write PATH MODE SIZE`, where the last two may be `-`. It acts as the shell's `>` does,
/// once the contents are whole.
pub fn write(path: &Path, mode: &str, size: &str) -> Result<()> {
    let mode = (mode != "-").then(|| u32::from_str_radix(mode, 8)).transpose()?;
    let size = (size != "-").then(|| size.parse::<u64>()).transpose()?;
    let path = follow_links(path)?;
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
    let put = || match File::options().write(true).open(&path) {
        Ok(mut file) => {
            overwrite(File::open(folder).ok().as_ref().map(AsFd::as_fd), &mut file, fill)?;
            mode.map_or(Ok(()), |mode| set_mode(&file, mode))
        }
        // A program that is running cannot be written, but it can be replaced.
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::ExecutableFileBusy
            ) =>
        {
            fs::create_dir_all(folder)?;
            replace(File::open(folder)?.as_fd(), name, |file| {
                fill(file)?;
                old.iter().try_for_each(|old| fchown(&*file, Some(old.uid()), Some(old.gid())))?;
                set_mode(file, mode.or(old.as_ref().map(MetadataExt::mode)).unwrap_or(0o644))
            })
        }
        Err(error) => Err(error),
    };
    put().with_context(|| format!("cannot write {path:?}"))
}

/// Where a write to `path` goes, even if there is no file there yet.
fn follow_links(path: &Path) -> Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let Ok(target) = path.read_link() else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(io::Error::from(Errno::LOOP)).context(format!("cannot write {path:?}"))
}

fn check_regular(path: &Path, metadata: &Metadata) -> Result<()> {
    if metadata.is_dir() {
        let why = format!("{path:?} is a folder, which moves only as an archive");
        return Err(io::Error::from(Errno::ISDIR)).context(why);
    }
    ensure!(metadata.is_file(), "{path:?} is not a regular file");
    Ok(())
}

/// `files unpack FOLDER`
pub fn unpack(folder: &Path, selection: &Selection) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {folder:?}"))?;
    receive(Destination { folder, name: None, trust: Trust::Ours }, selection)
}

/// `files copy PATH NAME`: the archive of something called `NAME` goes where `cp` would put it.
pub fn copy(path: &Path, name: &OsStr, selection: &Selection) -> Result<()> {
    receive(Destination::like_cp(path, name, Trust::Ours)?, selection)
}

fn receive(destination: Destination, selection: &Selection) -> Result<()> {
    let mut input = unbuffered(io::stdin())?;
    let unpacked = coppice_archive::unpack(&mut input, destination, selection)?;
    // An archive may be padded beyond its end. If its sender fails, we are killed while we wait here.
    io::copy(&mut input, &mut io::sink())?;
    unpacked.finish()
}
