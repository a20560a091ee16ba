//! One repository of a registry.

use std::fs::File;
use std::io::Read;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use coppice_rootfs::{Blob, Blobs, Digest, read_document};
use serde::Deserialize;
use ureq::http::{Method, StatusCode, Uri, header};

use crate::console::Console;
use crate::http::{Body, Reply, Session};
use crate::reference::{Reference, resolve, with_query};
use crate::{OCTETS, upload};

/// The kind of manifest that [`Repository::put_manifest`] takes.
pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const TAGS_PER_PAGE: &str = "1000";
/// A registry may give all of its tags at once.
const LARGEST_PAGE: u64 = 64 << 20;
const MOST_PAGES: usize = 10_000;

/// What a token is asked for.
#[derive(Clone, Copy)]
pub enum Access {
    /// Reading.
    Pull,
    /// Reading and writing.
    Push,
    /// Deleting too.
    Delete,
}

/// A repository, for any number of threads. Failures that may pass are tried again a few times.
pub struct Repository {
    origin: Uri,
    name: String,
    session: Session,
}

#[derive(Deserialize)]
struct Page {
    tags: Option<Vec<String>>,
}

impl Repository {
    /// That of `reference`. Nothing is sent yet.
    pub fn new(reference: &Reference, plain_http: bool, access: Access, console: Console) -> Self {
        let actions = match access {
            Access::Pull => "pull",
            Access::Push => "pull,push",
            Access::Delete => "pull,push,delete",
        };
        let Reference { origin, repository, .. } = reference;
        let scope = format!("repository:{repository}:{actions}");
        let session = Session::new(origin.clone(), scope, plain_http, console);
        Self { origin: origin.clone(), name: repository.clone(), session }
    }

    /// Opens a connection, unless one is idle, so that a later request need not wait for the handshake.
    pub fn connect(&self) -> Result<()> {
        self.session.connect()
    }

    /// The manifest with this tag or digest, unchecked.
    pub fn manifest(&self, name: &str) -> Result<Vec<u8>> {
        let address = self.address("manifests", name)?;
        self.session.retrying(|| self.fetch(&address)?.success()?.document())
    }

    /// The same, or `None` if there is none.
    pub fn find_manifest(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let address = self.address("manifests", name)?;
        self.session.retrying(|| found(self.fetch(&address)?)?.map(Reply::document).transpose())
    }

    /// Publishes a manifest, whose blobs must be there.
    pub fn put_manifest(&self, tag: &str, document: &[u8]) -> Result<()> {
        let address = self.address("manifests", tag)?;
        let body = Body::Bytes(MANIFEST_TYPE, document);
        self.session
            .retrying(|| self.session.request(Method::PUT, &address, body)?.success().map(drop))
    }

    /// Removes a manifest with its tags. Returns false if this registry does not delete.
    pub fn delete_manifest(&self, digest: &Digest) -> Result<bool> {
        let address = self.address("manifests", &digest.to_string())?;
        self.session.retrying(|| {
            let reply = self.session.request(Method::DELETE, &address, Body::None)?;
            match reply.status().as_u16() {
                400 | 401 | 403 | 405 => Ok(false),
                _ => found(reply).map(|_| true),
            }
        })
    }

    /// Every tag.
    pub fn tags(&self) -> Result<Vec<String>> {
        let mut address = with_query(&self.address("tags", "list")?, &[("n", TAGS_PER_PAGE)])?;
        let mut tags = Vec::new();
        for _ in 0..MOST_PAGES {
            let next = self.session.retrying(|| {
                let Some(reply) = found(self.fetch(&address)?)? else { return Ok(None) };
                let link =
                    reply.header(header::LINK).and_then(|link| link.split(['<', '>']).nth(1));
                let next = link.map(|link| resolve(&address, link)).transpose()?;
                let page = std::io::BufReader::new(reply.download(0).take(LARGEST_PAGE));
                let page: Page = serde_json::from_reader(page).context("the list of tags")?;
                tags.extend(page.tags.into_iter().flatten());
                Ok(next)
            })?;
            let Some(next) = next else { return Ok(tags) };
            address = next;
        }
        anyhow::bail!("the list of tags has no end")
    }

    /// Whether it has the blob.
    pub fn has(&self, blob: &Blob) -> Result<bool> {
        let address = self.address("blobs", &blob.digest.to_string())?;
        let ask = || found(self.session.request(Method::HEAD, &address, Body::None)?);
        Ok(self.session.retrying(ask)?.is_some())
    }

    /// Sends the blob that `file` holds.
    pub fn upload(&self, blob: &Blob, file: &File) -> Result<()> {
        upload::send(&self.session, &self.address("blobs", "uploads/")?, blob, file)
    }

    /// Takes a blob from another repository of its registry, with no copy. Returns false if that lacks
    /// it, or the registry cannot do this.
    pub fn mount(&self, blob: &Blob, from: &Self) -> Result<bool> {
        let query = [("mount", &*blob.digest.to_string()), ("from", &from.name)];
        let address = with_query(&self.address("blobs", "uploads/")?, &query)?;
        let scope = format!("repository:{}:pull", from.name);
        let reply = self.session.retrying(|| {
            let body = Body::Bytes(OCTETS, &[]);
            self.session.request_also(Some(&scope), Method::POST, &address, body)?.success()
        })?;
        if reply.status() == StatusCode::CREATED {
            return Ok(true);
        }
        // It has opened an upload instead, which it would otherwise keep for days.
        let _ = self.session.request(Method::DELETE, &reply.location()?, Body::None);
        Ok(false)
    }

    /// Gives `read` a blob, afresh if the transfer breaks, and fails if it was not that blob.
    pub fn read<T>(
        &self,
        blob: &Blob,
        mut read: impl FnMut(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let address = self.address("blobs", &blob.digest.to_string())?;
        self.session
            .retrying(|| blob.read(self.fetch(&address)?.success()?.download(blob.size), &mut read))
    }

    /// Part of a blob, which is not empty. It is asked for once, and is not checked.
    pub fn read_range(&self, blob: &Blob, range: Range<u64>) -> Result<Vec<u8>> {
        let address = self.address("blobs", &blob.digest.to_string())?;
        let reply =
            self.session.request(Method::GET, &address, Body::Range(range.start, range.end));
        let reply = reply?.success()?;
        let len = range.end - range.start;
        ensure!(
            reply.status() == StatusCode::PARTIAL_CONTENT || len == blob.size,
            "the registry does not serve ranges"
        );
        let mut bytes = Vec::new();
        // To its end, so that the connection can be used again.
        reply.download(len).take(len + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 == len, "the registry sent another range");
        Ok(bytes)
    }

    fn fetch(&self, address: &Uri) -> Result<Reply> {
        self.session.request(Method::GET, address, Body::None)
    }

    fn address(&self, kind: &str, name: &str) -> Result<Uri> {
        Ok(format!("{}v2/{}/{kind}/{name}", self.origin, self.name).parse()?)
    }
}

fn found(reply: Reply) -> Result<Option<Reply>> {
    if reply.status() == StatusCode::NOT_FOUND { Ok(None) } else { reply.success().map(Some) }
}

impl Blobs for Repository {
    fn listed(&mut self, blob: &Blob) -> Result<Vec<u8>> {
        let document = self.manifest(&blob.digest.to_string())?;
        blob.read(&document[..], |from| read_document(from))
    }

    fn get<T>(&mut self, blob: &Blob, read: impl FnMut(&mut dyn Read) -> Result<T>) -> Result<T> {
        self.read(blob, read)
    }
}
