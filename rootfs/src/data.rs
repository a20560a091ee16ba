//! Disks of data: an empty one for a volume, and one with a folder of the host.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use walkdir::WalkDir;

use crate::blob::{Blob, Digest};
use crate::ext4::{self, Blocks, Purpose};
use crate::member::{Attributes, Special};
use crate::tree::{Body, Node, ROOT, Tree};

/// Each takes about half a KiB of memory while its disk is made.
const MAX_ENTRIES: usize = 2_000_000;

/// Fills an empty file with a file system of at least `bytes`, in whose root anyone may write.
pub fn write_empty_disk(disk: &File, bytes: u64) -> Result<()> {
    let tree = Tree::with_root(Attributes { mode: 0o777, ..Attributes::default() });
    let key = Blob::of(&bytes.to_le_bytes()).digest;
    ext4::write(tree, Blocks::new(disk, bytes), &key, Purpose::Volume { bytes })
}

/// What a folder holds, at any depth, without sockets and devices. No link in it is followed.
pub struct Listing {
    /// The folder comes first, and each one in it before what that holds.
    entries: Vec<Entry>,
}

struct Entry {
    path: PathBuf,
    depth: usize,
    metadata: Metadata,
}

impl Listing {
    /// Looks through the folder, and reads no file.
    pub fn of(folder: &Path) -> Result<Self> {
        let folder = folder.canonicalize()?;
        ensure!(folder.is_dir(), "it is not a folder");
        let mut entries = Vec::new();
        for found in WalkDir::new(folder).sort_by_file_name() {
            let found = found?;
            let kind = found.file_type();
            if kind.is_file() || kind.is_dir() || kind.is_symlink() || kind.is_fifo() {
                ensure!(entries.len() < MAX_ENTRIES, "it holds over {MAX_ENTRIES} files");
                let metadata = found.metadata()?;
                entries.push(Entry { depth: found.depth(), path: found.into_path(), metadata });
            }
        }
        Ok(Self { entries })
    }

    /// It changes whenever anything in the folder does, even if that one's time is set back.
    pub fn key(&self) -> Result<Digest> {
        let describe = |to: &mut dyn std::io::Write| {
            for Entry { path, metadata, .. } in &self.entries {
                let file = (metadata.dev(), metadata.ino(), metadata.len());
                let times = (metadata.modified().ok(), metadata.ctime(), metadata.ctime_nsec());
                writeln!(to, "{path:?} {file:?} {times:?}")?;
            }
            Ok(())
        };
        Ok(Blob::write(std::io::sink(), describe)?.digest)
    }

    /// Fills an empty file with a disk that has all of it, unless that takes over `limit` bytes.
    pub fn write_disk(&self, disk: &File, limit: u64) -> Result<()> {
        let (root, entries) = self.entries.split_first().context("it has gone")?;
        let files = entries.iter().map(|entry| &entry.metadata);
        let mib = files.map(|file| file.blocks() / file.nlink().max(1)).sum::<u64>() >> 11;
        ensure!(mib <= limit >> 20, "it holds {mib} MiB, and there is room for {}", limit >> 20);
        let mut blocks = Blocks::new(disk, limit);
        let mut tree = Tree::with_root(root.attributes());
        let mut folders = vec![ROOT];
        let mut linked = HashMap::new();
        for entry in entries {
            let Entry { path, depth, metadata } = entry;
            let has_other_names = metadata.is_file() && metadata.nlink() > 1;
            let inode = has_other_names.then(|| (metadata.dev(), metadata.ino()));
            let node = match inode.and_then(|inode| linked.get(&inode)) {
                Some(&node) => node,
                None => {
                    let body = entry.read(&mut blocks).with_context(|| format!("{path:?}"))?;
                    tree.add(Node { attributes: entry.attributes(), body })?
                }
            };
            linked.extend(inode.map(|inode| (inode, node)));
            folders.truncate(*depth);
            let folder = folders.last().copied().unwrap_or(ROOT);
            tree.name(folder, path.file_name().unwrap_or_default().as_bytes(), node)?;
            folders.push(node);
        }
        // Folders that are alike come out as the same bytes, which a store keeps once.
        ext4::write(tree, blocks, &Blob::of(b"mount").digest, Purpose::Mount)
    }
}

impl Entry {
    fn attributes(&self) -> Attributes {
        let metadata = &self.metadata;
        let modified = metadata.modified().ok();
        let modified = modified.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Attributes {
            mode: (metadata.mode() & 0o7777) as u16,
            uid: metadata.uid(),
            gid: metadata.gid(),
            modified: modified.unwrap_or(Duration::ZERO),
            ..Attributes::default()
        }
    }

    fn read(&self, blocks: &mut Blocks) -> Result<Body> {
        let kind = self.metadata.file_type();
        if kind.is_dir() {
            return Ok(Body::Folder(Default::default()));
        } else if kind.is_symlink() {
            return Ok(Body::Symlink(self.path.read_link()?.into_os_string().into_vec()));
        } else if kind.is_fifo() {
            return Ok(Body::Special(Special::Pipe));
        }
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let mut file = File::from(rustix::fs::open(&self.path, flags, Mode::empty())?);
        // Or whoever can write in the folder could swap in a link to what only we can read.
        let opened = file.metadata()?;
        let is_same = (opened.dev(), opened.ino()) == (self.metadata.dev(), self.metadata.ino());
        ensure!(is_same, "it was replaced while the folder was read");
        let size = opened.len();
        let extents = blocks.store(size, std::slice::from_ref(&(0..size)), &mut file)?;
        Ok(Body::File { size, extents })
    }
}
