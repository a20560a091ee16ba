//! From a stream to files. Every step down is taken by descriptor, and none through a link.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps, fchmod, futimens, linkat, mkdirat,
    openat, statat, symlinkat, unlinkat,
};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType};

use crate::{overwrite, replace};

/// The most that an entry's headers may take, since they are read into memory.
const LONGEST_HEADERS: u64 = 64 << 10;
const DEEPEST: usize = 256;
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// Where an archive goes.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// A folder that exists.
    pub folder: &'a Path,
    /// If set, the archive is of one file or folder, which takes this name whatever its own. With
    /// `.`, what it holds goes straight into the folder.
    pub name: Option<&'a OsStr>,
    /// Where the archive comes from.
    pub trust: Trust,
}

/// How far an archive may reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// It is the user's. It keeps its modes, and files that exist are written in place, as by `cp`.
    Ours,
    /// It is a guest's. It makes no program that runs as its owner, and writes in place only to a
    /// file that the user has named, never through a symbolic link.
    Foreign,
}

impl<'a> Destination<'a> {
    /// Where `cp` puts something called `name`: into `path` if that is a folder, or else at it.
    pub fn like_cp(path: &'a Path, name: &'a OsStr, trust: Trust) -> Result<Self> {
        if path.is_dir() {
            ensure!(
                name != ".." && !name.as_encoded_bytes().contains(&b'/'),
                "{name:?} is no name"
            );
            return Ok(Self { folder: path, name: Some(name), trust });
        }
        let slashed = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let place = path.parent().zip(path.file_name()).filter(|_| !slashed);
        let (folder, name) = place.with_context(|| format!("there is no folder {path:?}"))?;
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        Ok(Self { folder, name: Some(name), trust })
    }
}

/// Writes an archive's files, folders and links, with their modes and the files' times.
pub fn unpack(input: impl Read, destination: Destination) -> Result<()> {
    let root = openat(CWD, destination.folder, FOLDER | OFlags::PATH, Mode::empty())
        .with_context(|| format!("cannot open the folder {:?}", destination.folder))?;
    let mut cursor = Cursor { root, below: Vec::new() };
    let ration = Cell::new(LONGEST_HEADERS);
    let mut archive = Archive::new(Rationed(BufReader::with_capacity(64 << 10, input), &ration));
    for entry in archive.entries()? {
        let mut entry = entry.context("cannot read the archive")?;
        let path = entry.path()?.into_owned();
        ration.set(u64::MAX);
        place(&mut entry, &path, &mut cursor, destination)
            .with_context(|| format!("cannot unpack {path:?}"))?;
        io::copy(&mut entry, &mut io::sink())?;
        ration.set(LONGEST_HEADERS);
    }
    cursor.go_to(&[]).map(drop)
}

fn place(
    entry: &mut Entry<impl Read>,
    path: &Path,
    cursor: &mut Cursor,
    destination: Destination,
) -> Result<()> {
    let kind = entry.header().entry_type();
    if kind == EntryType::XGlobalHeader {
        return Ok(());
    }
    let is_ours = destination.trust == Trust::Ours;
    let mode = Mode::from_raw_mode(entry.header().mode()? & if is_ours { 0o7777 } else { 0o777 });
    let steps = steps(path, destination.name)?;
    let Some((name, above)) = steps.split_last() else {
        ensure!(kind.is_dir(), "it is no folder");
        return Ok(());
    };
    let is_named = destination.name.is_some_and(|name| name != ".") && above.is_empty();
    let target = || entry.link_name()?.context("the link has no target");
    match kind {
        EntryType::Directory => cursor.enter(&steps, mode),
        EntryType::Regular | EntryType::Continuous => {
            let folder = cursor.go_to(above)?;
            check_replaceable(folder, name)?;
            let existing =
                (is_ours || is_named).then(|| open_existing(folder, name, is_ours && is_named));
            let Some(mut file) = existing.flatten() else {
                let fill = |file: &mut File| {
                    write_contents(entry, file).and_then(|()| set_attributes(entry, file, mode))
                };
                return Ok(replace(folder, name, fill)?);
            };
            overwrite(Some(folder), &mut file, |scratch| write_contents(entry, scratch))?;
            match set_attributes(entry, &file, mode) {
                // It is another user's file.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
                set => Ok(set?),
            }
        }
        // The user may name this path again, and would then mean wherever it leads.
        _ if is_named => {
            bail!("it is neither a file nor a folder")
        }
        EntryType::Symlink => {
            let folder = cursor.go_to(above)?;
            vacate(folder, name)?;
            Ok(symlinkat(&*target()?, folder, name)?)
        }
        EntryType::Link => {
            let original = self::steps(&target()?, destination.name)?;
            let (original, holder) = original.split_last().context("it links to a folder")?;
            let holder = cursor.go_to(holder)?.try_clone_to_owned()?;
            let folder = cursor.go_to(above)?;
            vacate(folder, name)?;
            Ok(linkat(holder, original, folder, name, AtFlags::empty())?)
        }
        _ => bail!("it is not a file, folder or link"),
    }
}

