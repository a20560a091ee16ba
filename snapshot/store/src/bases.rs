//! Base disk images, which layers name by digest and do not contain.

use std::path::{Path, PathBuf};

use coppice_api::{Error, ErrorKind, LayerId, Result};
use coppice_machine::{Digests, DriveConfig, is_digest};
use coppice_snapshot::Base;
use coppice_snapshot::format::{Container, Tag};

use crate::Store;
use crate::folder::BASES;
use crate::layer_file::{Based, Fingerprint, LayerFile};

pub const PATH: Tag = Tag(*b"path", 0);

impl Fingerprint {
    pub(crate) fn of(base: &Base, digests: &Digests) -> Result<Self> {
        Ok(Self { digest: digests.of(base)?, bytes: base.bytes() })
    }
}

impl Store {
    pub(crate) fn keep_open(
        &self,
        base: &Base,
        Fingerprint { digest, .. }: &Fingerprint,
    ) -> Result<()> {
        if self.has_disk(digest) {
            return Ok(());
        }
        let base = base.try_clone()?;
        let replaced = self.open_bases.lock().insert(digest.clone(), base);
        drop(replaced);
        Ok(())
    }

    /// Opens the file if it has this digest, and this size where that is known. Only a failure of
    /// the host is an error, since that says nothing about the file.
    pub(crate) fn open_base(
        &self,
        path: &Path,
        digest: &str,
        bytes: Option<u64>,
    ) -> Result<Option<Base>> {
        let opened = Base::open(path).map_err(Error::from).and_then(|base| {
            let matches = bytes.is_none_or(|bytes| bytes == base.bytes())
                && self.config.digests.of(&base)? == digest;
            Ok(matches.then_some(base))
        });
        opened.or_else(|error| if error.kind() == ErrorKind::Host { Err(error) } else { Ok(None) })
    }

    /// Looks at `likely`, among the pins, at where an import left it, and then among the tenant's own.
    /// A failure of the host counts only if no other file will do.
    pub(crate) fn find_base(
        &self,
        likely: Option<&Path>,
        digest: &str,
        bytes: Option<u64>,
    ) -> Result<Option<Base>> {
        let others = is_digest(digest)
            .then(|| self.folder.path(BASES, digest))
            .into_iter()
            .flat_map(|copy| {
                let pointer = Container::open(&copy.with_extension("path"))
                    .and_then(|file| file.decode::<PathBuf>(PATH));
                [copy].into_iter().chain(pointer).chain(self.config.host.disk_images())
            });
        let mut outcome = Ok(None);
        for path in likely.map(PathBuf::from).into_iter().chain(others) {
            match self.open_base(&path, digest, bytes) {
                Ok(Some(base)) => return Ok(Some(base)),
                other => outcome = outcome.and(other),
            }
        }
        outcome
    }

    /// Whether a disk image with this digest is in the store or among the host's.
    pub fn has_base(&self, digest: &str) -> Result<bool> {
        Ok(self.find_base(None, digest, None)?.is_some())
    }

    /// For each file that layers name by one path and find at another, those two.
    pub fn moved_bases(&self) -> Result<Vec<(PathBuf, PathBuf)>> {
        let layers = self.layers.lock();
        let with_bases = layers.all.values().filter(|layer| !layer.base_images.is_empty());
        let handles: Vec<_> = with_bases.map(|layer| layer.handle.clone()).collect();
        drop(layers);
        let mut moved = Vec::new();
        for handle in handles {
            for (drive, wanted) in &self.new_drives(handle.id)? {
                match self.real_path_of(drive, wanted) {
                    Some(now) if now != drive.path => moved.push((drive.path.clone(), now)),
                    Some(_) => {}
                    // It may be a disk that cannot be read just now, which is not to pass for unused.
                    None => self.check_disk_images()?,
                }
            }
        }
        Ok(moved)
    }

    pub(crate) fn new_drives(&self, layer: LayerId) -> Result<Vec<Based>> {
        LayerFile::open(&self.layer_path(layer), layer)?.new_drives()
    }

    fn check_disk_images(&self) -> Result<()> {
        for path in self.config.host.disk_images() {
            if !matches!(path.try_exists(), Ok(false)) {
                Base::open(&path)?;
            }
        }
        Ok(())
    }

    pub(crate) fn real_path_of(
        &self,
        drive: &DriveConfig,
        wanted: &Fingerprint,
    ) -> Option<PathBuf> {
        self.base_of(drive, wanted).ok()?.path().canonicalize().ok()
    }

    /// The file that a stored drive lies over: where it was, or wherever else it is.
    pub(crate) fn base_of(&self, drive: &DriveConfig, wanted: &Fingerprint) -> Result<Base> {
        let Fingerprint { digest, bytes } = wanted;
        if self.has_disk(digest) {
            return self.open_disk(digest);
        }
        let failure = match self.find_base(Some(&drive.path), digest, Some(*bytes)) {
            Ok(Some(base)) => return Ok(base),
            other => other.err(),
        };
        let kept = self.open_bases.lock().get(digest).and_then(|base| base.try_clone().ok());
        let missing = || {
            ErrorKind::WrongState.because(format_args!(
                "the drive {:?} needs the base image with the digest {digest:.64?}, which was at {:?}; \
                 no file there, in the store or among the images has that digest",
                drive.id, drive.path
            ))
        };
        kept.filter(|base| base.check().is_ok()).ok_or_else(|| failure.unwrap_or_else(missing))
    }
}
