//! A file that appears whole or not at all.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};
use tempfile::{Builder, NamedTempFile, TempPath};

const PREFIX: &str = ".coppice-";

/// Only its owner may read it, since a guest's memory holds the guest's secrets.
pub struct Staged {
    /// To be filled.
    pub file: File,
    folder: PathBuf,
    /// Where the file system allows, it has no name yet, so even a killed process leaves nothing.
    name: Option<TempPath>,
}

impl Staged {
    /// An empty one on the file system of `folder`.
    pub fn new(folder: &Path) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let (file, name) = match rustix::fs::open(folder, flags, Mode::RUSR | Mode::WUSR) {
            Ok(unnamed) => (unnamed.into(), None),
            Err(_) => {
                let (file, name) = NamedTempFile::with_prefix_in(PREFIX, folder)?.into_parts();
                (file, Some(name))
            }
        };
        Ok(Self { file, folder: folder.into(), name })
    }

    /// Durably replaces `path`, which is on the same file system.
    pub fn publish(self, path: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        let unnamed = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |to: &Path| Ok(linkat(CWD, &unnamed, CWD, to, AtFlags::SYMLINK_FOLLOW)?);
        let name = match self.name {
            Some(name) => name,
            None => Builder::new().prefix(PREFIX).make_in(&self.folder, link)?.into_temp_path(),
        };
        name.persist(path)?;
        File::open(path.parent().unwrap_or(&self.folder))?.sync_all()
    }
}
