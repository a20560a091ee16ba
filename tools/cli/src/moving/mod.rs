//! `export`, `import`, `push` and `pull`: a snapshot leaves and arrives as an OCI artifact.
//!
//! [`send`] and [`receive`] talk to the monitor. An archive and a registry are two places to put
//! the same blobs.

mod archive;
mod manifest;
mod receive;
mod registry;
#[cfg(test)]
mod released;
mod send;

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use coppice_api::SnapshotId;
use coppice_rootfs::{Blob, Blobs, Digest};
use serde_json::json;

use crate::flags::{Arrival, Departure, Remote};
use crate::monitor;
use crate::output::{Output, notice};
use crate::values::size;
pub use registry::Registry;

/// Where a snapshot goes.
trait Sink {
    /// Takes what `write` writes. Also returns whether the other side lacked it.
    fn put(&mut self, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<(Blob, bool)>;
    /// Publishes the manifest, after all of its blobs.
    fn finish(self, manifest: &[u8]) -> Result<()>;
}

/// Where a snapshot comes from.
trait Source: Blobs {
    fn manifest(&mut self) -> Result<Vec<u8>>;
}

/// How many layers and base images had to move.
#[derive(Default)]
struct Tally {
    moved: u64,
    skipped: u64,
    bytes: u64,
}

impl Tally {
    fn count(&mut self, blob: &Blob, moved: bool) {
        if moved {
            self.moved += 1;
            self.bytes = self.bytes.saturating_add(blob.size);
        } else {
            self.skipped += 1;
        }
    }
}

/// A snapshot that has left or arrived.
struct Moved {
    id: SnapshotId,
    manifest: Digest,
    tally: Tally,
}

pub fn export(out: Output, departure: &Departure, file: &Path) -> Result<()> {
    let export = || send::run(&mut monitor::connect()?, departure, archive::Writer::new(file)?);
    report(out, export().with_context(|| format!("cannot export to {}", file.display()))?)
}

pub fn import(out: Output, file: &Path, arrival: &Arrival) -> Result<()> {
    let import = || receive::run(archive::Reader::open(file)?, arrival);
    report(out, import().with_context(|| format!("cannot import {}", file.display()))?)
}

pub fn push(out: Output, departure: &Departure, remote: &Remote) -> Result<()> {
    let push = || {
        let registry = Registry::for_push(remote)?;
        send::run(&mut monitor::connect()?, departure, registry)
    };
    report(out, push().with_context(|| format!("cannot push to {}", remote.reference))?)
}

pub fn pull(out: Output, remote: &Remote, arrival: &Arrival) -> Result<()> {
    let pull = || receive::run(Registry::for_pull(remote)?, arrival);
    report(out, pull().with_context(|| format!("cannot pull {}", remote.reference))?)
}

fn report(out: Output, Moved { id, manifest, tally }: Moved) -> Result<()> {
    let Tally { moved, skipped, bytes } = tally;
    if !out.json {
        let all = moved + skipped;
        notice(format_args!("moved {moved} of {all} layers and base images ({})", size(bytes)));
    }
    let result =
        json!({"id": id, "digest": manifest, "moved": moved, "skipped": skipped, "bytes": bytes});
    out.result(&result, [id])
}
