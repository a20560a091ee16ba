//! A guest's files: what there is, and what differs between two states.

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_protocol::FileEntry;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What is at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A socket, a pipe or a device.
    Other,
}

/// A description of a file, a folder or a link.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FileInfo {
    /// The last part of its path.
    pub name: String,
    /// The same in base64, if it is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name_base64: Option<String>,
    /// What it is.
    pub kind: FileKind,
    /// In bytes.
    pub size: u64,
    /// Its permissions, such as 420 for the octal 644.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was last written, in milliseconds since 1970.
    pub modified_ms: i64,
    /// Where a link leads.
    pub target: Option<String>,
}

impl From<FileEntry> for FileInfo {
    fn from(FileEntry { name, mode, uid, gid, size, modified_ms, target }: FileEntry) -> Self {
        let kind = match mode & libc::S_IFMT {
            libc::S_IFREG => FileKind::File,
            libc::S_IFDIR => FileKind::Folder,
            libc::S_IFLNK => FileKind::Link,
            _ => FileKind::Other,
        };
        let (name, name_base64) = as_text(name);
        let target = target.map(|target| as_text(target).0);
        Self { name, name_base64, kind, size, mode: mode & 0o7777, uid, gid, modified_ms, target }
    }
}

/// What a folder holds.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Files {
    /// By name.
    pub files: Vec<FileInfo>,
}

/// Two states to compare. Each is a snapshot, or else a sandbox as it is now, by id or name.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiffRequest {
    /// The older. If the newer is a sandbox, by default where its rollback would go.
    pub from: Option<String>,
    /// The newer.
    pub to: String,
    /// The folder to compare: absolute, or relative to where a call starts. By default /.
    pub path: Option<String>,
    /// What to leave out, each as a line of a .gitignore in that folder.
    pub exclude: Option<Vec<String>>,
    /// Leave out what its .gitignore files say. By default only a patch does, and it never has a .git.
    pub gitignore: Option<bool>,
}

/// What has become of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    /// Only the newer state has it.
    Added,
    /// Only the older has.
    Deleted,
    /// Its contents, kind, mode or owner differ.
    Modified,
}

impl ChangeKind {
    /// As git has it.
    pub fn letter(self) -> char {
        match self {
            Self::Added => 'A',
            Self::Deleted => 'D',
            Self::Modified => 'M',
        }
    }
}

/// A path that differs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    /// How.
    pub change: ChangeKind,
    /// From the guest's root.
    pub path: String,
    /// The same in base64, if it is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_base64: Option<String>,
}

impl Change {
    /// For a path of any bytes.
    pub fn new(change: ChangeKind, path: Vec<u8>) -> Self {
        let (path, path_base64) = as_text(path);
        Self { change, path, path_base64 }
    }
}

/// What differs between two states.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Diff {
    /// By path.
    pub changes: Vec<Change>,
}

/// The bytes as text, and in base64 if that has lost some.
fn as_text(bytes: Vec<u8>) -> (String, Option<String>) {
    match String::from_utf8(bytes) {
        Ok(text) => (text, None),
        Err(error) => {
            let bytes = error.as_bytes();
            (String::from_utf8_lossy(bytes).into(), Some(BASE64_STANDARD.encode(bytes)))
        }
    }
}
