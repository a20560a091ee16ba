//! Any layer at all makes a sound disk or an error. The end-to-end tests check what is on the disk.

#![allow(clippy::unwrap_used, reason = "helpers are test code too")]

use std::collections::HashMap;
use std::io::{Read, Write};
use std::process::Command;

use anyhow::{Context, Result};
use coppice_rootfs::{Blob, Blobs, Digest, Image};
use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use tar::{Builder, EntryType, Header};
use tempfile::NamedTempFile;

const LIMIT: u64 = 16 << 20;

#[derive(Default)]
struct Memory(HashMap<Digest, Vec<u8>>);

impl Memory {
    fn add(&mut self, bytes: Vec<u8>) -> Blob {
        let blob = Blob::of(&bytes);
        self.0.insert(blob.digest.clone(), bytes);
        blob
    }
}

impl Blobs for Memory {
    fn get<T>(&mut self, blob: &Blob, read: impl FnMut(&mut dyn Read) -> Result<T>) -> Result<T> {
        blob.read(&self.0.get(&blob.digest).context("no such blob")?[..], read)
    }
}

/// Each layer is a tar archive, and what `pack` makes of it is its blob.
fn convert(layers: &[Vec<u8>], pack: impl Fn(&[u8]) -> Vec<u8>) -> Result<NamedTempFile> {
    let mut blobs = Memory::default();
    let diff_ids: Vec<_> = layers.iter().map(|layer| Blob::of(layer).digest).collect();
    let config = blobs.add(json!({"rootfs": {"diff_ids": diff_ids}}).to_string().into());
    let layers: Vec<_> = layers.iter().map(|layer| blobs.add(pack(layer))).collect();
    let manifest = json!({"config": config, "layers": layers}).to_string();
    let disk = NamedTempFile::new()?;
    Image::resolve(&mut blobs, manifest.as_bytes())?.write_disk(
        &mut blobs,
        disk.as_file(),
        LIMIT,
        drop,
    )?;
    Ok(disk)
}

#[track_caller]
fn assert_sound(disk: &NamedTempFile) {
    let mut check = Command::new("e2fsck");
    let checked =
        check.env("PATH", "/usr/sbin:/sbin:/usr/bin").arg("-fn").arg(disk.path()).output().unwrap();
    let report = String::from_utf8_lossy(&checked.stdout);
    assert!(checked.status.success() && !report.contains("? no"), "{report}");
}

fn member(kind: u8, records: &[(&str, &[u8])], contents: &[u8]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    let mut header = Header::new_gnu();
    builder.append_pax_extensions(records.iter().copied()).unwrap();
    header.set_entry_type(EntryType::new(kind));
    header.set_size(contents.len() as u64);
    header.set_cksum();
    builder.append(&header, contents).unwrap();
    builder.get_ref().clone()
}

fn layer() -> impl Strategy<Value = Vec<u8>> {
    let path = r"((a|b|\.\.)/){0,2}(c|d|a|\.wh\.a|\.wh\.c|\.wh\.\.wh\.\.opq|[e-z]{50,70})";
    let kind = prop::sample::select(&b"000000555226"[..]);
    let member = (kind, path, path, 0..9000usize, 0..2u8, 0..120usize).prop_map(
        |(kind, path, target, size, byte, attribute)| {
            let value = vec![b'\n'; attribute];
            let records = [
                ("path", path.as_bytes()),
                ("linkpath", target.as_bytes()),
                ("SCHILY.xattr.user.x", &value),
            ];
            member(kind, &records, &vec![byte; if kind == b'0' { size } else { 0 }])
        },
    );
    vec(member, 0..5).prop_map(|members| members.concat())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(bytes, ruzstd::encoding::CompressionLevel::Fastest)
}

