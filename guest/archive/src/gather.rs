//! The sources of a Dockerfile's `COPY` as an archive, from a build's context or from another stage.
//!
//! A lone file is the archive's only entry. Anything else starts with the folder `.`, and what follows
//! goes into the destination.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gix_ignore::glob::wildmatch;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use tar::{Builder, EntryType, Header};

use crate::pack::append;

/// The lines of a `.dockerignore`. Unlike git's, each starts at the top, and a `!` line can take back a
/// part of a folder that is left out.
#[derive(Default)]
pub struct Ignore(Vec<(bool, PathBuf)>);

impl Ignore {
    /// From its lines.
    pub fn new<'a>(lines: impl IntoIterator<Item = &'a str>) -> Self {
        let lines = lines.into_iter().filter(|line| !line.starts_with('#')).map(str::trim);
        let parse = |line: &str| match line.strip_prefix('!') {
            Some(kept) => (false, tidy(kept.trim().as_ref())),
            None => (true, tidy(line.as_ref())),
        };
        Self(lines.map(parse).filter(|(_, pattern)| pattern != Path::new("")).collect())
    }

    fn leaves_out(&self, path: &Path) -> bool {
        let applies = |pattern: &Path| path.ancestors().any(|part| matches(pattern, part));
        self.0.iter().rfind(|(_, pattern)| applies(pattern)).is_some_and(|(ignores, _)| *ignores)
    }

    fn may_keep_some_of(&self, folder: &Path) -> bool {
        let may_reach = |pattern: &Path| {
            let mut pairs = pattern.iter().take_while(|part| *part != "**").zip(folder);
            pairs.all(|(part, name)| matches(part.as_ref(), name.as_ref()))
        };
        self.0.iter().any(|(ignores, pattern)| !ignores && may_reach(pattern))
    }

    fn leaves_out_all_of(&self, path: &Path, is_folder: bool) -> bool {
        self.leaves_out(path) && !(is_folder && self.may_keep_some_of(path))
    }
}

/// A folder to copy from. No path and no link leads out of it.
pub struct Sources {
    root: PathBuf,
    ignore: Ignore,
}

impl Sources {
    /// What `ignore` leaves out is not there.
    pub fn new(root: &Path, ignore: Ignore) -> io::Result<Self> {
        Ok(Self { root: root.canonicalize()?, ignore })
    }

    /// The name and the real path of all that these patterns match. One with no wildcard must match.
    pub fn find(&self, patterns: &[String]) -> Result<Vec<(PathBuf, PathBuf)>> {
        let mut all = Vec::new();
        for pattern in patterns {
            let found = self.expand(&tidy(pattern.as_ref()));
            ensure!(
                has_wildcard(pattern.as_ref()) || !found.is_empty(),
                "{pattern:?} is not there, or .dockerignore leaves it out"
            );
            all.extend(found);
        }
        Ok(all)
    }

    /// Writes what was found, but for what `exclude` says of the paths below each.
    pub fn gather(
        &self,
        found: &[(PathBuf, PathBuf)],
        exclude: &Ignore,
        out: impl Write,
    ) -> Result<()> {
        let mut archive = Builder::new(BufWriter::with_capacity(64 << 10, out));
        if !matches!(found, [(_, lone)] if !lone.is_dir()) {
            archive.get_mut().write_all(&top_folder())?;
        }
        for (name, source) in found {
            let top = source.metadata()?;
            let mut linked = HashMap::new();
            let mut pending = match top.is_dir() {
                true => children(source, Path::new(""))?,
                false => vec![(source.clone(), name.clone())],
            };
            while let Some((path, name)) = pending.pop() {
                let metadata = path.symlink_metadata()?;
                let from_root = path.strip_prefix(&self.root)?;
                let is_folder = metadata.is_dir();
                if self.ignore.leaves_out_all_of(from_root, is_folder)
                    || exclude.leaves_out_all_of(&name, is_folder)
                {
                    continue;
                }
                if !self.ignore.leaves_out(from_root) && !exclude.leaves_out(&name) {
                    append_once(&mut archive, &path, &name, &metadata, &mut linked)
                        .with_context(|| format!("cannot copy {path:?}"))?;
                }
                let is_kernels = self.root == Path::new("/") && metadata.dev() != top.dev();
                if is_folder && !is_kernels {
                    pending.extend(children(&path, &name)?);
                }
            }
        }
        Ok(archive.into_inner()?.flush()?)
    }

