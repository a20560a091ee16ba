//! Describing files as E2B does.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::Timestamp;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};
use serde_json::{Value, json};

/// A file's metadata is its extended attributes that start with this.
const NAMESPACE: &str = "user.e2b.";
/// Linux's limit on one attribute, and on the list of them.
const MAX_ATTRIBUTE: usize = 64 << 10;

pub type FileMetadata = BTreeMap<String, String>;

/// Knows the names of owners, so that a listing reads those once.
pub struct Describer {
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
}

impl Describer {
    pub fn new() -> Self {
        Self { users: coppice_accounts::user_names(), groups: coppice_accounts::group_names() }
    }

    /// A link has the type and the mode of its target, if that is there.
    pub fn describe(&self, path: &Path) -> io::Result<Value> {
        let own = path.symlink_metadata()?;
        let followed = if own.is_symlink() { path.metadata().ok() } else { None };
        let shown = followed.as_ref().unwrap_or(&own);
        let name = |names: &HashMap<u32, String>, id: u32| {
            names.get(&id).cloned().unwrap_or_else(|| id.to_string())
        };
        let mut entry = json!({
            "name": path.file_name().unwrap_or(path.as_os_str()).to_string_lossy(),
            "path": path.to_string_lossy(),
            "type": kind(shown).0,
            "size": own.len(),
            "mode": shown.mode() & 0o777,
            "permissions": permissions(&own),
            "owner": name(&self.users, own.uid()),
            "group": name(&self.groups, own.gid()),
            "modifiedTime": Timestamp::try_from(own.modified()?).unwrap_or_default().to_string(),
            "metadata": metadata(path),
        });
        if own.is_symlink() {
            let target = fs::canonicalize(path).or_else(|_| path.read_link())?;
            entry["symlinkTarget"] = target.to_string_lossy().into();
            entry["isSymlink"] = true.into();
        }
        Ok(entry)
    }
}

fn kind(file: &Metadata) -> (&'static str, char) {
    match (file.is_dir(), file.is_symlink()) {
        (true, _) => ("FILE_TYPE_DIRECTORY", 'd'),
        (_, true) => ("FILE_TYPE_SYMLINK", 'L'),
        _ => ("FILE_TYPE_FILE", '-'),
    }
}

fn permissions(file: &Metadata) -> String {
    let shown =
        |(at, letter): (usize, char)| if file.mode() & (0o400 >> at) == 0 { '-' } else { letter };
    [kind(file).1].into_iter().chain("rwxrwxrwx".char_indices().map(shown)).collect()
}

/// Empty on a file system that has no extended attributes.
fn metadata(path: &Path) -> FileMetadata {
    let mut list = Vec::with_capacity(MAX_ATTRIBUTE);
    let _ = listxattr(path, spare_capacity(&mut list));
    let read = |name: &str| {
        let key = name.strip_prefix(NAMESPACE)?;
        let mut value = Vec::with_capacity(MAX_ATTRIBUTE);
        getxattr(path, name, spare_capacity(&mut value)).ok()?;
        Some((key.into(), String::from_utf8_lossy(&value).into()))
    };
    String::from_utf8_lossy(&list).split('\0').filter_map(read).collect()
}

pub fn replace_metadata(path: &Path, new: &FileMetadata) -> io::Result<()> {
    for key in metadata(path).keys() {
        removexattr(path, format!("{NAMESPACE}{key}"))?;
    }
    for (key, value) in new {
        setxattr(path, format!("{NAMESPACE}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}