/// The names on the way to an entry, from the destination's folder.
fn steps(path: &Path, rename: Option<&OsStr>) -> Result<Vec<OsString>> {
    let mut steps: Vec<OsString> = rename.iter().map(Into::into).collect();
    for (index, component) in path.components().enumerate() {
        match component {
            Component::Normal(_) if index == 0 && rename.is_some() => {}
            Component::Normal(name) => steps.push(name.into()),
            Component::CurDir => {}
            _ => bail!("it leads out of the destination"),
        }
    }
    steps.retain(|step| step != ".");
    ensure!(steps.len() <= DEEPEST, "it is over {DEEPEST} folders deep");
    Ok(steps)
}

/// The regular file of this name, if there is one that can be written.
fn open_existing(folder: BorrowedFd, name: &OsStr, follow: bool) -> Option<File> {
    let mut flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    flags.set(OFlags::NOFOLLOW, !follow);
    let file = File::from(openat(folder, name, flags, Mode::empty()).ok()?);
    file.metadata().ok()?.is_file().then_some(file)
}

fn write_contents(entry: &mut Entry<impl Read>, file: &mut File) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, &*file);
    if io::copy(entry, &mut out)? < entry.size() {
        return Err(io::Error::other("the archive ends in the middle of it"));
    }
    out.flush()
}

fn set_attributes(entry: &Entry<impl Read>, file: &File, mode: Mode) -> io::Result<()> {
    let seconds = entry.header().mtime().ok().and_then(|time| time.try_into().ok());
    let time = Timespec { tv_sec: seconds.unwrap_or(0), tv_nsec: 0 };
    futimens(file, &Timestamps { last_access: time, last_modification: time })?;
    Ok(fchmod(file, mode)?)
}

fn check_replaceable(folder: BorrowedFd, name: &OsStr) -> Result<()> {
    let found = statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
    match found.map(|stat| FileType::from_raw_mode(stat.st_mode)) {
        Ok(FileType::RegularFile | FileType::Symlink) | Err(Errno::NOENT) => Ok(()),
        Ok(_) => bail!("a folder, device or pipe is in its place"),
        Err(error) => Err(error.into()),
    }
}

fn vacate(folder: BorrowedFd, name: &OsStr) -> Result<()> {
    check_replaceable(folder, name)?;
    match unlinkat(folder, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// The open folders on the way to the last entry.
struct Cursor {
    root: OwnedFd,
    below: Vec<Level>,
}

struct Level {
    name: OsString,
    folder: OwnedFd,
    /// Set as we leave, since it may forbid writing.
    mode: Option<Mode>,
}

impl Cursor {
    fn here(&self) -> BorrowedFd<'_> {
        self.below.last().map_or(self.root.as_fd(), |level| level.folder.as_fd())
    }

    /// Creates the folders that are missing.
    fn go_to(&mut self, steps: &[OsString]) -> Result<BorrowedFd<'_>> {
        let shared =
            self.below.iter().zip(steps).take_while(|(at, step)| at.name == **step).count();
        for Level { folder, mode, .. } in self.below.drain(shared..) {
            mode.map(|mode| fchmod(folder, mode)).transpose()?;
        }
        for name in &steps[shared..] {
            match mkdirat(self.here(), name, Mode::from_raw_mode(0o755)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(error).context(format!("cannot create {name:?}")),
            }
            let folder = openat(self.here(), name, FOLDER | OFlags::NOFOLLOW, Mode::empty())
                .with_context(|| format!("cannot enter {name:?}, which may be a file or a link"))?;
            self.below.push(Level { name: name.clone(), folder, mode: None });
        }
        Ok(self.here())
    }

    fn enter(&mut self, steps: &[OsString], mode: Mode) -> Result<()> {
        fchmod(self.go_to(steps)?, mode | Mode::RWXU)?;
        if let Some(level) = self.below.last_mut() {
            level.mode = Some(mode);
        }
        Ok(())
    }
}

/// Fails once it has given as many bytes as the cell says.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(len as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("an entry's headers are over 64 KiB"))?);
        Ok(len)
    }
}
