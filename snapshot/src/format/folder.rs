//! A folder that one process owns, and changes in ways that survive a crash at any point.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use super::Writer;
use crate::Error;
use crate::temporary::{is_temporary, temporary};

const SCRATCH: &str = "tmp";
const LOCK: &str = "lock";
/// What file systems, file managers and git leave in a folder that its user calls empty.
const LITTER: [&str; 5] = ["lost+found", ".DS_Store", "Thumbs.db", ".gitkeep", ".keep"];
/// Up to this many files are synced one by one; beyond it, the whole file system at once.
const FEW: usize = 32;

/// A store's folder, with its files on named *shelves*. It is locked while this exists.
pub struct Folder {
    root: PathBuf,
    lock: File,
    is_ours: IsOurs,
}

type IsOurs = fn(shelf: &str, name: &str) -> bool;

impl Folder {
    /// Creates what is missing, takes the lock, and drops what a crash left half written.
    ///
    /// `is_ours` says, of a shelf and a name, whether the store would make such a file there. Other
    /// files are never listed or removed, and a folder that has nothing else is refused.
    pub fn open(root: &Path, shelves: &[&str], is_ours: IsOurs) -> Result<Self, Error> {
        let root = std::path::absolute(root).map_err(Error::file("find", root))?;
        check_is_store_or_empty(&root, shelves, is_ours)?;
        let create = |path: &Path| {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path)
                .map_err(Error::file("create", path))
        };
        let missing = root.ancestors().take_while(|folder| !folder.exists()).count();
        create(&root)?;
        let path = root.join(LOCK);
        let lock = File::options()
            .create(true)
            .append(true)
            .open(&path)
            .map_err(Error::file("open", &path))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                Error::invalid(&root, "another process is using this store")
            }
            TryLockError::Error(error) => Error::file("lock", &path)(error),
        })?;

        let this = Self { root, lock, is_ours };
        shelves.iter().chain(&[SCRATCH]).try_for_each(|shelf| create(&this.root.join(shelf)))?;
        this.root.ancestors().take(missing + 1).try_for_each(sync)?;
        for name in names_in(&this.root.join(SCRATCH))? {
            if is_temporary(&name) || is_ours(SCRATCH, &name) {
                let _ = fs::remove_file(this.path(SCRATCH, &name));
            }
        }
        Ok(this)
    }

    /// Where a file is. The name must be one of ours, not a user's.
    pub fn path(&self, shelf: &str, name: &str) -> PathBuf {
        self.root.join(shelf).join(name)
    }

    /// A new file to put something together in. It goes when it is dropped, or at the next start.
    pub fn scratch(&self) -> Result<NamedTempFile, Error> {
        let folder = self.root.join(SCRATCH);
        temporary(&folder).map_err(Error::file("create a file in", &folder))
    }

    /// The names of our files on a shelf.
    pub fn list(&self, shelf: &str) -> Result<Vec<String>, Error> {
        let mut names = names_in(&self.root.join(shelf))?;
        names.retain(|name| (self.is_ours)(shelf, name));
        Ok(names)
    }

    /// Starts a set of new files.
    pub fn batch(&self) -> Batch<'_> {
        Batch { folder: self, files: Vec::new() }
    }

    /// Removes files, durably. Those that are not there do not matter.
    pub fn remove(&self, shelf: &str, names: &[String]) -> Result<(), Error> {
        for path in names.iter().map(|name| self.path(shelf, name)) {
            match fs::remove_file(&path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(Error::file("remove", &path)(error));
                }
                _ => {}
            }
        }
        if names.is_empty() { Ok(()) } else { self.sync(shelf) }
    }

    /// Makes the names on a shelf durable.
    pub fn sync(&self, shelf: &str) -> Result<(), Error> {
        sync(&self.root.join(shelf))
    }
}

fn names_in(folder: &Path) -> Result<Vec<String>, Error> {
    let names = fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    });
    names.map_err(Error::file("list", folder))
}

/// A store has all of its parts, or else a file that only a store would have.
fn check_is_store_or_empty(root: &Path, shelves: &[&str], is_ours: IsOurs) -> Result<(), Error> {
    let names_on = |shelf: &str| names_in(&root.join(shelf)).unwrap_or_default();
    let is_complete = shelves.iter().chain(&[LOCK]).all(|part| root.join(part).exists());
    let holds_ours = |shelf: &&str| names_on(shelf).iter().any(|name| is_ours(shelf, name));
    if !root.is_dir() || is_complete || shelves.iter().any(holds_ours) {
        return Ok(());
    }
    // A crash can leave some of a new store's parts, all empty.
    let is_empty_part = |name: &str| match name {
        LOCK => root.join(LOCK).metadata().is_ok_and(|lock| lock.len() == 0),
        _ if name == SCRATCH || shelves.contains(&name) => {
            names_in(&root.join(name)).is_ok_and(|names| names.is_empty())
        }
        _ => false,
    };
    let mut names = names_in(root)?.into_iter();
    match names.find(|name| !LITTER.contains(&name.as_str()) && !is_empty_part(name)) {
        None => Ok(()),
        Some(name) => {
            let why = format!("it is not a store, and holds {name:?}: name a new or empty folder");
            Err(Error::invalid(root, why))
        }
    }
}

fn sync(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|file| file.sync_all()).map_err(Error::file("sync", path))
}

/// New files that nothing can see until [`Batch::commit`]. Dropping it removes them.
pub struct Batch<'a> {
    folder: &'a Folder,
    files: Vec<(TempPath, &'static str, String)>,
}

impl Batch<'_> {
    /// Adds a file. Returns what `fill` does, and the file's size.
    pub fn write<T, E: From<Error>>(
        &mut self,
        shelf: &'static str,
        name: String,
        fill: impl FnOnce(&mut Writer<'_>) -> Result<T, E>,
    ) -> Result<(T, u64), E> {
        let path = self.folder.path(shelf, &name);
        let file =
            temporary(&self.folder.root.join(SCRATCH)).map_err(Error::file("write", &path))?;
        let mut writer = Writer::new(file.as_file(), &path)?;
        let written = (fill(&mut writer)?, writer.finish()?);
        self.files.push((file.into_temp_path(), shelf, name));
        Ok(written)
    }

    /// Adds a [scratch](Folder::scratch) file.
    pub fn adopt(&mut self, file: TempPath, shelf: &'static str, name: String) {
        self.files.push((file, shelf, name));
    }

    /// Puts the files in place, and returns once they would survive power loss. A file's contents
    /// are durable before its name is, and so is the order of shelves in which they were added.
    pub fn commit(self) -> Result<(), Error> {
        let Self { folder, files } = self;
        if files.len() > FEW {
            rustix::fs::syncfs(&folder.lock).map_err(Error::file("sync", &folder.root))?;
        } else {
            files.iter().try_for_each(|(file, ..)| sync(file))?;
        }
        let mut files = files.into_iter().peekable();
        while let Some((file, shelf, name)) = files.next() {
            let path = folder.path(shelf, &name);
            file.persist(&path).map_err(|error| Error::file("write", &path)(error.error))?;
            if files.peek().is_none_or(|(_, next, _)| *next != shelf) {
                folder.sync(shelf)?;
            }
        }
        Ok(())
    }
}
