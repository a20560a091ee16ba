//! A snapshot as two files: its memory, raw and sparse so that it can be mapped, and its state.
//!
//! `docs/formats.md` specifies the state file. Its magic, version and checksum are checked before
//! any of it is decoded.

use std::fs::{File, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::sparse::Sparse;
use crate::temporary::temporary;
use crate::{Base, Disk, Error, Memory, Page, PageNumber, ZERO_PAGE};

const MAGIC: [u8; 8] = *b"COPPICE\0";
const VERSION: u32 = 1;
/// The magic, the version, the CRC-32 of all that follows the header, and the body's length.
const HEADER: u64 = 24;
const MAX_BODY: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Body<T> {
    state: T,
    overlays: Vec<Overlay>,
}

/// The blocks written over one disk. The contents of the `stored` ones follow the body, in order.
#[derive(Serialize, Deserialize)]
struct Overlay {
    zero: Vec<PageNumber>,
    stored: Vec<PageNumber>,
}

/// Where a snapshot's two files are.
#[derive(Clone, Copy)]
pub struct Paths<'a> {
    /// The state file.
    pub state: &'a Path,
    /// The memory file.
    pub memory: &'a Path,
}

/// Writes both files, read-only and durable. Each replaces its old file whole, by rename, so a VM
/// that maps the old one is unharmed. With `since`, the memory file has only the pages that differ.
pub fn save<T: Serialize>(
    paths: Paths<'_>,
    state: &T,
    memory: &Memory,
    since: Option<&Memory>,
    disks: &[&Disk],
) -> Result<(), Error> {
    let place =
        |path: &Path| (folder(path).canonicalize().ok(), path.file_name().map(PathBuf::from));
    if place(paths.state) == place(paths.memory) {
        return Err(Error::invalid(paths.state, "the state and the memory need a file each"));
    }
    let write_memory = |file: &File| {
        file.set_len(memory.base().bytes()).map_err(Error::file("write", paths.memory))?;
        memory.write_sparse(since, &mut Sparse::new(file, paths.memory))
    };
    let write_state =
        |file: &File| write_state(file, state, disks).map_err(Error::file("write", paths.state));
    let staged = [
        (paths.memory, stage(paths.memory, write_memory)?),
        (paths.state, stage(paths.state, write_state)?),
    ];
    // Old state must never be found beside new memory, whenever we are cut off.
    match std::fs::remove_file(paths.state) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            return Err(Error::file("replace", paths.state)(error));
        }
        _ => {}
    }
    for (path, file) in staged {
        file.persist(path).map_err(Error::file("replace", path))?;
        let folder = File::open(folder(path));
        folder.and_then(|folder| folder.sync_all()).map_err(Error::file("sync", path))?;
    }
    Ok(())
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn stage(
    path: &Path,
    write: impl FnOnce(&File) -> Result<(), Error>,
) -> Result<NamedTempFile, Error> {
    if path.metadata().is_ok_and(|old| !old.is_file()) {
        return Err(Error::invalid(path, "it exists and is not a file"));
    }
    let file = temporary(folder(path)).map_err(Error::file("write", path))?;
    write(file.as_file())?;
    let sealed = file.as_file().set_permissions(Permissions::from_mode(0o400));
    sealed.and_then(|()| file.as_file().sync_all()).map_err(Error::file("write", path))?;
    Ok(file)
}

