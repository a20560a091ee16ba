//! A registry, as a place for snapshots and a source of container images.

use std::fs;
use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use coppice_client::folders;
use coppice_registry::{Access, Console, Reference, Repository};
use coppice_rootfs::{Blob, Blobs, Image};

use super::{Sink, Source};
use crate::flags::Remote;
use crate::output::{notice, with_progress};

const CONSOLE: Console =
    Console { notice: |line| notice(line), during: |label, work| with_progress(label, work) };

pub struct Registry {
    reference: Reference,
    repository: Repository,
}

impl Registry {
    pub fn for_pull(remote: &Remote) -> Result<Self> {
        Self::new(&remote.reference, remote.plain_http, Access::Pull)
    }

    /// `reference` has its host, as `in_full` leaves it.
    pub fn for_image(reference: &str, plain_http: bool) -> Result<Self> {
        Self::new(reference, plain_http, Access::Pull)
    }

    pub fn for_push(remote: &Remote) -> Result<Self> {
        let registry = Self::new(&remote.reference, remote.plain_http, Access::Push)?;
        ensure!(registry.reference.digest.is_none(), "a push goes to a tag, not to a digest");
        Ok(registry)
    }

    fn new(reference: &str, plain_http: bool, access: Access) -> Result<Self> {
        let reference = Reference::parse(reference, plain_http)?;
        let repository = Repository::new(&reference, plain_http, access, CONSOLE);
        Ok(Self { reference, repository })
    }

    /// The container image that the reference names.
    pub fn image(&mut self) -> Result<Image> {
        let document = self.manifest()?;
        Image::resolve(self, &document)
    }
}

impl Sink for Registry {
    /// A registry is asked for a blob by its digest, so the blob waits in a file until that is known.
    fn put(&mut self, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<(Blob, bool)> {
        let cache = folders::cache()?;
        let file = fs::create_dir_all(&cache).and_then(|()| tempfile::tempfile_in(&cache));
        let file = file.with_context(|| format!("cannot write in {}", cache.display()))?;
        let blob = Blob::write(&file, write)?;
        let missing = !self.repository.has(&blob)?;
        if missing {
            self.repository.upload(&blob, &file)?;
        }
        Ok((blob, missing))
    }

    fn finish(self, document: &[u8]) -> Result<()> {
        self.repository.put_manifest(&self.reference.tag, document)
    }
}

impl Source for Registry {
    fn manifest(&mut self) -> Result<Vec<u8>> {
        let Reference { tag, digest, .. } = &self.reference;
        let name = digest.as_ref().map_or_else(|| tag.clone(), ToString::to_string);
        let document = self.repository.manifest(&name).context("its manifest")?;
        let found = Blob::of(&document).digest;
        let wanted = self.reference.digest.as_ref().is_none_or(|digest| *digest == found);
        ensure!(wanted, "the registry sent another manifest, whose digest is {found}");
        Ok(document)
    }
}

impl Blobs for Registry {
    fn listed(&mut self, blob: &Blob) -> Result<Vec<u8>> {
        self.repository.listed(blob)
    }

    fn get<T>(&mut self, blob: &Blob, read: impl FnMut(&mut dyn Read) -> Result<T>) -> Result<T> {
        self.repository.read(blob, read)
    }
}
