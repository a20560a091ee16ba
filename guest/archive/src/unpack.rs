//! From a stream to files.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::BorrowedFd;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_protocol::Selection;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, fchmod, futimens, linkat, openat,
    statat, symlinkat, unlinkat,
};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType};

use crate::cursor::Cursor;
use crate::mirror::Mirror;
use crate::{Filter, overwrite, replace};

/// The most that an entry's headers may take, since they are read into memory.
const LONGEST_HEADERS: u64 = 64 << 10;
const DEEPEST: usize = 256;

/// Where an archive goes.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// A folder, which is created if need be.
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
    /// Where `cp` puts something called `name`: into `path` if that is a folder or ends with a
    /// slash, and else at it.
    pub fn like_cp(path: &'a Path, name: &'a OsStr, trust: Trust) -> Result<Self> {
        let text = path.as_os_str().as_encoded_bytes();
        if path.is_dir() || text.ends_with(b"/") || text.ends_with(b"/.") {
            ensure!(
                name != ".." && !name.as_encoded_bytes().contains(&b'/'),
                "{name:?} is no name"
            );
            return Ok(Self { folder: path, name: Some(name), trust });
        }
        let place = path.parent().zip(path.file_name());
        let (folder, name) = place.with_context(|| format!("there is no folder {path:?}"))?;
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        Ok(Self { folder, name: Some(name), trust })
    }

    /// The name that the copy's top has in the folder, unless it is the folder itself.
    fn top(&self) -> Option<&'a OsStr> {
        self.name.filter(|name| *name != ".")
    }
}

/// An archive that has been unpacked.
#[must_use]
pub struct Unpacked(Option<Mirror>);

impl Unpacked {
    /// Carries out a mirror's deletions. Call it once the archive's sender is known to have succeeded,
    /// since one that gave up may have ended the archive in good form.
    pub fn finish(self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), Mirror::delete_the_rest)
    }
}

/// Writes an archive's files, folders and links, with their modes and the files' times. What the
/// selection excludes is passed over, whatever the sender made of it.
pub fn unpack(
    input: impl Read,
    destination: Destination,
    selection: &Selection,
) -> Result<Unpacked> {
    let root = destination.folder.join(destination.top().unwrap_or_default());
    let mut filter = Filter::new(&root, &Selection { gitignore: false, ..selection.clone() });
    let mut mirror = selection.mirror.then(|| Mirror::new(root, selection));
    let mut cursor = None;
    let ration = Cell::new(LONGEST_HEADERS);
    let mut archive = Archive::new(Rationed(BufReader::with_capacity(64 << 10, input), &ration));
    for entry in archive.entries()? {
        let mut entry = entry.context("cannot read the archive")?;
        let path = entry.path()?.into_owned();
        ration.set(u64::MAX);
        // Only now, so that a copy of what does not exist makes no folders.
        let cursor = match &mut cursor {
            Some(cursor) => cursor,
            None => cursor.insert(Cursor::open(destination.folder)?),
        };
        let mut take = || {
            let kind = entry.header().entry_type();
            if kind == EntryType::XGlobalHeader {
                return Ok(());
            }
            let steps = steps(&path, destination.name)?;
            let below: PathBuf = steps.iter().skip(destination.top().is_some().into()).collect();
            if filter.leaves_out(&below, kind.is_dir()) {
                return Ok(());
            }
            if let Some(mirror) = &mut mirror {
                // The top is entered first, which fails if it is a link.
                if !below.as_os_str().is_empty() {
                    cursor.reach(destination.top())?;
                }
                mirror.admit(&below, kind.is_dir())?;
            }
            place(&mut entry, &steps, cursor, destination)
        };
        take().with_context(|| format!("cannot unpack {path:?}"))?;
        io::copy(&mut entry, &mut io::sink())?;
        ration.set(LONGEST_HEADERS);
    }
    if let Some(cursor) = &mut cursor {
        cursor.go_to(&[])?;
    }
    if mirror.is_some() {
        // Of the two blocks of zeros that end an archive, the reader has taken one, if it found any.
        let ended = archive.into_inner().read_exact(&mut [0; 512]);
        ended.context("the archive is cut short, so nothing was deleted")?;
        ensure!(cursor.is_some() || destination.name.is_none(), "the archive is empty");
    }
    Ok(Unpacked(mirror))
}

fn place(
    entry: &mut Entry<impl Read>,
    steps: &[OsString],
    cursor: &mut Cursor,
    destination: Destination,
) -> Result<()> {
    let kind = entry.header().entry_type();
    let is_ours = destination.trust == Trust::Ours;
    let mode = Mode::from_raw_mode(entry.header().mode()? & if is_ours { 0o7777 } else { 0o777 });
    let Some((name, above)) = steps.split_last() else {
        ensure!(kind.is_dir(), "it is no folder");
        return Ok(());
    };
    let is_named = destination.top().is_some() && above.is_empty();
    let target = || entry.link_name()?.context("the link has no target");
    match kind {
        EntryType::Directory => cursor.enter(steps, mode),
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
