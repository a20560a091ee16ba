//! The user's files before and after a copy, so that the model learns what it has changed there.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use coppice_archive::{Filter, open_regular};
use coppice_protocol::Selection;

/// A hash of each file and link, by its path. What cannot be read has none.
pub struct Survey {
    root: PathBuf,
    files: BTreeMap<PathBuf, Option<u64>>,
}

impl Survey {
    /// Of a file, or of all in a folder that the selection does not leave out.
    pub fn of(root: &Path, selection: &Selection) -> Self {
        let mut filter = Filter::new(root, selection);
        let mut files = BTreeMap::new();
        let mut pending = vec![(root.to_owned(), PathBuf::new())];
        while let Some((place, path)) = pending.pop() {
            let Ok(metadata) = place.symlink_metadata() else { continue };
            if place != root && filter.leaves_out(&path, metadata.is_dir()) {
                continue;
            }
            if metadata.is_dir() {
                let entries = fs::read_dir(place).into_iter().flatten().flatten();
                pending.extend(entries.map(|entry| (entry.path(), path.join(entry.file_name()))));
            } else {
                files.insert(path, hash(&place, &metadata).ok());
            }
        }
        Self { root: root.into(), files }
    }

    /// A line for each file that differs. `root` is what to call the top.
    pub fn changes_since(&self, earlier: &Self, root: &Path) -> Vec<String> {
        let present = self.files.iter().filter_map(|(path, hash)| match earlier.files.get(path) {
            None => Some(("added", path)),
            Some(old) => (old != hash).then_some(("modified", path)),
        });
        // One that a new `.gitignore` hides is still there.
        let is_gone = |path: &&PathBuf| {
            !self.files.contains_key(*path) && self.root.join(path).symlink_metadata().is_err()
        };
        let deleted = earlier.files.keys().filter(is_gone);
        let line = |(change, path): (&str, &PathBuf)| {
            format!("{change} {:?}", root.join(path).components().as_path())
        };
        present.chain(deleted.map(|path| ("deleted", path))).map(line).collect()
    }
}

fn hash(path: &Path, metadata: &Metadata) -> io::Result<u64> {
    let mut hasher = DefaultHasher::new();
    (metadata.mode() & 0o100).hash(&mut hasher);
    if metadata.is_symlink() {
        fs::read_link(path)?.hash(&mut hasher);
    } else {
        let mut file = open_regular(path)?;
        let mut block = Vec::new();
        while (&mut file).take(64 << 10).read_to_end(&mut block)? > 0 {
            hasher.write(&block);
            block.clear();
        }
    }
    Ok(hasher.finish())
}
