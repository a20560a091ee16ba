//! What builds keep for later ones: a snapshot after each step, and the folders of cache mounts.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};
use coppice_api::{CheckpointRequest, SnapshotId, routes};
use coppice_client::{Client, folders};

use crate::image::guest::Guest;
use crate::output::{notice, with_progress};

/// Its value is the key of the snapshot's step.
const LABEL: &str = "coppice-build-step";
const KEPT_FOR_MS: u64 = 7 * 24 * 3600 * 1000;

/// Snapshots, by their steps' keys.
#[derive(Default)]
pub struct Cache(HashMap<String, SnapshotId>);

impl Cache {
    /// Of two for one key, the newer.
    pub fn of(client: &mut Client) -> Result<Self> {
        list(client).map(|all| Self(all.into_iter().collect()))
    }

    pub fn find(&self, key: &str) -> Option<SnapshotId> {
        self.0.get(key).copied()
    }

    pub fn forget(&mut self, key: &str) {
        self.0.remove(key);
    }

    /// A build goes on without it, as when the store is full.
    pub fn keep(&mut self, key: &str, guest: &mut Guest) {
        let request = CheckpointRequest {
            name: Some(format!("step-{key:.12}")),
            labels: Some([(LABEL.into(), key.into())].into()),
            ttl_ms: Some(KEPT_FOR_MS),
            ..CheckpointRequest::default()
        };
        match with_progress("caching the step", || guest.checkpoint(&request)) {
            Ok(snapshot) => drop(self.0.insert(key.into(), snapshot)),
            Err(error) => notice(format_args!("this step is not cached: {error:#}")),
        }
    }
}

/// Where the cache mounts' archives are.
pub fn mounts_folder() -> Result<PathBuf> {
    Ok(folders::home()?.join("cache-mounts"))
}

/// With no monitor there are no snapshots.
pub fn clear(client: Option<&mut Client>) -> Result<()> {
    if let Some(client) = client {
        for (_, snapshot) in list(client)?.iter().rev() {
            client.call(routes::DELETE_SNAPSHOT.at([&snapshot.to_string()]), &())?;
        }
    }
    match fs::remove_dir_all(mounts_folder()?) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.context("cannot remove the cache mounts"),
    }
}

/// Oldest first.
fn list(client: &mut Client) -> Result<Vec<(String, SnapshotId)>> {
    let mut all = client.call(routes::LIST_SNAPSHOTS.at([]), &())?.snapshots;
    all.sort_by_key(|snapshot| snapshot.expires_in_ms);
    Ok(all.into_iter().filter_map(|mut it| Some((it.labels.remove(LABEL)?, it.id))).collect())
}
