//! What the registry has, or may have, under one tenant's tags of this node.
//!
//! An entry is written before the registry is, so after any crash it errs on the safe side.

use std::collections::HashMap;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::files::Folder;

pub struct Ledger {
    folder: Folder,
    /// By tag.
    entries: Mutex<HashMap<String, Entry>>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// There may be a manifest, which may claim to be current.
    Unsure,
    /// There is one, and it is current.
    Current,
    /// There is one, which says that its sandbox may have gone on.
    Stale,
}

impl Ledger {
    pub fn open(folder: Folder) -> Result<Self> {
        let entries = folder.read_all()?.into_iter().collect::<HashMap<_, _>>().into();
        Ok(Self { folder, entries })
    }

    pub fn get(&self, tag: &str) -> Option<Entry> {
        self.entries.lock().get(tag).copied()
    }

    pub fn tags(&self) -> Vec<String> {
        self.entries.lock().keys().cloned().collect()
    }

    /// Has `change` make the registry as `entry` says, or with `None` take the tag away.
    pub fn record<T>(
        &self,
        tag: &str,
        entry: Option<Entry>,
        change: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.get(tag) != Some(Entry::Unsure) {
            self.folder.write(tag, &Entry::Unsure)?;
            self.entries.lock().insert(tag.into(), Entry::Unsure);
        }
        let outcome = change()?;
        match entry {
            Some(entry) => {
                self.folder.write(tag, &entry)?;
                self.entries.lock().insert(tag.into(), entry);
            }
            None => {
                self.folder.remove(tag)?;
                self.entries.lock().remove(tag);
            }
        }
        Ok(outcome)
    }
}
