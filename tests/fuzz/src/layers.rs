//! Container images: their layers, and the archives that they come in.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result};
use coppice_rootfs::{Archive, Blob, Blobs, Digest, Image};
use serde_json::json;
use tar::{Builder, EntryType, Header};

use crate::{file_of, tagged};

const LIMIT: u64 = 16 << 20;

#[derive(Default)]
struct Memory(HashMap<Digest, Vec<u8>>);

impl Memory {
    fn add(&mut self, bytes: &[u8]) -> Blob {
        let blob = Blob::of(bytes);
        self.0.insert(blob.digest.clone(), bytes.into());
        blob
    }
}

impl Blobs for Memory {
    fn get<T>(&mut self, blob: &Blob, read: impl FnMut(&mut dyn Read) -> Result<T>) -> Result<T> {
        blob.read(&self.0.get(&blob.digest).context("no such blob")?[..], read)
    }
}

/// No mutation would get a header's checksum right, and so none past it.
pub fn mend_checksums(archive: &[u8]) -> Vec<u8> {
    let mut archive = archive.to_vec();
    for block in archive.as_chunks_mut::<512>().0.iter_mut().filter(|it| it[257..262] == *b"ustar")
    {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
    archive
}

pub fn run(input: &[u8]) -> bool {
    match input {
        [0, bytes @ ..] => layer(&mend_checksums(bytes)).is_ok(),
        [1, bytes @ ..] => archive(&mend_checksums(bytes)).is_ok(),
        _ => false,
    }
}

/// Over a sound one, so that it has something to hide and to link to.
fn layer(bytes: &[u8]) -> Result<()> {
    let mut blobs = Memory::default();
    let layers = [blobs.add(&lower()), blobs.add(bytes)];
    let config = json!({"rootfs": {"diff_ids": layers.each_ref().map(|layer| &layer.digest)}});
    let manifest = json!({"config": blobs.add(config.to_string().as_bytes()), "layers": layers});
    convert(&Image::resolve(&mut blobs, manifest.to_string().as_bytes())?, &mut blobs)
}

fn archive(bytes: &[u8]) -> Result<()> {
    let (folder, path) = file_of(bytes);
    let mut archive = Archive::tar(File::open(path)?, folder.path(), LIMIT, drop)?;
    convert(&archive.image(None)?.0, &mut archive)
}

fn convert(image: &Image, blobs: &mut impl Blobs) -> Result<()> {
    image.write_disk(blobs, &tempfile::tempfile_in("/dev/shm")?, LIMIT, drop)
}

type Member<'a> = (u8, &'a str, &'a [(&'a str, &'a str)], &'a [u8]);

pub fn tar(members: &[Member<'_>]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for &(kind, path, records, contents) in members {
        let records = records.iter().map(|(key, value)| (*key, value.as_bytes()));
        builder.append_pax_extensions(records).unwrap();
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::new(kind));
        header.set_size(contents.len() as u64);
        builder.append_data(&mut header, path, contents).unwrap();
    }
    builder.into_inner().unwrap()
}

fn lower() -> Vec<u8> {
    tar(&[(b'0', "a/b", &[], b"c"), (b'2', "l", &[("linkpath", "a")], b"")])
}

pub fn seeds() -> Vec<Vec<u8>> {
    let sparse = [("GNU.sparse.size", "9000"), ("GNU.sparse.map", "4096,1")];
    let attributes = [("SCHILY.xattr.user.a", "b"), ("uid", "70000"), ("mtime", "1.5")];
    let config =
        json!({"config": {"Env": ["A=b"]}, "rootfs": {"diff_ids": [Blob::of(&lower()).digest]}});
    let saved = br#"[{"Config": "c", "RepoTags": ["a:b"], "Layers": ["l"]}]"#;
    let config = config.to_string();
    vec![
        tagged(
            0,
            tar(&[(b'1', "h", &[("linkpath", "l/b")], b""), (b'0', "a/.wh..wh..opq", &[], b"")]),
        ),
        tagged(
            0,
            tar(&[
                (b'0', "l/s", &sparse, b"x"),
                (b'5', "d", &attributes, b""),
                (b'6', "p", &[], b""),
            ]),
        ),
        tagged(
            1,
            tar(&[
                (b'0', "manifest.json", &[], saved),
                (b'0', "c", &[], config.as_bytes()),
                (b'0', "l", &[], &lower()),
            ]),
        ),
    ]
}
