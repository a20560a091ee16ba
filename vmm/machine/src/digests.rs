//! The digests of disk images. Hashing one takes seconds, so each is kept in a file too.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_snapshot::Base;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use coppice_api::Result;

/// The digests that are known.
pub struct Digests {
    folder: PathBuf,
    /// By the path and version of each file seen. Whoever hashes a file holds its inner lock.
    known: Mutex<HashMap<String, Arc<Mutex<Option<String>>>>>,
}

/// Whether the text has the form of a digest.
pub fn is_digest(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl Digests {
    /// Keeps them in this folder.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, known: Mutex::default() }
    }

    /// The digest of a drive's file, which from then on outlasts a `touch`.
    pub fn of(&self, base: &Base) -> Result<String> {
        if let Some(digest) = base.known_digest() {
            return Ok(digest);
        }
        let digest = self.look_up(base)?;
        base.check()?;
        base.remember_digest(digest.clone());
        Ok(digest)
    }

    fn look_up(&self, base: &Base) -> Result<String> {
        let Some(version) = base.version() else { return Ok(base.digest()?) };
        let path = std::path::absolute(base.path()).unwrap_or_else(|_| base.path().into());
        let key = format!("{:x}", Sha256::digest(format!("{path:?} {version}")));
        let file = self.folder.join(format!("{key}.digest"));
        let entry = self.known.lock().entry(key).or_default().clone();
        let mut entry = entry.lock();
        let stored = || fs::read_to_string(&file).ok().filter(|text| is_digest(text));
        if let Some(digest) = entry.clone().or_else(stored) {
            return Ok(digest);
        }
        let digest = base.digest()?;
        base.check()?;
        // The next process can do without it.
        let _ = self.keep(&digest, &file);
        Ok(entry.insert(digest).clone())
    }

    fn keep(&self, digest: &str, path: &Path) -> io::Result<()> {
        let read_only = Permissions::from_mode(0o444);
        let mut file = tempfile::Builder::new().permissions(read_only).tempfile_in(&self.folder)?;
        file.write_all(digest.as_bytes())?;
        Ok(file.persist(path).map(drop)?)
    }
}
