//! The node's own small files, which survive power loss.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_registry::Staged;
use serde::Serialize;
use serde::de::DeserializeOwned;

const OLD: Duration = Duration::from_secs(7 * 24 * 3600);

/// A folder of JSON files. Their names are ours, and never a user's.
pub struct Folder(PathBuf);

impl Folder {
    pub fn open(path: PathBuf) -> Result<Self> {
        let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
        let mut parents = path.ancestors().skip(1).take(missing);
        let sync = |folder| File::open(folder)?.sync_all();
        let made = fs::create_dir_all(&path).and_then(|()| parents.try_for_each(sync));
        made.with_context(|| format!("cannot create {path:?}"))?;
        Ok(Self(path))
    }

    pub fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let path = self.0.join(name);
        let write = || {
            let mut staged = Staged::new(&self.0)?;
            staged.file.write_all(&serde_json::to_vec(value)?)?;
            staged.publish(&path)
        };
        tokio::task::block_in_place(write).with_context(|| format!("cannot write {path:?}"))
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.0.join(name);
        let value = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            json => json.and_then(|json| Ok(serde_json::from_slice(&json)?)),
        };
        value.with_context(|| format!("cannot read {path:?}"))
    }

    pub fn read_all<T: DeserializeOwned>(&self) -> Result<Vec<(String, T)>> {
        let read = |name: String| Some(self.read(&name).transpose()?.map(|value| (name, value)));
        names_in(&self.0)?.into_iter().filter_map(read).collect()
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.0.join(name);
        let remove = || match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| File::open(&self.0)?.sync_all()),
        };
        tokio::task::block_in_place(remove).with_context(|| format!("cannot remove {path:?}"))
    }

    /// Removes those that are over a week old.
    pub fn remove_old(&self) -> Result<()> {
        for path in names_in(&self.0)?.into_iter().map(|name| self.0.join(name)) {
            if path.metadata()?.modified()?.elapsed().is_ok_and(|age| age > OLD) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

/// But for hidden ones. A folder that is not there has none.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>),
    };
    let entries = entries.with_context(|| format!("cannot list {folder:?}"))?;
    let names = entries.into_iter().filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter(|name| !name.starts_with('.')).collect())
}
