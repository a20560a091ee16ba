//! Exports that released versions wrote, which every later version must open. They are never made
//! anew: a new version of the format adds its own.
//!
//! `v1.txt` is an export, in gzip and base64, from the store whose layers the monitor's tests decode.

use std::io::{self, Read};

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_rootfs::{Blobs, decompress, read_document};

use super::manifest::{Config, Manifest};
use super::{Source, archive};

#[test]
fn an_export_of_version_1_opens_whole() {
    let zipped = BASE64_STANDARD.decode(include_str!("released/v1.txt").replace('\n', "")).unwrap();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    io::copy(&mut decompress(&zipped[..]).unwrap(), &mut file).unwrap();
    let mut reader = archive::Reader::open(file.path()).unwrap();
    let manifest = Manifest::decode(&reader.manifest().unwrap()).unwrap();

    let config = reader.get(&manifest.config, |from| read_document(from)).unwrap();
    let config: Config = serde_json::from_slice(&config).unwrap();
    assert_eq!(config.id, "sn-4984417ed6e56081");
    assert_eq!(config.name.unwrap(), "second");
    assert_eq!(config.labels.unwrap()["colour"], "green");

    let mut drive = tempfile::tempfile().unwrap();
    reader
        .get(&manifest.bases[0].blob, |from| coppice_registry::sparse::unpack(from, &drive))
        .unwrap();
    let mut contents = Vec::new();
    drive.read_to_end(&mut contents).unwrap();
    assert!(contents == [7; 16 << 10]);

    let sizes = manifest
        .layers
        .iter()
        .map(|layer| reader.get(&layer.blob, |from| Ok(io::copy(from, &mut io::sink())?)).unwrap());
    assert_eq!(sizes.collect::<Vec<_>>(), [20_709, 13_763]);
}
