//! What is kept on disk: a store's files, a snapshot's state file, and an exported snapshot.

#![allow(dead_code, reason = "the command uses the rest")]

#[path = "../../../../tools/cli/src/moving/archive.rs"]
mod archive;
#[path = "../../../../tools/cli/src/moving/manifest.rs"]
mod manifest;

use std::fs;
use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use ciborium::Value;
use coppice_registry::sparse;
use coppice_rootfs::{Blob, Blobs};
use coppice_snapshot::file::{self, Paths};
use coppice_snapshot::format::{Container, Delta, Folder, Tag};
use coppice_snapshot::{Base, Disk, Load, Memory, PageNumber, Pool, memfd};

use crate::{file_of, scratch, tagged};
use manifest::{Manifest, Part};

const BYTES: u64 = 256 << 10;
const RECORD: Tag = Tag(*b"node", 0);

trait Sink {
    fn put(&mut self, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<(Blob, bool)>;
    fn finish(self, manifest: &[u8]) -> Result<()>;
}

trait Source: Blobs {
    fn manifest(&mut self) -> Result<Vec<u8>>;
}

pub fn run(input: &[u8]) -> bool {
    let read = match input {
        [0, bytes @ ..] => layer(bytes),
        [1, bytes @ ..] => state(bytes),
        [2, bytes @ ..] => export(bytes),
        [3, bytes @ ..] => Manifest::decode(bytes).map(drop),
        [4, bytes @ ..] => {
            sparse::unpack(&mut &*bytes, &tempfile::tempfile_in("/dev/shm").unwrap())
        }
        _ => return false,
    };
    read.is_ok()
}

fn blank() -> Result<(Memory, Disk)> {
    let pool = Pool::new("fuzz", 4 * BYTES)?;
    let base = || Base::seal(memfd("fuzz", BYTES)?);
    Ok((Memory::new(base()?, pool.clone())?, Disk::new(base()?, pool)))
}

/// Whoever makes a hostile file can make its checksums too, so the input is the sections alone: a
/// record, a chunk's head, and that chunk.
fn layer(bytes: &[u8]) -> Result<()> {
    let (record, rest) = bytes.split_at(bytes.len().min(32));
    let (head, data) = rest.split_at(rest.len().min(8));
    let numbers = [data.len() as u32, crc32fast::hash(data)].map(u32::to_le_bytes);
    let root = scratch();
    let folder = Folder::open(root.path(), &["layers"], |_, _| true)?;
    let mut batch = folder.batch();
    batch.write("layers", "a".into(), |writer| {
        writer.put(RECORD, record)?;
        writer.put(Tag(*b"data", 0), data)?;
        writer.put(Tag(*b"chnk", 0), &[head, numbers.as_flattened()].concat())
    })?;
    batch.commit()?;

    // Its own framing is tried too, as far as that goes without a right checksum.
    let (_folder, raw) = file_of(&[b"COPSTORE\x01\0\0\0", bytes].concat());
    let _ = Container::open(&raw);

    let container = Arc::new(Container::open(&folder.path("layers", "a"))?);
    let _ = container.decode::<Value>(RECORD);
    let delta = Delta::open(&container, 0, BYTES)?;
    let (mut memory, mut disk) = blank()?;
    memory.apply(&delta).and(disk.apply(&delta))?;
    let loaded = Memory::load(delta, None, BYTES, Load::Eagerly, Pool::new("fuzz", BYTES)?)?;
    for page in (0..BYTES as u32 / 4096).map(PageNumber) {
        assert_eq!(loaded.page(page)?, memory.page(page)?);
    }
    Ok(())
}

fn state(bytes: &[u8]) -> Result<()> {
    let mut bytes = bytes.to_vec();
    if let Some((header, rest)) = bytes.split_at_mut_checked(24) {
        header[12..16].copy_from_slice(&crc32fast::hash(rest).to_le_bytes());
    }
    let (_folder, path) = file_of(&bytes);
    Ok(file::load::<Value>(&path)?.1.apply(&mut [&mut blank()?.1])?)
}

fn export(bytes: &[u8]) -> Result<()> {
    let (_folder, path) = file_of(&crate::layers::mend_checksums(bytes));
    let mut reader = archive::Reader::open(&path)?;
    let Manifest { config, .. } = Manifest::decode(&reader.manifest()?)?;
    reader.get(&config, |_| Ok(()))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let make = || {
        let folder = scratch();
        let [state, memory, export] =
            ["state", "memory", "export"].map(|it| folder.path().join(it));
        let (ram, mut disk) = blank()?;
        disk.write(4096, &[1; 512]).and(disk.zero(8192, 4096))?;
        file::save(Paths { state: &state, memory: &memory }, &[1, 2], &ram, None, &[&disk])?;

        let mut writer = archive::Writer::new(&export)?;
        let (blob, _) = writer.put(|to| Ok(to.write_all(b"{}")?))?;
        let layers = vec![Part { id: "a".repeat(32), blob: blob.clone() }];
        let manifest = Manifest { config: blob, bases: Vec::new(), layers }.encode()?;
        writer.finish(&manifest)?;
        let mut packed = Vec::new();
        sparse::pack(&fs::File::open(&state)?, &mut packed, drop)?;

        let head = [1, 0, 0, 0, 3, 0, 4, 0];
        anyhow::Ok(vec![
            tagged(0, [&[0x81; 31][..], &[0], &head, &lz4_flex::compress(&[7; 8192])].concat()),
            tagged(1, fs::read(state)?),
            tagged(2, fs::read(export)?),
            tagged(3, manifest),
            tagged(4, packed),
        ])
    };
    make().unwrap()
}