#[test]
fn a_small_blob_cannot_fill_the_disk_or_memory() {
    let zeros = member(b'0', &[("path", b"a")], &vec![0; LIMIT as usize]);
    let map: Vec<_> = (0..5000).map(|block| format!("{},1", block * 4096)).collect();
    let map = map.join(",");
    let records =
        [("path", &b"a"[..]), ("GNU.sparse.size", b"99999999"), ("GNU.sparse.map", map.as_bytes())];
    let scattered = member(b'0', &records, &[1; 5000]);
    let deep = member(b'5', &[("path", "a/".repeat(50_000).as_bytes())], b"");
    let many = member(b'5', &[("path", b"a")], b"").repeat(2000);
    for (layer, cause) in
        [(zeros, "over 16 MiB"), (scattered, "over 16 MiB"), (deep, "too many"), (many, "too many")]
    {
        let error = format!("{:#}", convert(&[layer], gzip).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn neither_empty_frames_nor_long_links_keep_it_busy() {
    let skipped = [&[0x50, 0x2a, 0x4d, 0x18][..], &(1u32 << 20).to_le_bytes(), &[0; 1 << 20]];
    let error = convert(&[Vec::new()], |_| skipped.concat().repeat(17)).unwrap_err();
    assert!(error.to_string().contains("over 16 MiB"), "{error}");

    let link = member(b'2', &[("path", b"l"), ("linkpath", "./".repeat(2000).as_bytes())], b"");
    let through = member(b'5', &[("path", b"l/l/l/l/a")], b"").repeat(100);
    let error = format!("{:#}", convert(&[[link, through].concat()], gzip).unwrap_err());
    assert!(error.contains("too many"), "{error}");
}

#[test]
fn an_index_may_list_what_is_no_image_but_a_config_must_be_of_layers() {
    let mut blobs = Memory::default();
    let mut resolve = |kind: &str| {
        let config = blobs.add(json!({"rootfs": {"type": kind}}).to_string().into());
        let manifest = blobs.add(json!({"config": config}).to_string().into());
        let other = json!({"mediaType": "text/plain", "digest": Blob::of(b"").digest, "size": 0});
        let index = json!({"manifests": [other, manifest]}).to_string();
        Image::resolve(&mut blobs, index.as_bytes()).map(drop).map_err(|error| error.to_string())
    };
    assert_eq!(resolve("layers"), Ok(()));
    assert!(resolve("other").unwrap_err().contains("other"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_layers_make_a_sound_disk_unless_their_names_conflict(layers in vec(layer(), 0..4)) {
        match convert(&layers, <[u8]>::to_vec) {
            Ok(disk) => assert_sound(&disk),
            Err(error) => {
                let error = format!("{error:#}");
                prop_assert!(error.contains("not a folder") || error.contains("loop"), "{error}");
            }
        }
    }

    #[test]
    fn any_records_make_a_sound_disk_or_an_error(
        kind in prop::sample::select(&b"0000012356SLK"[..]),
        records in vec((
            r"path|linkpath|size|uid|mtime|GNU\.sparse\.(size|map|major|offset|numbytes)|SCHILY\.xattr\.(user\.a?|system\.posix_acl_access)",
            r"[01]|[0-9]{0,21}|[0-9,.\-]{0,12}|[a/.\x00]{0,4}",
        ), 0..5),
        contents in "([0-9]{1,20}\n){0,5}\\x00{512}",
    ) {
        let records = records.iter().map(|(key, value)| (key.as_str(), value.as_bytes()));
        let records: Vec<_> = [("path", &b"a"[..])].into_iter().chain(records).collect();
        convert(&[member(kind, &records, contents.as_bytes())], <[u8]>::to_vec).iter().for_each(assert_sound);
    }

    #[test]
    fn a_damaged_blob_is_an_error_or_the_same_layer(layer in layer(), at: usize, bit in 0..8u32) {
        for pack in [<[u8]>::to_vec, gzip, zstd] {
            let damaged = |bytes: &[u8]| {
                let mut blob = pack(bytes);
                let at = at % blob.len().max(1);
                blob.get_mut(at).into_iter().for_each(|byte| *byte ^= 1u8 << bit);
                blob
            };
            let layers = std::slice::from_ref(&layer);
            if let Ok(disk) = convert(layers, damaged) {
                let start = |disk: &NamedTempFile| {
                    let mut bytes = vec![0; 3 << 20];
                    disk.reopen().unwrap().read_exact(&mut bytes).map(|()| bytes).unwrap()
                };
                prop_assert!(start(&disk) == start(&convert(layers, pack).unwrap()));
            }
        }
    }
}
