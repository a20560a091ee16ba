//! Base disk images, which layers name by digest and do not contain.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::layer::Fingerprint;
use super::{BASES, Store};
use crate::digests::{Digests, is_digest};
use crate::error::{Error, ErrorKind, Result};
use crate::machine::DriveConfig;
use crate::tenant::Shared;
use coppice_snapshot::Base;
use coppice_snapshot::store::{Container, Tag};
use parking_lot::Mutex;

pub const PATH: Tag = Tag(*b"path", 0);

#[derive(Default)]
pub struct Bases {
    /// The images in use, by digest. They are kept open, so that replacing or deleting the file is
    /// as harmless to a snapshot that has left memory as to one that has not.
    open: Mutex<HashMap<String, Base>>,
}

impl Fingerprint {
    pub(super) fn of(base: &Base, digests: &Digests) -> Result<Self> {
        Ok(Self { digest: digests.of(base)?, bytes: base.bytes() })
    }
}

impl Store {
    pub(super) fn keep_open(
        &self,
        base: &Base,
        Fingerprint { digest, .. }: &Fingerprint,
    ) -> Result<()> {
        self.bases.open.lock().insert(digest.clone(), base.try_clone()?);
        Ok(())
    }

    /// Opens the file if it has this digest, and this size where that is known. Only a failure of
    /// the host is an error, since that says nothing about the file.
    pub(super) fn open_base(
        &self,
        tenant: &Shared,
        path: &Path,
        digest: &str,
        bytes: Option<u64>,
    ) -> Result<Option<Base>> {
        let opened = Base::open(path).map_err(Error::from).and_then(|base| {
            let matches = bytes.is_none_or(|bytes| bytes == base.bytes())
                && tenant.digests.of(&base)? == digest;
            Ok(matches.then_some(base))
        });
        opened.or_else(|error| if error.kind() == ErrorKind::Host { Err(error) } else { Ok(None) })
    }

    /// Looks at `likely`, among the images that came with imports, and then among the tenant's own.
    /// A failure of the host counts only if no other file will do.
    pub(super) fn find_base(
        &self,
        tenant: &Shared,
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
                [copy].into_iter().chain(pointer).chain(tenant.root_disks())
            });
        let mut outcome = Ok(None);
        for path in likely.map(PathBuf::from).into_iter().chain(others) {
            match self.open_base(tenant, &path, digest, bytes) {
                Ok(Some(base)) => return Ok(Some(base)),
                other => outcome = outcome.and(other),
            }
        }
        outcome
    }

    /// The file that a stored drive lies over: where it was, or wherever else it is.
    pub(super) fn base_of(
        &self,
        tenant: &Shared,
        drive: &DriveConfig,
        wanted: &Fingerprint,
    ) -> Result<Base> {
        let Fingerprint { digest, bytes } = wanted;
        let failure = match self.find_base(tenant, Some(&drive.path), digest, Some(*bytes)) {
            Ok(Some(base)) => return Ok(base),
            other => other.err(),
        };
        let kept = self.bases.open.lock().get(digest).and_then(|base| base.try_clone().ok());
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
