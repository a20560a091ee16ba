//! The disks of the host's folders that sandboxes mount. All that mount a folder as it is share one.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{Error, Result, bad_request};
use coppice_rootfs::{Digest, Listing};
use coppice_snapshot::Base;
use coppice_store::{Room, Store};
use parking_lot::Mutex;

/// How long a disk is kept for the next sandbox, after the last was created with it.
const KEEP: Duration = Duration::from_secs(600);

/// Each folder's latest disk. Whoever makes one holds its inner lock.
#[derive(Default)]
pub struct Folders(Mutex<HashMap<PathBuf, Arc<Mutex<Option<Latest>>>>>);

struct Latest {
    key: Digest,
    disk: Base,
    used: Instant,
}

impl Folders {
    /// A disk with the folder as it is now.
    pub fn open(&self, store: &Store, folder: &Path) -> Result<Base> {
        let refuse = |why: &dyn Display| -> Error {
            bad_request(format_args!("cannot mount {folder:?}: {why:#}"))
        };
        if !folder.is_absolute() {
            return Err(refuse(&"its path is not absolute"));
        } else if store.overlaps(folder) {
            return Err(refuse(&"that would show the store, with every sandbox and secret"));
        }
        let listing = Listing::of(folder).map_err(|error| refuse(&error))?;
        let key = listing.key().map_err(|error| refuse(&error))?;
        let latest = self.0.lock().entry(folder.into()).or_default().clone();
        let mut latest = latest.lock();
        let disk = match latest.take().filter(|latest| latest.key == key) {
            Some(latest) => latest.disk,
            None => store.add_disk(Room::ForSnapshots, |file, _, limit| {
                listing.write_disk(file, limit).map_err(|error| refuse(&error))
            })?,
        };
        Ok(latest.insert(Latest { key, disk, used: Instant::now() }).disk.try_clone()?)
    }

    pub fn forget_unused(&self) {
        let is_unused = |_: &_, latest: &mut Arc<Mutex<Option<Latest>>>| {
            let is_old = |latest: &Latest| latest.used.elapsed() > KEEP;
            Arc::strong_count(latest) == 1 && latest.lock().as_ref().is_none_or(is_old)
        };
        let unused: Vec<_> = self.0.lock().extract_if(is_unused).collect();
        drop(unused);
    }
}
