//! What lies behind a block device.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use coppice_api::{Error, ErrorKind, Result};
use coppice_snapshot::{Base, Disk, PageNumber, Pool};
use rustix::fs::{FallocateFlags, fallocate};

use crate::config::DriveConfig;

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

/// A clone is the drive's part of a snapshot.
#[derive(Clone)]
pub enum Drive {
    /// The user's own file, written in place.
    Through {
        /// The file.
        file: Arc<File>,
        /// Its size.
        bytes: u64,
    },
    /// Written blocks, over a file that never changes.
    Overlay {
        /// The disk as it is now.
        disk: Disk,
        /// The disk at the last checkpoint or restore: all that differs from it is dirty.
        sealed: Disk,
    },
}

impl Drive {
    /// Opens its file. Written blocks go in `pool`.
    pub fn open(config: &DriveConfig, pool: &Arc<Pool>) -> Result<Self> {
        if config.writes_through() {
            let (file, bytes) = config.open_file()?;
            return Ok(Self::Through { file: Arc::new(file), bytes });
        }
        Ok(Self::over(Base::open(&config.path)?, config, pool))
    }

    /// An empty overlay on a file that is open already.
    pub fn over(base: Base, config: &DriveConfig, pool: &Arc<Pool>) -> Self {
        let bytes = config.grown_mib.unwrap_or(0).saturating_mul(1 << 20);
        let disk = Disk::grown(base, bytes, pool.clone());
        Self::Overlay { sealed: disk.clone(), disk }
    }

    /// Its disk, unless it writes through.
    pub fn overlay(&self) -> Option<&Disk> {
        match self {
            Self::Through { .. } => None,
            Self::Overlay { disk, .. } => Some(disk),
        }
    }

    /// The same, to change.
    pub fn overlay_mut(&mut self) -> Option<&mut Disk> {
        match self {
            Self::Through { .. } => None,
            Self::Overlay { disk, .. } => Some(disk),
        }
    }

    /// The drive as it is now, with nothing dirty.
    pub fn seal(&mut self) -> Self {
        if let Self::Overlay { disk, sealed } = self {
            *sealed = disk.clone();
        }
        self.clone()
    }

    /// The blocks that may differ from `other`, the same drive at another moment. There are none to
    /// count if its file was replaced in between.
    pub fn diff(&self, other: &Self) -> Vec<PageNumber> {
        self.overlay()
            .zip(other.overlay())
            .filter(same_base)
            .map(|(a, b)| a.diff(b))
            .unwrap_or_default()
    }

    /// Writes its contents to a new file, with holes for zeros.
    pub fn export(&self, path: &Path) -> Result<()> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(path);
        let file = file.map_err(cannot_write(path))?;
        self.export_to(&file, path).inspect_err(|_| drop(std::fs::remove_file(path)))
    }

    /// The same to an empty file, which is at `path`.
    pub fn export_to(&self, file: &File, path: &Path) -> Result<()> {
        let disk = self.overlay().ok_or_else(|| {
            ErrorKind::WrongState.because("it writes through, so its own file has all of it")
        })?;
        let bytes = disk.bytes();
        let mut buffer = vec![0; ZEROS.len()];
        let step = ZEROS.len() as u64;
        let used = disk.extents().flat_map(|run| run.start / step..run.end.div_ceil(step));
        for offset in BTreeSet::from_iter(used).into_iter().map(|chunk| chunk * step) {
            let chunk = &mut buffer[..ZEROS.len().min((bytes - offset) as usize)];
            disk.read(offset, chunk)?;
            if *chunk != ZEROS[..chunk.len()] {
                file.write_all_at(chunk, offset).map_err(cannot_write(path))?;
            }
        }
        disk.base().check()?;
        file.set_len(bytes).and_then(|()| file.sync_all()).map_err(cannot_write(path))
    }

    /// The blocks whose contents differ from `since` without being dirty. A block that both take
    /// from the same place needs no reading, since bases and stored blocks never change.
    pub fn untracked(&self, since: &Self) -> Result<Vec<PageNumber>> {
        let (Self::Overlay { disk, sealed }, Some(since)) = (self, since.overlay()) else {
            return Ok(Vec::new());
        };
        if !same_base(&(disk, since)) {
            return Ok(Vec::new());
        }
        let dirty = disk.diff(sealed);
        let mut untracked = Vec::new();
        for block in disk.diff(since) {
            if dirty.binary_search(&block).is_err() && disk.block(block)? != since.block(block)? {
                untracked.push(block);
            }
        }
        Ok(untracked)
    }
}

fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        ErrorKind::blame(&error)
            .because(format_args!("cannot write the new file {path:?}: {error}"))
    }
}

fn same_base((a, b): &(&Disk, &Disk)) -> bool {
    std::ptr::eq(a.base(), b.base())
}

impl coppice_devices::Disk for Drive {
    fn size(&self) -> u64 {
        match self {
            Self::Through { bytes, .. } => *bytes,
            Self::Overlay { disk, .. } => disk.bytes(),
        }
    }

    fn read(&mut self, offset: u64, buf: &mut [u8]) -> io::Result<()> {
        match self {
            Self::Through { file, .. } => file.read_exact_at(buf, offset),
            Self::Overlay { disk, .. } => disk.read(offset, buf).map_err(io::Error::other),
        }
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        match self {
            Self::Through { file, .. } => file.write_all_at(data, offset),
            Self::Overlay { disk, .. } => disk.write(offset, data).map_err(io::Error::other),
        }
    }

    fn zero(&mut self, offset: u64, len: u64) -> io::Result<()> {
        match self {
            Self::Through { file, .. } => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fallocate(file.as_ref(), punch, offset, len).or_else(|_| {
                    (0..len).step_by(ZEROS.len()).try_for_each(|done| {
                        let size = ZEROS.len().min((len - done) as usize);
                        file.write_all_at(&ZEROS[..size], offset + done)
                    })
                })
            }
            Self::Overlay { disk, .. } => disk.zero(offset, len as usize).map_err(io::Error::other),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Through { file, .. } => file.sync_data(),
            Self::Overlay { .. } => Ok(()),
        }
    }
}
