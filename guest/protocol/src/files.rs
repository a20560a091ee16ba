//! Init's `files` commands. A call's arguments are text, and a file's name is any bytes.

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

use crate::INIT;

/// Stands in for `files` when the words after it are percent-encoded. It needs version 3.
pub const ESCAPED_FILES: &str = "files-escaped";
/// The most entries that `files entries` gives of one folder.
pub const MAX_ENTRIES: usize = 250_000;

/// Which of a folder's files take part in a copy or a comparison.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    /// What to leave out, each as a line of a `.gitignore` at the top of the folder.
    pub exclude: Vec<String>,
    /// Also leave out what the `.gitignore` files in the folder and below it say.
    pub gitignore: bool,
    /// Where a copy arrives, delete what it lacks, but for what is left out.
    pub mirror: bool,
}

impl Selection {
    /// What ends a `files` command. The default has no words, and so suits an init of any version.
    pub fn to_words(&self) -> Vec<String> {
        let exclude = self.exclude.iter().map(|pattern| alloc::format!("exclude={pattern}"));
        let gitignore = self.gitignore.then(|| "gitignore".into());
        let mirror = self.mirror.then(|| "mirror".into());
        exclude.chain(gitignore).chain(mirror).collect()
    }

    /// The reverse of [`Self::to_words`].
    pub fn from_words(words: &[Vec<u8>]) -> Option<Self> {
        let mut selection = Self::default();
        for word in words {
            match str::from_utf8(word).ok()? {
                "gitignore" => selection.gitignore = true,
                "mirror" => selection.mirror = true,
                word => selection.exclude.push(word.strip_prefix("exclude=")?.into()),
            }
        }
        Some(selection)
    }
}

/// What `files stat` prints, [packed](crate::pack). `files entries` prints a `Vec` of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEntry {
    /// The last part of its path.
    #[serde(with = "serde_bytes")]
    pub name: Vec<u8>,
    /// Its `st_mode`, which has its kind too.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// In bytes.
    pub size: u64,
    /// When it was last written, in milliseconds since 1970.
    pub modified_ms: i64,
    /// Where it leads, if it is a symbolic link.
    #[serde(with = "serde_bytes")]
    pub target: Option<Vec<u8>>,
}

/// The `argv` of the `files` command with these words.
pub fn files_command(words: &[&[u8]]) -> Vec<String> {
    let plain: Result<Vec<_>, _> =
        words.iter().map(|word| String::from_utf8(word.to_vec())).collect();
    let escape = |word: &&[u8]| percent_encode(word, NON_ALPHANUMERIC).to_string();
    let (command, words) = match plain {
        Ok(plain) => ("files", plain),
        Err(_) => (ESCAPED_FILES, words.iter().map(escape).collect()),
    };
    [INIT.into(), command.into()].into_iter().chain(words).collect()
}

/// The bytes of a word that follows [`ESCAPED_FILES`].
pub fn unescape(word: &str) -> Vec<u8> {
    percent_decode_str(word).collect()
}
