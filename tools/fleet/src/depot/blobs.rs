//! One repository, as the fleet uses it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_registry::{Access, Console, Reference, Repository};
use coppice_rootfs::{Blob, Digest};
use lru::LruCache;
use parking_lot::Mutex;

use super::Traffic;
use super::parcel::{Descriptor, Manifest, PAGES, Published};

const CONSOLE: Console =
    Console { notice: |line| tracing::warn!("{line}"), during: |_, work| work() };
const BLOBS_REMEMBERED: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();
/// How long a blob that was there is taken to be there still.
const TRUSTED_FOR: Duration = Duration::from_secs(600);

const NOTE: &str = "application/vnd.coppice.note.v1";
/// OCI's stand-in for a blob that has nothing to say.
const EMPTY: &str = "application/vnd.oci.empty.v1+json";
const EMPTY_BYTES: &[u8] = b"{}";

/// A repository, and what is known to be in it.
pub struct Shelf {
    pub(super) repository: Repository,
    present: Mutex<LruCache<Digest, Instant>>,
    traffic: Traffic,
}

impl Shelf {
    pub(super) fn new(
        reference: &Reference,
        plain_http: bool,
        access: Access,
        traffic: Traffic,
    ) -> Self {
        let repository = Repository::new(reference, plain_http, access, CONSOLE);
        Self { repository, present: LruCache::new(BLOBS_REMEMBERED).into(), traffic }
    }

    /// Every tag.
    pub fn tags(&self) -> Result<Vec<String>> {
        self.repository.tags()
    }

    /// Gives a parcel a tag, and returns its manifest's digest.
    pub fn publish(&self, tag: &str, published: &Published) -> Result<Digest> {
        self.put(tag, &published.manifest(tag))
    }

    /// The parcel with this tag, unless that has been withdrawn.
    pub fn published(&self, tag: &str) -> Result<Option<Published>> {
        let document = self.repository.find_manifest(tag)?;
        let is_withdrawn = |document: &[u8]| {
            serde_json::from_slice::<Manifest>(document)
                .is_ok_and(|it| it.config.blob == Blob::of(EMPTY_BYTES))
        };
        document.filter(|it| !is_withdrawn(it)).map(|it| Published::decode(&it)).transpose()
    }

    /// Keeps a layer's pages from the registry's garbage collection.
    pub fn pin(&self, tag: &str, pages: &Blob) -> Result<()> {
        self.label(tag, Descriptor::new(PAGES, pages))
    }

    /// Keeps some text under a tag.
    pub fn write_note(&self, tag: &str, text: &str) -> Result<()> {
        self.label(tag, Descriptor::new(NOTE, &self.put_bytes(text.as_bytes())?))
    }

    /// The text under a tag.
    pub fn read_note(&self, tag: &str) -> Result<String> {
        let blob = self.labelled(tag)?.with_context(|| format!("the registry has no {tag}"))?;
        self.read(&blob, |from| Ok(io::read_to_string(from)?))
    }

    /// Takes a tag away. In a registry that deletes nothing, it is left with nothing under it.
    pub fn withdraw(&self, tag: &str) -> Result<()> {
        let Some(document) = self.repository.find_manifest(tag)? else { return Ok(()) };
        if self.repository.delete_manifest(&Blob::of(&document).digest)? {
            return Ok(());
        }
        self.label(tag, Descriptor::new(EMPTY, &self.put_bytes(EMPTY_BYTES)?))
    }

    /// Gives one blob a tag.
    pub(super) fn label(&self, tag: &str, blob: Descriptor) -> Result<()> {
        let config = Descriptor::new(EMPTY, &self.put_bytes(EMPTY_BYTES)?);
        self.put(tag, &Manifest::new(tag, config, vec![blob])).map(drop)
    }

    pub(super) fn labelled(&self, tag: &str) -> Result<Option<Blob>> {
        let Some(document) = self.repository.find_manifest(tag)? else { return Ok(None) };
        let mut manifest: Manifest =
            serde_json::from_slice(&document).context("it is not a manifest")?;
        Ok(manifest.layers.pop().map(|descriptor| descriptor.blob))
    }

    /// Whether it has the blob, if need be from one of its neighbours.
    pub(super) fn find(&self, blob: &Blob, neighbours: &[&Self]) -> Result<bool> {
        if self.is_known(blob) {
            return Ok(true);
        }
        let mut has = self.repository.has(blob)?;
        for other in neighbours.iter().filter(|other| !std::ptr::eq(**other, self)) {
            has = has
                || other.repository.has(blob)? && self.repository.mount(blob, &other.repository)?;
        }
        if has {
            self.note(blob);
        }
        Ok(has)
    }

    /// Makes sure that it has a blob of `from`, by a copy through `scratch` if the registry cannot share it.
    pub(super) fn take(&self, blob: &Blob, from: &Self, scratch: &Path) -> Result<()> {
        if self.is_known(blob)
            || self.repository.mount(blob, &from.repository)?
            || self.repository.has(blob)?
        {
            self.note(blob);
            return Ok(());
        }
        let copy = from.read(blob, |bytes| {
            let mut copy = tempfile::tempfile_in(scratch)?;
            Ok(io::copy(bytes, &mut copy).map(|_| copy)?)
        });
        self.upload(blob, &copy?)
    }

    pub(super) fn upload(&self, blob: &Blob, file: &File) -> Result<()> {
        self.repository.upload(blob, file)?;
        self.traffic.sent.inc_by(blob.size);
        self.note(blob);
        Ok(())
    }

    pub(super) fn read<T>(
        &self,
        blob: &Blob,
        read: impl FnMut(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.repository.read(blob, read)?;
        self.traffic.received.inc_by(blob.size);
        Ok(outcome)
    }

    pub(super) fn read_range(&self, blob: &Blob, range: Range<u64>) -> Result<Vec<u8>> {
        let bytes = self.repository.read_range(blob, range)?;
        self.traffic.received.inc_by(bytes.len() as u64);
        Ok(bytes)
    }

    fn put_bytes(&self, bytes: &[u8]) -> Result<Blob> {
        let blob = Blob::of(bytes);
        if !self.find(&blob, &[])? {
            let mut file = tempfile::tempfile()?;
            file.write_all(bytes)?;
            self.upload(&blob, &file)?;
        }
        Ok(blob)
    }

    fn put(&self, tag: &str, manifest: &Manifest) -> Result<Digest> {
        let document = manifest.encode()?;
        // One cause is a blob that has been collected since.
        self.repository
            .put_manifest(tag, &document)
            .inspect_err(|_| self.present.lock().clear())?;
        Ok(Blob::of(&document).digest)
    }

    fn is_known(&self, blob: &Blob) -> bool {
        self.present.lock().get(&blob.digest).is_some_and(|when| when.elapsed() < TRUSTED_FOR)
    }

    fn note(&self, blob: &Blob) {
        self.present.lock().put(blob.digest.clone(), Instant::now());
    }
}
