//! The archives that a tenant's builds copy from, each under the hash that its client gave it.
//!
//! Nothing on the host looks inside one. Those that were used longest ago make room for new ones.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use coppice_api::{ErrorKind, Result, bad_request, host};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::task::block_in_place;

/// How long one may take to arrive.
pub const UPLOAD_LIMIT: Duration = Duration::from_secs(3600);
/// What the smallest counts as, which bounds their number.
const LEAST_CHARGE: u64 = 256 << 10;
/// Starts the name of one that is arriving.
const PARTIAL: &str = ".";
/// A file's time can lag the clock by a tick.
const CLOCK_SLACK: Duration = Duration::from_millis(20);
const HASH_DIGITS: usize = 64;

pub struct Uploads {
    pub folder: PathBuf,
    most_mib: u32,
    making_room: Mutex<()>,
    /// What was arriving before this is a killed gateway's.
    started: SystemTime,
}

impl Uploads {
    pub fn new(folder: PathBuf, most_mib: u32) -> Self {
        Self { folder, most_mib, making_room: Mutex::default(), started: SystemTime::now() }
    }

    pub fn create_folder(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)
    }

    /// Asking counts as a use.
    pub fn has(&self, hash: &str) -> Result<bool> {
        let file = File::open(self.path(hash)?);
        Ok(file.and_then(|file| file.set_modified(SystemTime::now())).is_ok())
    }

    /// The body must have exactly `len` bytes, as HTTP sees to.
    pub async fn receive(&self, hash: &str, len: u64, mut body: Incoming) -> Result<()> {
        let path = self.path(hash)?;
        let mut file = block_in_place(|| self.reserve(len))?;
        let copy = async {
            while let Some(frame) = body.frame().await {
                let bytes = frame.map_err(bad_request)?.into_data().unwrap_or_default();
                let written = block_in_place(|| file.as_file_mut().write_all(&bytes));
                written.map_err(host("store the upload"))?;
            }
            Ok(())
        };
        let copied: Result<Result<()>, _> = tokio::time::timeout(UPLOAD_LIMIT, copy).await;
        copied.map_err(|_| bad_request("the upload did not arrive in an hour"))??;
        block_in_place(|| file.as_file().sync_all()).map_err(host("store the upload"))?;
        file.persist(path).map(drop).map_err(|failure| host("store the upload")(failure.error))
    }

    fn path(&self, hash: &str) -> Result<PathBuf> {
        let is_hash = hash.len() == HASH_DIGITS && hash.bytes().all(|it| it.is_ascii_hexdigit());
        let wrong = || bad_request(format_args!("a hash of files has {HASH_DIGITS} hex digits"));
        is_hash.then(|| self.folder.join(hash)).ok_or_else(wrong)
    }

    /// A file that has its whole length at once, and so is counted by the next to ask.
    fn reserve(&self, len: u64) -> Result<NamedTempFile> {
        let most_mib = self.most_mib;
        let limit = format!("this tenant's uploads may come to {most_mib} MiB");
        let others = (u64::from(most_mib) << 20).checked_sub(len.max(LEAST_CHARGE));
        let others = others.ok_or_else(|| bad_request(&limit))?;
        let _alone = self.making_room.lock();
        if !self.shrink_to(others).map_err(host("make room for the upload"))? {
            return Err(ErrorKind::OverBudget.because(limit + ", and others are arriving"));
        }
        // Only the kind, since the error has the path in it.
        let file = NamedTempFile::with_prefix_in(PARTIAL, &self.folder);
        let file = file.map_err(|error| host("store the upload")(error.kind().to_string()))?;
        file.as_file().set_len(len).map_err(host("store the upload"))?;
        Ok(file)
    }

    /// Returns whether it could.
    fn shrink_to(&self, most: u64) -> io::Result<bool> {
        self.create_folder()?;
        let mut total = 0;
        let mut removable = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            // One that was arriving may have been given up just now.
            let Ok(facts) = entry.metadata() else { continue };
            let charge = facts.len().max(LEAST_CHARGE);
            let used = facts.modified()?;
            let is_arriving = entry.file_name().to_string_lossy().starts_with(PARTIAL)
                && used + CLOCK_SLACK >= self.started;
            total += charge;
            removable.extend((!is_arriving).then(|| (used, entry.path(), charge)));
        }
        if total - removable.iter().map(|(_, _, charge)| charge).sum::<u64>() > most {
            return Ok(false);
        }
        removable.sort();
        for (_, path, charge) in removable {
            if total <= most {
                break;
            }
            fs::remove_file(path)?;
            total -= charge;
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_uploads_make_room_and_those_that_are_arriving_count() {
        let home = tempfile::tempdir().unwrap();
        let uploads = Uploads::new(home.path().join("acme"), 2);
        let [old, new] = ["a", "b"].map(|digit| digit.repeat(HASH_DIGITS));
        for (hash, age) in [(&old, 20), (&new, 10)] {
            let file = uploads.reserve(1 << 20).unwrap().persist(uploads.path(hash).unwrap());
            file.unwrap().set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
        }
        let _arriving = uploads.reserve(1 << 20).unwrap();
        assert!(!uploads.has(&old).unwrap() && uploads.has(&new).unwrap());
        assert_eq!(uploads.reserve(2 << 20).unwrap_err().kind(), ErrorKind::OverBudget);
        assert!(uploads.has(&new).unwrap());
        std::thread::sleep(2 * CLOCK_SLACK);
        Uploads::new(uploads.folder.clone(), 2).reserve(2 << 20).unwrap();
        assert_eq!(uploads.reserve(3 << 20).unwrap_err().kind(), ErrorKind::BadRequest);
        assert!(uploads.has("../acme").is_err());
    }
}
