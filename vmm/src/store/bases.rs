//! Base disk images, which layers name by digest and do not contain.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use coppice_snapshot::Base;
use coppice_snapshot::store::{Container, Tag};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::layer::Fingerprint;
use super::{BASES, Store};
use crate::error::{Error, ErrorKind, Result};
use crate::machine::DriveConfig;
use crate::tenant::Shared;

pub const PATH: Tag = Tag(*b"path", 0);

#[derive(Default)]
pub struct Bases {
    /// The digest of each file seen, by its path and version.
    digests: Mutex<HashMap<String, String>>,
    /// The images in use, by digest. They are kept open, so that replacing or deleting the file is
    /// as harmless to a snapshot that has left memory as to one that has not.
    open: Mutex<HashMap<String, Base>>,
}

pub fn is_digest(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl Store {
    /// Hashing an image takes seconds, so the result is kept beside the golden snapshots too.
    pub(super) fn fingerprint(&self, tenant: &Shared, base: &Base) -> Result<Fingerprint> {
        let path = std::path::absolute(base.path()).unwrap_or_else(|_| base.path().into());
        let hash = || base.digest().and_then(|digest| base.check().map(|()| digest));
        let Some(version) = base.version() else {
            return Ok(Fingerprint { digest: hash()?, bytes: base.bytes() });
        };
        let key = format!("{:x}", Sha256::digest(format!("{path:?} {version}")));
        let cached = tenant.golden.join(format!("{key}.digest"));
        let known = self.bases.digests.lock().get(&key).cloned();
        let known =
            known.or_else(|| fs::read_to_string(&cached).ok().filter(|text| is_digest(text)));
        let digest =
            known.map_or_else(|| hash().inspect(|digest| drop(fs::write(&cached, digest))), Ok)?;
        self.bases.digests.lock().insert(key, digest.clone());
        Ok(Fingerprint { digest, bytes: base.bytes() })
    }

    pub(super) fn keep_open(
        &self,
        base: &Base,
        Fingerprint { digest, .. }: &Fingerprint,
    ) -> Result<()> {
        self.bases.open.lock().insert(digest.clone(), base.try_clone()?);
        Ok(())
    }

    /// Opens the file if it has this digest, and this size where that is known.
    pub(super) fn open_base(
        &self,
        tenant: &Shared,
        path: &Path,
        digest: &str,
        bytes: Option<u64>,
    ) -> Option<Base> {
        let base =
            Base::open(path).ok().filter(|base| bytes.is_none_or(|bytes| bytes == base.bytes()))?;
        (self.fingerprint(tenant, &base).ok()?.digest == digest).then_some(base)
    }

    /// Looks among the images that came with imports, and then among the tenant's own.
    pub(super) fn find_base(
        &self,
        tenant: &Shared,
        digest: &str,
        bytes: Option<u64>,
    ) -> Option<Base> {
        let copy = Some(self.folder.path(BASES, digest)).filter(|_| is_digest(digest))?;
        let pointer = Container::open(&copy.with_extension("path"))
            .and_then(|file| file.decode::<PathBuf>(PATH));
        let mut paths = [copy].into_iter().chain(pointer).chain(tenant.root_disks());
        paths.find_map(|path| self.open_base(tenant, &path, digest, bytes))
    }

    /// The file that a stored drive lies over: where it was, or wherever else it is.
    pub(super) fn base_of(
        &self,
        tenant: &Shared,
        drive: &DriveConfig,
        wanted: &Fingerprint,
    ) -> Result<Base> {
        let Fingerprint { digest, bytes } = wanted;
        let found = self.open_base(tenant, &drive.path, digest, Some(*bytes));
        let kept = || {
            self.bases.open.lock().get(digest)?.try_clone().ok().filter(|base| base.check().is_ok())
        };
        found.or_else(|| self.find_base(tenant, digest, Some(*bytes))).or_else(kept).ok_or_else(|| {
            // With no descriptor left, every file seems to be missing.
            let refusal = Base::open(&drive.path).err().map(Error::from);
            if let Some(refusal) = refusal.filter(|refusal| refusal.kind() == ErrorKind::Host) {
                return refusal;
            }
            ErrorKind::WrongState.because(format_args!(
                "the drive {:?} needs the base image with the digest {digest:.64?}, which was at {:?}; \
                 no file there, in the store or among the images has that digest",
                drive.id, drive.path
            ))
        })
    }
}
