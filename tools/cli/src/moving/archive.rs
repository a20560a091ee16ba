//! One file that holds a snapshot: an OCI image layout in a tar.
//!
//! Nothing is ever extracted. Members are found by name and read in place.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_client::folders;
use coppice_registry::Staged;
use coppice_rootfs::{Blob, Blobs, Digest, decompress, is_compressed, read_document};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tar::{EntryType, Header};

use super::manifest::{self, Descriptor};
use super::{Sink, Source};
use crate::output::{escape, with_progress};

const BLOCK: usize = 512;
const BLOBS: &str = "blobs/sha256/";
const LAYOUT: &str = "oci-layout";
const INDEX: &str = "index.json";
const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
/// More than the largest manifest can list.
const MAX_MEMBERS: usize = 50_000;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Index {
    schema_version: u32,
    media_type: String,
    manifests: Vec<Descriptor>,
}

fn layout() -> Value {
    json!({"imageLayoutVersion": "1.0.0"})
}

fn blob_name(digest: &Digest) -> String {
    format!("{BLOBS}{}", digest.hex())
}

fn padding(size: u64) -> &'static [u8] {
    &[0; BLOCK][..size.wrapping_neg() as usize % BLOCK]
}

pub struct Writer {
    staged: Staged,
    path: PathBuf,
}

impl Writer {
    pub fn new(path: &Path) -> Result<Self> {
        // The rename would replace a link or a device, not write through it.
        let path = fs::canonicalize(path).or_else(|_| path::absolute(path))?;
        let replaceable = path.symlink_metadata().map_or(true, |found| found.is_file());
        ensure!(replaceable, "it exists, and is not a regular file");
        let staged = Staged::new(path.parent().context("it is not a file's name")?)?;
        let mut writer = Self { staged, path };
        writer.document(LAYOUT, &layout())?;
        Ok(writer)
    }

    fn document(&mut self, name: &str, value: &impl Serialize) -> Result<Blob> {
        let bytes = serde_json::to_vec(value)?;
        self.member(|_| name.into(), |to| Ok(to.write_all(&bytes)?))
    }

    /// The header is filled in last, when the name and size are known.
    fn member(
        &mut self,
        name: impl FnOnce(&Digest) -> String,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Blob> {
        let mut file = &self.staged.file;
        let start = file.stream_position()?;
        file.write_all(&[0; BLOCK])?;
        let blob = Blob::write(file, write)?;
        file.write_all(padding(blob.size))?;
        let mut header = Header::new_gnu();
        header.set_path(name(&blob.digest))?;
        header.set_entry_type(EntryType::Regular);
        header.set_size(blob.size);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        file.write_all_at(header.as_bytes(), start)?;
        Ok(blob)
    }
}

impl Sink for Writer {
    fn put(&mut self, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<(Blob, bool)> {
        Ok((self.member(blob_name, write)?, true))
    }

    fn finish(mut self, manifest: &[u8]) -> Result<()> {
        let (blob, _) = self.put(|to| Ok(to.write_all(manifest)?))?;
        let manifests = vec![Descriptor::new(manifest::MEDIA_TYPE, blob)];
        self.document(
            INDEX,
            &Index { schema_version: 2, media_type: INDEX_TYPE.into(), manifests },
        )?;
        self.staged.file.write_all(&[0; 2 * BLOCK])?;
        Ok(with_progress("syncing the file", || self.staged.publish(&self.path))?)
    }
}

pub struct Reader {
    file: File,
    /// Where each member starts, and its size.
    members: HashMap<String, (u64, u64)>,
}

impl Reader {
    /// Checks the whole file, including the members that the store turns out to have.
    pub fn open(path: &Path) -> Result<Self> {
        let file = open_plain(path)?;
        let reader = Self { members: scan(&file)?, file };
        ensure!(reader.document::<Value>(LAYOUT)? == layout(), "{LAYOUT} is not of version 1.0.0");
        with_progress("checking the file", || {
            reader.members.iter().try_for_each(|(name, &(_, size))| match digest_in(name) {
                Some(digest) => Blob { digest, size }.read(reader.member(name)?, |_| Ok(())),
                None => Ok(()),
            })
        })?;
        Ok(reader)
    }

    fn member(&self, name: &str) -> Result<impl Read> {
        let &(start, size) = self.members.get(name).with_context(|| format!("it lacks {name}"))?;
        (&self.file).seek(SeekFrom::Start(start))?;
        Ok(BufReader::with_capacity(1 << 18, (&self.file).take(size)))
    }

