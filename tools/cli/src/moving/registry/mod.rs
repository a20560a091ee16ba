//! A repository in a registry that follows the OCI distribution specification.

mod challenge;
mod credentials;
mod http;
mod proxy;
mod reference;
mod retry;
mod upload;

use std::fs;
use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use coppice_client::folders;
use coppice_rootfs::{Blob, Blobs, Image, read_document};
use ureq::http::{Method, StatusCode, Uri};

use super::{Sink, Source, manifest};
use crate::flags::Remote;
use http::{Body, Session};
use reference::Reference;
use retry::retrying;

const OCTETS: &str = "application/octet-stream";

pub struct Registry {
    reference: Reference,
    session: Session,
}

impl Registry {
    pub fn for_pull(remote: &Remote) -> Result<Self> {
        Self::new(&remote.reference, remote.plain_http, "pull")
    }

    /// `reference` has its host, as `in_full` leaves it.
    pub fn for_image(reference: &str, plain_http: bool) -> Result<Self> {
        Self::new(reference, plain_http, "pull")
    }

    pub fn for_push(remote: &Remote) -> Result<Self> {
        let registry = Self::new(&remote.reference, remote.plain_http, "pull,push")?;
        ensure!(registry.reference.digest.is_none(), "a push goes to a tag, not to a digest");
        Ok(registry)
    }

    fn new(reference: &str, plain_http: bool, actions: &str) -> Result<Self> {
        let reference = Reference::parse(reference, plain_http)?;
        let scope = format!("repository:{}:{actions}", reference.repository);
        let session = Session::new(reference.origin.clone(), scope, plain_http);
        Ok(Self { reference, session })
    }

    /// The container image that the reference names.
    pub fn image(&mut self) -> Result<Image> {
        let document = self.manifest()?;
        Image::resolve(self, &document)
    }

    fn fetch_manifest(&mut self, name: &dyn ToString) -> Result<Vec<u8>> {
        let address = self.address("manifests", name)?;
        retrying(|| self.session.request(Method::GET, &address, Body::None)?.success()?.document())
    }

    fn address(&self, kind: &str, name: &dyn ToString) -> Result<Uri> {
        let Reference { origin, repository, .. } = &self.reference;
        Ok(format!("{origin}v2/{repository}/{kind}/{}", name.to_string()).parse()?)
    }

    fn has(&mut self, blob: &Blob) -> Result<bool> {
        let address = self.address("blobs", &blob.digest)?;
        retrying(|| match self.session.request(Method::HEAD, &address, Body::None)? {
            reply if reply.status() == StatusCode::NOT_FOUND => Ok(false),
            reply => reply.success().map(|_| true),
        })
    }
}

impl Sink for Registry {
    /// A registry is asked for a blob by its digest, so the blob waits in a file until that is known.
    fn put(&mut self, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<(Blob, bool)> {
        let cache = folders::cache()?;
        let file = fs::create_dir_all(&cache).and_then(|()| tempfile::tempfile_in(&cache));
        let file = file.with_context(|| format!("cannot write in {}", cache.display()))?;
        let blob = Blob::write(&file, write)?;
        let missing = !self.has(&blob)?;
        if missing {
            let uploads = self.address("blobs", &"uploads/")?;
            upload::send(&mut self.session, &uploads, &blob, &file)?;
        }
        Ok((blob, missing))
    }

    fn finish(mut self, document: &[u8]) -> Result<()> {
        let address = self.address("manifests", &self.reference.tag)?;
        let body = Body::Bytes(manifest::MEDIA_TYPE, document);
        retrying(|| self.session.request(Method::PUT, &address, body)?.success().map(drop))
    }
}

impl Source for Registry {
    fn manifest(&mut self) -> Result<Vec<u8>> {
        let Reference { tag, digest, .. } = &self.reference;
        let name = digest.as_ref().map_or_else(|| tag.clone(), ToString::to_string);
        let document = self.fetch_manifest(&name).context("its manifest")?;
        let found = Blob::of(&document).digest;
        let wanted = self.reference.digest.as_ref().is_none_or(|digest| *digest == found);
        ensure!(wanted, "the registry sent another manifest, whose digest is {found}");
        Ok(document)
    }
}

impl Blobs for Registry {
    fn listed(&mut self, blob: &Blob) -> Result<Vec<u8>> {
        let document = self.fetch_manifest(&blob.digest)?;
        blob.read(&document[..], |from| read_document(from))
    }

    fn get<T>(
        &mut self,
        blob: &Blob,
        mut read: impl FnMut(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let address = self.address("blobs", &blob.digest)?;
        retrying(|| {
            let reply = self.session.request(Method::GET, &address, Body::None)?.success()?;
            blob.read(reply.download(blob.size), &mut read)
        })
    }
}