fn write_state<T: Serialize>(mut file: &File, state: &T, disks: &[&Disk]) -> io::Result<()> {
    let mut overlays = Vec::new();
    let mut blocks = Vec::<&Page>::new();
    for disk in disks {
        let is_zero = |&block: &PageNumber| disk.index.get(block) == Some(&ZERO_PAGE);
        let (zero, stored): (Vec<_>, Vec<_>) = disk.index.pages().into_iter().partition(is_zero);
        blocks.extend(stored.iter().filter_map(|&block| disk.index.get(block)));
        overlays.push(Overlay { zero, stored });
    }
    let mut body = Vec::new();
    ciborium::into_writer(&Body { state, overlays }, &mut body).map_err(io::Error::other)?;
    if body.len() as u64 > MAX_BODY {
        return Err(io::Error::other("its state is over the limit of 256 MiB"));
    }

    file.seek(SeekFrom::Start(HEADER))?;
    let mut out = BufWriter::with_capacity(1 << 20, file);
    let mut crc = crc32fast::Hasher::new();
    for bytes in [&body[..]].into_iter().chain(blocks.into_iter().map(|block| &block[..])) {
        crc.update(bytes);
        out.write_all(bytes)?;
    }
    out.flush()?;
    let version = VERSION.to_le_bytes();
    let crc = crc.finalize().to_le_bytes();
    let header = [&MAGIC[..], &version, &crc, &(body.len() as u64).to_le_bytes()].concat();
    file.write_all_at(&header, 0)
}

/// The disk writes in a state file, still to be read.
pub struct Overlays {
    path: PathBuf,
    reader: BufReader<File>,
    overlays: Vec<Overlay>,
}

/// Checks and reads a state file.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<(T, Overlays), Error> {
    let (file, bytes) = Base::open_seekable(path, false)?;
    let mut reader = BufReader::with_capacity(64 << 10, file);
    let mut magic = [0; 8];
    let mut version = [0; 4];
    let mut crc = [0; 4];
    let mut len = [0; 8];
    let fields: [&mut [u8]; 4] = [&mut magic, &mut version, &mut crc, &mut len];
    if fields.into_iter().any(|field| reader.read_exact(field).is_err()) || magic != MAGIC {
        return Err(Error::invalid(path, "it is not the state file of a Coppice snapshot"));
    }
    let version = u32::from_le_bytes(version);
    let len = u64::from_le_bytes(len);
    if version != VERSION {
        let why = format!("its format is version {version}, and this Coppice reads {VERSION}");
        return Err(Error::invalid(path, why));
    }
    if len > MAX_BODY.min(bytes.saturating_sub(HEADER))
        || checksum(&mut reader).map_err(Error::file("read", path))? != u32::from_le_bytes(crc)
    {
        return Err(Error::invalid(path, "it is damaged or cut short: its checksum is wrong"));
    }

    reader.seek(SeekFrom::Start(HEADER)).map_err(Error::file("read", path))?;
    let mut body = reader.take(len);
    let Body { state, overlays } = ciborium::from_reader(&mut body)
        .map_err(|error| Error::invalid(path, format!("its state is malformed: {error}")))?;
    if body.limit() != 0 {
        return Err(Error::invalid(path, "it is damaged: its state is shorter than it claims"));
    }
    Ok((state, Overlays { path: path.into(), reader: body.into_inner(), overlays }))
}

fn checksum(reader: &mut impl io::BufRead) -> io::Result<u32> {
    let mut crc = crc32fast::Hasher::new();
    loop {
        let bytes = reader.fill_buf()?;
        let len = bytes.len();
        if len == 0 {
            return Ok(crc.finalize());
        }
        crc.update(bytes);
        reader.consume(len);
    }
}

impl Overlays {
    /// Writes the blocks over fresh disks, given in the order in which they were saved.
    pub fn apply(mut self, disks: &mut [&mut Disk]) -> Result<(), Error> {
        if disks.len() != self.overlays.len() {
            return Err(Error::invalid(&self.path, "its overlays do not match its drives"));
        }
        for (disk, Overlay { zero, stored }) in disks.iter_mut().zip(self.overlays) {
            if zero.iter().chain(&stored).any(|block| block.offset() >= disk.bytes()) {
                return Err(Error::invalid(&self.path, "it has a block past the end of its drive"));
            }
            zero.into_iter().try_for_each(|block| disk.index.set(block, &ZERO_PAGE))?;
            let mut contents = ZERO_PAGE;
            for block in stored {
                self.reader.read_exact(&mut contents).map_err(Error::file("read", &self.path))?;
                disk.index.set(block, &contents)?;
            }
        }
        Ok(())
    }
}
