//! The immutable file under a memory or a disk.

use std::fs::{File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{self, Mode, OFlags, SealFlags};

use crate::{Error, PAGE_SIZE, Page, PageNumber, ZERO_PAGE};

/// A file that must not change while snapshots lie over it.
///
/// One in memory is sealed. One on disk cannot be, so its size and time of change are checked
/// before each use. If only the time has changed, a [known digest](Self::remember_digest) decides.
/// Replacing or deleting it is harmless: we keep the file that we opened.
pub struct Base {
    file: File,
    path: PathBuf,
    bytes: u64,
    /// `None` for one in memory.
    known: Option<Arc<Mutex<Known>>>,
}

/// What a file on disk is known to hold.
struct Known {
    stamp: Stamp,
    digest: Option<String>,
    /// With this stamp it was found to hold other bytes, so it need not be hashed again.
    rejected: Option<Stamp>,
}

#[derive(Clone, Copy, PartialEq)]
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
        let known = Known { stamp, digest: None, rejected: None };
        Ok(Self { file, path: path.into(), bytes, known: Some(Arc::new(known.into())) })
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
        let this = Self::in_memory(file)?;
        // Unlike `WRITE`, this seal does not wait for pages that KVM still has pinned.
        fs::fcntl_add_seals(&this.file, SealFlags::FUTURE_WRITE)
            .map_err(Error::file("seal", &this.path))?;
        Ok(this)
    }

    /// The same for one that another process has had. This fails while that can still write to it.
    pub fn seal_against_others(file: File) -> Result<Self, Error> {
        let this = Self::in_memory(file)?;
        fs::fcntl_add_seals(&this.file, SealFlags::WRITE)
            .map_err(Error::file("seal", &this.path))?;
        Ok(this)
    }

    pub(crate) fn in_memory(file: File) -> Result<Self, Error> {
        let path = PathBuf::from("a guest's memory");
        let bytes = file.metadata().map_err(Error::file("measure", &path))?.len();
        Ok(Self { file, path, bytes, known: None })
    }

    /// Whether it takes up memory, rather than disk.
    pub fn is_in_memory(&self) -> bool {
        self.known.is_none()
    }

    /// Text that changes whenever a file does, even if its time is set back. A block device has none.
    pub fn version(&self) -> Option<String> {
        let file = self.file.metadata().ok().filter(Metadata::is_file)?;
        Some(format!("{} {} {}.{}", file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    }

    /// The same open file, with the same idea of what it was.
    pub fn try_clone(&self) -> Result<Self, Error> {
        let file = self.file.try_clone().map_err(Error::file("keep open", &self.path))?;
        Ok(Self { file, path: self.path.clone(), bytes: self.bytes, known: self.known.clone() })
    }

    /// Whether a [clone](Self::try_clone) of one on disk is open too.
    pub fn has_clones(&self) -> bool {
        self.known.as_ref().is_some_and(|known| Arc::strong_count(known) > 1)
    }

    /// A BLAKE3 hash, in hex, of its size and of each page that is not zeros, with its number. So
    /// holes are neither read, nor told from zeros that were written.
    pub fn digest(&self) -> Result<String, Error> {
        const STEP: u32 = 256;
        let mut hash = blake3::Hasher::new();
        let mut pages = Vec::new();
        let mut hashed = Vec::new();
        hash.update(&self.bytes.to_le_bytes());
        let mut next = 0;
        for extent in self.extents() {
            for first in (extent.start.max(next)..extent.end).step_by(STEP as usize) {
                next = extent.end.min(first.saturating_add(STEP));
                let [start, end] =
                    [first, next].map(|page| PageNumber(page).offset().min(self.bytes));
                pages.resize((end - start) as usize, 0);
                self.file
                    .read_exact_at(&mut pages, start)
                    .map_err(Error::file("read", &self.path))?;
                for (number, page) in (first..).zip(pages.chunks(PAGE_SIZE)) {
                    if *page != ZERO_PAGE[..page.len()] {
                        hashed.extend(number.to_le_bytes().iter().chain(page));
                    }
                }
                hash.update(&hashed);
                hashed.clear();
            }
        }
        Ok(hash.finalize().to_string())
    }

    /// The digest that it was [told](Self::remember_digest).
    pub fn known_digest(&self) -> Option<String> {
        self.known.as_ref()?.lock().digest.clone()
    }

    /// Lets it outlast a `touch`. This is not for a file that is mapped: to rewrite that, even with
    /// the same bytes, discards the private pages of its mappings.
    pub fn remember_digest(&self, digest: String) {
        if let Some(known) = &self.known {
            known.lock().digest = Some(digest);
        }
    }

    /// Takes the file as it is now, unless its size has changed. For one that no snapshot lies over.
    pub fn accept_as_it_is(&self) -> Result<(), Error> {
        let Some(known) = &self.known else { return Ok(()) };
        let now = self.stamp()?;
        let mut known = known.lock();
        if now != known.stamp && now.bytes == known.stamp.bytes {
            *known = Known { stamp: now, digest: None, rejected: None };
        }
        Ok(())
    }

    /// Fails if the file has been written since it was opened.
    pub fn check(&self) -> Result<(), Error> {
        let Some(known) = &self.known else { return Ok(()) };
        let mut known = known.lock();
        let now = self.stamp()?;
        if now == known.stamp {
            return Ok(());
        }
        let may_be_same = now.bytes == known.stamp.bytes && known.rejected != Some(now);
        if may_be_same && known.digest.is_some() && known.digest == Some(self.digest()?) {
            known.stamp = now;
            return Ok(());
        }
        known.rejected = Some(now);
        Err(Error::BaseChanged { path: self.path.clone() })
    }

    fn stamp(&self) -> Result<Stamp, Error> {
        self.file.metadata().map(Stamp::from).map_err(Error::file("examine", &self.path))
    }

    /// Writes its contents to an empty file, with holes for zeros. `go_on` is asked now and then.
    pub fn copy_to(&self, file: &File, go_on: impl Fn() -> bool) -> io::Result<()> {
        const STEP: u64 = 1 << 20;
        let mut buffer = vec![0; STEP as usize];
        for extent in self.extents() {
            let end = PageNumber(extent.end).offset().min(self.bytes);
            for offset in (PageNumber(extent.start).offset()..end).step_by(STEP as usize) {
                if !go_on() {
                    return Err(io::ErrorKind::Interrupted.into());
                }
                let chunk = &mut buffer[..STEP.min(end - offset) as usize];
                self.file.read_exact_at(chunk, offset)?;
                if chunk.chunks(PAGE_SIZE).any(|page| *page != ZERO_PAGE[..page.len()]) {
                    file.write_all_at(chunk, offset)?;
                }
            }
        }
        file.set_len(self.bytes)
    }

    /// The file, to be read or mapped.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Reads a whole page.
    pub fn read_page(&self, page: PageNumber, into: &mut Page) -> Result<(), Error> {
        self.file.read_exact_at(into, page.offset()).map_err(Error::file("read", &self.path))
    }

    /// The file's size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Where it was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How many pages it has, a partial last one included.
    pub(crate) fn pages(&self) -> u32 {
        self.bytes.div_ceil(PAGE_SIZE as u64) as u32
    }

    /// The ranges of pages that are not holes. Reading a memfd's hole would fill it.
    pub(crate) fn extents(&self) -> Vec<std::ops::Range<u32>> {
        let seek = |to| fs::seek(&self.file, to);
        let mut extents = Vec::new();
        let mut offset = 0;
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