    fn expand(&self, pattern: &Path) -> Vec<(PathBuf, PathBuf)> {
        let mut paths = vec![PathBuf::new()];
        for part in pattern.iter().map(Path::new) {
            let step = |folder: &PathBuf| {
                if !has_wildcard(part) {
                    return vec![folder.join(part)];
                }
                let entries = self.resolve(folder).and_then(|real| children(&real, folder).ok());
                let paths = entries.into_iter().flatten().rev().map(|(_, path)| path);
                let fits =
                    |path: &PathBuf| path.file_name().is_some_and(|it| matches(part, it.as_ref()));
                paths.filter(fits).collect()
            };
            paths = paths.iter().flat_map(step).collect();
        }
        let locate = |path: PathBuf| {
            Some((path.file_name().unwrap_or_default().into(), self.resolve(&path)?))
        };
        paths.into_iter().filter_map(locate).collect()
    }

    /// Follows links as if the folder were `/`.
    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let root = fs::File::open(&self.root).ok()?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let path = Path::new(".").join(path);
        let file = openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT).ok()?;
        let real = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
        let from_root = real.strip_prefix(&self.root).ok()?;
        let is_hidden =
            real != self.root && self.ignore.leaves_out_all_of(from_root, real.is_dir());
        (!is_hidden).then_some(real)
    }
}

/// A file's later names become hard links. `linked` has the first of each that may have more.
fn append_once(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    metadata: &Metadata,
    linked: &mut HashMap<(u64, u64), PathBuf>,
) -> Result<()> {
    if metadata.is_file() && metadata.nlink() > 1 {
        let first = linked.entry((metadata.dev(), metadata.ino())).or_insert_with(|| name.into());
        if first != name {
            let mut header = Header::new_gnu();
            header.set_metadata(metadata);
            header.set_entry_type(EntryType::Link);
            header.set_size(0);
            return Ok(archive.append_link(&mut header, name, first)?);
        }
    }
    Ok(append(archive, path, name, metadata)?)
}

/// The header with which an archive says that its destination is a folder.
pub fn top_folder() -> [u8; 512] {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[0] = b'.';
    header.set_entry_type(EntryType::Directory);
    header.set_size(0);
    header.set_mode(0o755);
    header.set_cksum();
    *header.as_bytes()
}

/// A relative path with no `.` or `..`, which cannot rise above its start.
pub fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => tidy.push(name),
            Component::ParentDir => drop(tidy.pop()),
            _ => {}
        }
    }
    tidy
}

/// Each with its name below `name`, and the last first.
fn children(folder: &Path, name: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.with_context(|| format!("cannot read {folder:?}"))?;
    let mut children: Vec<_> =
        entries.iter().map(|it| (it.path(), name.join(it.file_name()))).collect();
    children.sort_unstable_by(|a, b| b.cmp(a));
    Ok(children)
}

fn has_wildcard(pattern: &Path) -> bool {
    pattern.as_os_str().as_bytes().iter().any(|byte| b"*?[".contains(byte))
}

fn matches(pattern: &Path, path: &Path) -> bool {
    let [pattern, path] = [pattern, path].map(|path| path.as_os_str().as_bytes());
    !path.is_empty()
        && wildmatch(pattern.into(), path.into(), wildmatch::Mode::NO_MATCH_SLASH_LITERAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gathered(root: &Path, ignore: &str, pattern: &str) -> Result<String> {
        let sources = Sources::new(root, Ignore::new(ignore.lines()))?;
        let mut archive = Vec::new();
        sources.gather(&sources.find(&[pattern.into()])?, &Ignore::default(), &mut archive)?;
        let mut archive = tar::Archive::new(&archive[..]);
        let name = |entry: tar::Entry<_>| entry.path().unwrap().display().to_string();
        Ok(archive.entries()?.flatten().map(name).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn nothing_that_is_ignored_or_outside_is_gathered() {
        let home = tempfile::tempdir().unwrap();
        let root = &home.path().join("context");
        fs::create_dir_all(root.join("src/data")).unwrap();
        for file in ["../secret", ".env", "a.md", "src/b.md", "src/data/big", "src/data/kept"] {
            fs::write(root.join(file), "").unwrap();
        }
        std::os::unix::fs::symlink(home.path(), root.join("out")).unwrap();
        std::os::unix::fs::symlink("/.env", root.join("hidden")).unwrap();
        let ignore = "# note\r\n/.env\r\n\r\n*.md\r\n**/data/\r\n!src/data/kept\r\n";
        assert_eq!(gathered(root, ignore, ".").unwrap(), ". hidden out src src/b.md src/data/kept");
        assert_eq!(gathered(root, ignore, "s*/*.md").unwrap(), "b.md");
        assert_eq!(gathered(root, "", "hidden").unwrap(), "hidden");
        for pattern in ["../secret", "out/secret", ".env", "hidden", "src/data/big"] {
            assert!(gathered(root, ignore, pattern).is_err(), "{pattern}");
        }
    }
}
