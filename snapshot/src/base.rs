//! The immutable file under a memory or a disk.

use std::fs::{File, Metadata};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, Mode, OFlags, SealFlags};

use crate::{Error, PAGE_SIZE};

/// A file that must not change while snapshots lie over it.
///
/// One in memory is sealed. One on disk cannot be, so its size and time of change are checked
/// before each use. Replacing or deleting it is harmless: we keep the file that we opened.
pub struct Base {
    file: File,
    path: PathBuf,
    bytes: u64,
    stamp: Option<Stamp>,
}

#[derive(PartialEq)]
struct Stamp {
    bytes: u64,
    modified: (i64, i64),
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self { bytes: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

impl Base {
    /// Opens a file or a block device.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let (file, bytes) = Self::open_seekable(path, false)?;
        let stamp = file.metadata().map_err(Error::file("examine", path))?.into();
        Ok(Self { file, path: path.into(), bytes, stamp: Some(stamp) })
    }

    /// Opens a file or a block device, and measures it. Anything else is refused, without the wait
    /// that opening a FIFO would be.
    pub fn open_seekable(path: &Path, write: bool) -> Result<(File, u64), Error> {
        let access = if write { OFlags::RDWR } else { OFlags::RDONLY };
        let flags = access | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
        let mut file: File =
            fs::open(path, flags, Mode::empty()).map_err(Error::file("open", path))?.into();
        let kind = file.metadata().map_err(Error::file("examine", path))?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(Error::invalid(path, "it is neither a file nor a block device"));
        }
        fs::fcntl_setfl(&file, OFlags::empty()).map_err(Error::file("open", path))?;
        let bytes = file.seek(SeekFrom::End(0)).map_err(Error::file("measure", path))?;
        file.rewind().map_err(Error::file("measure", path))?;
        if bytes / PAGE_SIZE as u64 >= u64::from(u32::MAX) {
            return Err(Error::invalid(path, "it is 16 TiB or more"));
        }
        Ok((file, bytes))
    }

    /// Seals a [`memfd`](crate::memfd), which must no longer be mapped shared.
    pub fn seal(file: File) -> Result<Self, Error> {
        let path = PathBuf::from("the memory of a booted guest");
        // Unlike `WRITE`, this seal does not wait for pages that KVM still has pinned.
        fs::fcntl_add_seals(&file, SealFlags::FUTURE_WRITE).map_err(Error::file("seal", &path))?;
        let bytes = file.metadata().map_err(Error::file("measure", &path))?.len();
        Ok(Self { file, path, bytes, stamp: None })
    }

    /// Fails if the file has been written since it was opened.
    pub fn check(&self) -> Result<(), Error> {
        let Some(stamp) = &self.stamp else { return Ok(()) };
        let now = self.file.metadata().map_err(Error::file("examine", &self.path))?;
        if Stamp::from(now) != *stamp {
            return Err(Error::BaseChanged { path: self.path.clone() });
        }
        Ok(())
    }

    /// The file, to be read or mapped.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The file's size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// How many pages it has, a partial last one included.
    pub(crate) fn pages(&self) -> u32 {
        self.bytes.div_ceil(PAGE_SIZE as u64) as u32
    }

    /// The ranges of pages that are not holes. Reading a memfd's hole would fill it.
    pub(crate) fn extents(&self) -> Vec<std::ops::Range<u32>> {
        let seek = |to| fs::seek(&self.file, to);
        let (mut extents, mut offset) = (Vec::new(), 0);
        while offset < self.bytes {
            let start = match seek(fs::SeekFrom::Data(offset)) {
                Err(rustix::io::Errno::NXIO) => break,
                found => found.unwrap_or(offset),
            };
            offset = seek(fs::SeekFrom::Hole(start)).unwrap_or(self.bytes).max(start + 1);
            let end = offset.min(self.bytes).div_ceil(PAGE_SIZE as u64);
            extents.push((start / PAGE_SIZE as u64) as u32..end as u32);
        }
        extents
    }
}
