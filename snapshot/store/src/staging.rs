//! Layers on their way in. Each uploader has its own copy, so that imports of one file do not meet.
//!
//! An uploader is a thread, and so a connection of the socket. One that has no copy of a layer
//! takes over the latest, which serves a client that makes a connection for each request.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, LayerId, Result, host};
use parking_lot::Mutex;
use tempfile::TempPath;

use crate::Store;

/// How long after its uploader's last piece a copy is taken to be abandoned.
const PATIENCE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Staging(Mutex<Vec<Staged>>);

/// Copies that are staged no longer. Dropping this removes those that were not adopted.
pub struct StagedLayers(pub(crate) BTreeMap<LayerId, TempPath>);

struct Staged {
    id: LayerId,
    uploader: ThreadId,
    path: TempPath,
    bytes: u64,
    last_active: Instant,
}

impl Staging {
    fn take_own(&self, id: LayerId) -> Option<Staged> {
        let uploader = thread::current().id();
        self.take_latest(|it| it.id == id && it.uploader == uploader)
    }

    fn take_latest(&self, wanted: impl Fn(&Staged) -> bool) -> Option<Staged> {
        let mut all = self.0.lock();
        let index = all.iter().rposition(wanted)?;
        Some(all.remove(index))
    }

    fn put(&self, id: LayerId, path: TempPath, bytes: u64) {
        let uploader = thread::current().id();
        let last_active = Instant::now();
        let mut all = self.0.lock();
        for earlier in all.iter_mut().filter(|it| it.uploader == uploader) {
            earlier.last_active = last_active;
        }
        all.push(Staged { id, uploader, path, bytes, last_active });
    }
}

impl Store {
    /// Removes the copies that nobody has added to for an hour.
    pub fn drop_abandoned_uploads(&self) {
        let is_abandoned = |staged: &mut Staged| staged.last_active.elapsed() >= PATIENCE;
        let abandoned: Vec<_> = self.staging.0.lock().extract_if(.., is_abandoned).collect();
        drop(abandoned);
    }

    /// Takes this uploader's copy of each layer. For one that the store lacks, any copy will do.
    pub fn take_staged(&self, ids: &[LayerId]) -> StagedLayers {
        let take = |&id: &LayerId| {
            let is_missing = self.handle(id).is_none();
            let latest = || self.staging.take_latest(|it| is_missing && it.id == id);
            Some((id, self.staging.take_own(id).or_else(latest)?.path))
        };
        StagedLayers(ids.iter().filter_map(take).collect())
    }

    /// Adds to this uploader's copy of a layer. Offset 0 starts anew.
    pub fn stage(&self, id: LayerId, offset: u64, bytes: &[u8]) -> Result<()> {
        let found = match self.staging.take_own(id) {
            _ if offset == 0 => None,
            Some(own) => Some(own),
            None => self.staging.take_latest(|it| it.id == id),
        };
        let staged = found.as_ref().map_or(0, |staged| staged.bytes);
        if staged != offset {
            self.staging.0.lock().extend(found);
            let why = format!("{staged} bytes of the layer {id} are staged, not {offset}");
            return Err(ErrorKind::Conflict.because(why));
        }
        let path = match found {
            Some(staged) => staged.path,
            None => self.folder.scratch()?.into_temp_path(),
        };
        let written =
            File::options().append(true).open(&path).and_then(|mut it| it.write_all(bytes));
        written.map_err(host(&format!("stage the layer {id} in {path:?}")))?;
        self.staging.put(id, path, offset + bytes.len() as u64);
        Ok(())
    }
}
