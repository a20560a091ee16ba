//! Deleting what an archive lacks, from where it is unpacked.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_protocol::Selection;

use crate::filter::{Filter, GIT};

/// Its paths are from its root. It spares what the selection leaves out, and every `.git`.
pub struct Mirror {
    root: PathBuf,
    selection: Selection,
    /// The archive's entries so far, and the folders above them.
    arrived: HashSet<PathBuf>,
}

impl Mirror {
    pub fn new(root: PathBuf, selection: &Selection) -> Self {
        Self { root, selection: selection.clone(), arrived: HashSet::new() }
    }

    /// Notes an entry, and clears its way: of a file where it needs a folder, and the reverse.
    pub fn admit(&mut self, path: &Path, is_folder: bool) -> Result<()> {
        let mut step = PathBuf::new();
        for name in path {
            step.push(name);
            // This has made each step above it a real folder, so no link is followed.
            let found = self.root.join(&step).symlink_metadata();
            let needs_folder = is_folder || step != path;
            if let Some(found) = found.ok().filter(|found| found.is_dir() != needs_folder) {
                self.delete(&step, found.is_dir(), &mut self.filter())?;
                let is_clear = self.root.join(&step).symlink_metadata().is_err();
                anyhow::ensure!(
                    is_clear,
                    "{step:?} is in its way, and is not for a copy to delete"
                );
            }
            self.arrived.insert(step.clone());
        }
        Ok(())
    }

    pub fn delete_the_rest(&self) -> Result<()> {
        if self.root.is_dir() { self.sweep(Path::new(""), &mut self.filter()) } else { Ok(()) }
    }

    fn filter(&self) -> Filter {
        Filter::new(&self.root, &self.selection)
    }

    fn sweep(&self, folder: &Path, filter: &mut Filter) -> Result<()> {
        let place = self.root.join(folder);
        let entries = fs::read_dir(&place).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        for entry in entries.with_context(|| format!("cannot read {place:?}"))? {
            let path = folder.join(entry.file_name());
            let is_folder = entry.file_type()?.is_dir();
            if !self.arrived.contains(&path) {
                self.delete(&path, is_folder, filter)?;
            } else if is_folder && !path.ends_with(GIT) {
                self.sweep(&path, filter)?;
            }
        }
        Ok(())
    }

    fn delete(&self, path: &Path, is_folder: bool, filter: &mut Filter) -> Result<()> {
        if path.ends_with(GIT) || filter.leaves_out(path, is_folder) {
            return Ok(());
        }
        let place = self.root.join(path);
        let deleted = if is_folder {
            self.sweep(path, filter)?;
            fs::remove_dir(&place)
        } else {
            fs::remove_file(&place)
        };
        match deleted {
            // Something in it is spared.
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
            deleted => deleted.with_context(|| format!("cannot delete {place:?}")),
        }
    }
}