    fn document<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let bytes = read_document(self.member(name)?).with_context(|| name.to_owned())?;
        serde_json::from_slice(&bytes).with_context(|| format!("{name} is damaged"))
    }
}

impl Source for Reader {
    fn manifest(&mut self) -> Result<Vec<u8>> {
        let index: Index = self.document(INDEX)?;
        let known = index.schema_version == 2 && index.media_type == INDEX_TYPE;
        match &index.manifests[..] {
            [only] if known && only.media_type == manifest::MEDIA_TYPE => {
                self.get(&only.blob, |from| read_document(from)).context("its manifest")
            }
            _ => bail!("{INDEX} does not list exactly one image manifest"),
        }
    }
}

impl Blobs for Reader {
    fn get<T>(&mut self, blob: &Blob, read: impl FnMut(&mut dyn Read) -> Result<T>) -> Result<T> {
        let name = blob_name(&blob.digest);
        let fits = self.members.get(&name).is_none_or(|&(_, size)| size == blob.size);
        ensure!(fits, "{name} does not have the claimed size of {} bytes", blob.size);
        blob.read(self.member(&name)?, read)
    }
}

/// The archive as a file that can be read in place. What is compressed, or comes from a pipe, is
/// first copied to a file with no name in the cache.
fn open_plain(path: &Path) -> Result<File> {
    let file = match path == "-" {
        true => File::from(io::stdin().as_fd().try_clone_to_owned()?),
        false => File::open(path)?,
    };
    let kind = file.metadata()?.file_type();
    ensure!(
        kind.is_file() || kind.is_fifo() || kind.is_socket(),
        "it is not a regular file or a pipe"
    );
    let mut start = [0; 8];
    if kind.is_file() && file.read_at(&mut start, 0).is_ok_and(|len| !is_compressed(&start[..len]))
    {
        return Ok(file);
    }
    let cache = folders::cache()?;
    fs::create_dir_all(&cache)?;
    let copy = Staged::new(&cache)?.file;
    // Half, so that the store can still take what it holds.
    let space = rustix::fs::fstatvfs(&copy)?;
    let room = space.f_bavail.saturating_mul(space.f_frsize) / 2;
    let copied = with_progress("reading the archive", || {
        io::copy(&mut decompress(file)?.take(room), &mut &copy)
    });
    ensure!(copied? < room, "it is larger than half of the free space in {cache:?}");
    Ok(copy)
}

fn digest_in(name: &str) -> Option<Digest> {
    format!("sha256:{}", name.strip_prefix(BLOBS)?).try_into().ok()
}

/// Reads the headers, and checks every byte that lies outside a member.
fn scan(file: &File) -> Result<HashMap<String, (u64, u64)>> {
    let length = file.metadata()?.len();
    let mut members = HashMap::new();
    let mut offset = 0;
    for _ in 0..MAX_MEMBERS {
        let mut header = Header::new_old();
        read_at(file, header.as_mut_bytes(), offset)?;
        let start = offset + BLOCK as u64;
        if *header.as_bytes() == [0; BLOCK] {
            expect_zeros(file, &[0; BLOCK], start)?;
            return Ok(members);
        }
        let mut sound = header.clone();
        sound.set_cksum();
        let intact = header.cksum().ok() == sound.cksum().ok();
        let unreadable = [(&b"\xfd7zXZ"[..], "xz"), (b"BZh", "bzip2"), (b"PK\x03\x04", "zip")];
        for (magic, format) in unreadable {
            let is_that = !intact && offset == 0 && header.as_bytes().starts_with(magic);
            ensure!(!is_that, "it is compressed with {format}: unpack it, or use gzip or zstd");
        }
        ensure!(intact, "it is damaged or not a tar file: the header at byte {offset} is wrong");
        let name = escape(&header.path_bytes());
        let size = header.entry_size()?;
        ensure!(size <= length - start, "it is cut short: {name} claims a size of {size} bytes");
        expect_zeros(file, padding(size), start + size)?;
        offset = start + size + padding(size).len() as u64;

        let name = name.strip_prefix("./").unwrap_or(&name);
        let ours = name == LAYOUT || name == INDEX || digest_in(name).is_some();
        match header.entry_type() {
            EntryType::Regular if ours => drop(members.insert(name.to_owned(), (start, size))),
            // What other programs add when they pack a layout.
            EntryType::Directory if BLOBS.starts_with(name) => {}
            EntryType::XHeader | EntryType::XGlobalHeader => {}
            _ => bail!("it has a member that is no file of an OCI layout: {name}"),
        }
    }
    bail!("it has over {MAX_MEMBERS} members")
}

fn expect_zeros(file: &File, zeros: &[u8], offset: u64) -> Result<()> {
    let mut found = zeros.to_vec();
    read_at(file, &mut found, offset)?;
    ensure!(found == zeros, "it is damaged: the padding at byte {offset} is not zero");
    Ok(())
}

fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> Result<()> {
    match file.read_exact_at(buffer, offset) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => bail!("it is cut short"),
        read => Ok(read?),
    }
}
