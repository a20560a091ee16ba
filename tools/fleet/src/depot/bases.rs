//! The disk images under snapshots. Each goes to the registry once for the whole fleet, and is fetched whole.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_api::BaseImage;
use coppice_registry::{Staged, sparse};
use coppice_rootfs::Blob;
use parking_lot::Mutex;

use super::blobs::Shelf;
use super::parcel::{BASE, Descriptor, ParcelBase};

/// How long a file stays that no store has linked.
const UNUSED_FOR: Duration = Duration::from_secs(24 * 3600);

pub struct Bases {
    folder: PathBuf,
    shared: Arc<Shelf>,
    /// By digest. The inner lock is held while that one is sent or fetched.
    blobs: Mutex<HashMap<String, Arc<Mutex<Option<Blob>>>>>,
}

impl Bases {
    pub fn open(folder: PathBuf, shared: Arc<Shelf>) -> Result<Self> {
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {folder:?}"))?;
        Ok(Self { folder, shared, blobs: Mutex::default() })
    }

    /// Makes sure that `shelf` has it.
    pub fn publish(&self, image: &BaseImage, shelf: &Shelf) -> Result<ParcelBase> {
        let known = self.entry(&image.digest);
        let mut known = known.lock();
        let blob = match known.take() {
            Some(blob) => blob,
            None => self.share(image)?,
        };
        shelf.take(&blob, &self.shared, &self.folder)?;
        *known = Some(blob.clone());
        Ok(ParcelBase { digest: image.digest.clone(), blob })
    }

    fn share(&self, image: &BaseImage) -> Result<Blob> {
        let tag = format!("disk.{}", image.digest);
        if let Some(blob) = self.shared.labelled(&tag)? {
            return Ok(blob);
        }
        let path = image.path.as_ref().with_context(|| format!("no file here is {tag}"))?;
        let packed = tempfile::tempfile_in(&self.folder)?;
        let blob = Blob::write(&packed, |to| sparse::pack(&File::open(path)?, to, drop))?;
        if !self.shared.find(&blob, &[])? {
            self.shared.upload(&blob, &packed)?;
        }
        self.shared.label(&tag, Descriptor::new(BASE, &blob))?;
        Ok(blob)
    }

    /// Returns its file, which is named after the blob, since that is what has been checked.
    pub fn fetch(&self, base: &ParcelBase, from: &Shelf) -> Result<PathBuf> {
        let entry = self.entry(&base.digest);
        let _turn = entry.lock();
        let path = self.folder.join(base.blob.digest.hex());
        if !path.exists() {
            let staged = from.read(&base.blob, |blob| {
                let staged = Staged::new(&self.folder)?;
                sparse::unpack(blob, &staged.file).map(|()| staged)
            })?;
            // So a store can take it by a hard link.
            staged.file.set_permissions(Permissions::from_mode(0o400))?;
            staged.publish(&path)?;
        }
        Ok(path)
    }

    pub fn remove_unused(&self) -> io::Result<()> {
        for file in fs::read_dir(&self.folder)? {
            let file = file?;
            let metadata = file.metadata()?;
            if metadata.nlink() == 1
                && metadata.modified()?.elapsed().is_ok_and(|age| age > UNUSED_FOR)
            {
                fs::remove_file(file.path())?;
            }
        }
        Ok(())
    }

    fn entry(&self, digest: &str) -> Arc<Mutex<Option<Blob>>> {
        self.blobs.lock().entry(digest.into()).or_default().clone()
    }
}
