//! From a file or folder to a stream.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_protocol::Selection;
use rustix::fs::OFlags;
use tar::{Builder, Header};

use crate::Filter;

/// The kernel's own files claim no size, or a page. Any that takes no room and claims at most this
/// is read before its size is written.
const DOUBTFUL_SIZE: u64 = 64 << 10;
const LONGEST_UNSIZED: u64 = 128 << 20;

/// Writes `source` and what is selected below it, under its own name, or as `root` if it has none.
/// Only `source` itself is followed if it is a link. Sockets, pipes and devices in a folder are left out.
pub fn pack(source: &Path, selection: &Selection, out: impl Write) -> Result<()> {
    let reading = |path: &Path| format!("cannot read {path:?}");
    let top = fs::metadata(source).with_context(|| reading(source))?;
    ensure!(top.is_file() || top.is_dir(), "{source:?} is neither a file nor a folder");
    let name = PathBuf::from(source.file_name().unwrap_or("root".as_ref()));
    let mut archive = Builder::new(BufWriter::with_capacity(64 << 10, out));
    let mut filter = Filter::new(source, selection);
    let mut folders = Vec::new();
    let mut entry = (source.to_owned(), name, top);
    loop {
        let (path, name, metadata) = entry;
        append(&mut archive, &path, &name, &metadata)
            .with_context(|| format!("cannot copy {path:?}"))?;
        if metadata.is_dir() {
            folders.push((fs::read_dir(&path).with_context(|| reading(&path))?, name));
        }
        entry = loop {
            let Some((listing, name)) = folders.last_mut() else {
                return Ok(archive.into_inner()?.flush()?);
            };
            let Some(next) = listing.next().transpose().with_context(|| reading(name))? else {
                folders.pop();
                continue;
            };
            let name = name.join(next.file_name());
            let kind = next.file_type().with_context(|| reading(&next.path()))?;
            if !filter.leaves_out(&name.iter().skip(1).collect::<PathBuf>(), kind.is_dir()) {
                break (next.path(), name, next.metadata().with_context(|| reading(&next.path()))?);
            }
        };
    }
}

pub fn append(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    metadata: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    header.set_mode(metadata.mode() & 0o7777);
    if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())
    } else if metadata.is_symlink() {
        let target = fs::read_link(path)?;
        // The builder would tidy a target that fits in the header, and so change it.
        match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
            Ok(()) => archive.append_data(&mut header, name, io::empty()),
            Err(_) => archive.append_link(&mut header, name, target),
        }
    } else if metadata.is_file() && metadata.blocks() == 0 && metadata.len() <= DOUBTFUL_SIZE {
        let contents = read_unsized(path)?;
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, name, contents.as_slice())
    } else if metadata.is_file() {
        let mut contents = File::open(path)?.take(metadata.len());
        archive.append_data(&mut header, name, &mut contents)?;
        match contents.limit() {
            0 => Ok(()),
            _ => Err(io::Error::other("it shrank while it was read")),
        }
    } else {
        Ok(())
    }
}

fn read_unsized(path: &Path) -> io::Result<Vec<u8>> {
    // One such as the kernel's log could keep a reader waiting for ever.
    let file = File::options()
        .read(true)
        .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
        .open(path)?;
    let mut contents = Vec::new();
    if file.take(LONGEST_UNSIZED + 1).read_to_end(&mut contents)? as u64 > LONGEST_UNSIZED {
        return Err(io::Error::other("it reports no size, and holds over 128 MiB"));
    }
    Ok(contents)
}
