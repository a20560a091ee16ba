//! Which of a folder's files are left out, by git's rules.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use coppice_protocol::Selection;
use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};

use crate::read_regular;

pub const GIT: &str = ".git";
const LONGEST_GITIGNORE: u64 = 4 << 20;

/// Judges paths in any order, and fastest in that of a walk.
pub struct Filter {
    root: PathBuf,
    excludes: Vec<Pattern>,
    gitignore: bool,
    /// The root, and the folders on the way to the last path.
    levels: Vec<Level>,
}

struct Level {
    /// From the root.
    folder: PathBuf,
    patterns: Vec<Pattern>,
    is_left_out: bool,
}

impl Filter {
    /// For the files below `root`.
    pub fn new(root: &Path, selection: &Selection) -> Self {
        let exclude = |pattern: &String| match pattern.strip_prefix("./") {
            Some(path) => parse(format!("/{path}").as_bytes()),
            None => parse(pattern.as_bytes()),
        };
        let mut filter = Self {
            root: root.into(),
            excludes: selection.exclude.iter().flat_map(exclude).collect(),
            gitignore: selection.gitignore,
            levels: Vec::new(),
        };
        filter.enter(PathBuf::new(), false);
        filter
    }

    /// Whether this path from the root is left out, by itself or with a folder above it.
    pub fn leaves_out(&mut self, path: &Path, is_folder: bool) -> bool {
        let Some(parent) = path.parent() else { return false };
        self.levels.retain(|level| parent.starts_with(&level.folder));
        for name in parent.iter().skip(self.levels.len() - 1) {
            let folder = self.levels[self.levels.len() - 1].folder.join(name);
            let is_left_out = self.judge(&folder, true);
            self.enter(folder, is_left_out);
        }
        self.judge(path, is_folder)
    }

    fn enter(&mut self, folder: PathBuf, is_left_out: bool) {
        let file = self.root.join(&folder).join(".gitignore");
        let text = (self.gitignore && !is_left_out).then(|| read_regular(&file, LONGEST_GITIGNORE));
        let patterns = parse(&text.and_then(Result::ok).unwrap_or_default());
        self.levels.push(Level { folder, patterns, is_left_out });
    }

    /// For an entry of the last level.
    fn judge(&self, path: &Path, is_folder: bool) -> bool {
        if self.levels.last().is_some_and(|level| level.is_left_out) {
            return true;
        }
        let by_gitignore = || {
            // A line such as `logs` or `*.pack` is not about the repository's own files.
            let levels = self.levels.iter().filter(|_| path.iter().all(|name| name != GIT));
            levels.rev().find_map(|level| {
                verdict(&level.patterns, path.strip_prefix(&level.folder).ok()?, is_folder)
            })
        };
        verdict(&self.excludes, path, is_folder).or_else(by_gitignore).unwrap_or(false)
    }
}

fn parse(text: &[u8]) -> Vec<Pattern> {
    gix_ignore::parse(text, false).map(|(pattern, ..)| pattern).collect()
}

/// The last pattern that matches says whether the path is left out.
fn verdict(patterns: &[Pattern], path: &Path, is_folder: bool) -> Option<bool> {
    let path = path.as_os_str().as_bytes();
    let name_start = path.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
    let matches = |pattern: &&Pattern| {
        let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
        let is_folder = Some(is_folder);
        pattern.matches_repo_relative_path(
            path.into(),
            name_start,
            is_folder,
            Case::Sensitive,
            mode,
        )
    };
    patterns.iter().rfind(matches).map(|pattern| !pattern.is_negative())
}
