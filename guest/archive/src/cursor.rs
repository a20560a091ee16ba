//! Walking down a destination by descriptor, and never through a link.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, Mode, OFlags, fchmod, mkdirat, openat};
use rustix::io::Errno;

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// The open folders on the way to the last entry.
pub struct Cursor {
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
    pub fn open(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder.components().as_path())
            .with_context(|| format!("cannot create the folder {folder:?}"))?;
        let root = openat(CWD, folder, FOLDER | OFlags::PATH, Mode::empty())
            .with_context(|| format!("cannot open the folder {folder:?}"))?;
        Ok(Self { root, below: Vec::new() })
    }

    /// Enters the one folder in which all entries lie, unless it is there or deeper.
    pub fn reach(&mut self, top: Option<&OsStr>) -> Result<()> {
        match top.filter(|_| self.below.is_empty()) {
            Some(top) => self.go_to(&[top.into()]).map(drop),
            None => Ok(()),
        }
    }

    fn here(&self) -> BorrowedFd<'_> {
        self.below.last().map_or(self.root.as_fd(), |level| level.folder.as_fd())
    }

    /// Creates the folders that are missing.
    pub fn go_to(&mut self, steps: &[OsString]) -> Result<BorrowedFd<'_>> {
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

    pub fn enter(&mut self, steps: &[OsString], mode: Mode) -> Result<()> {
        fchmod(self.go_to(steps)?, mode | Mode::RWXU)?;
        if let Some(level) = self.below.last_mut() {
            level.mode = Some(mode);
        }
        Ok(())
    }
}
