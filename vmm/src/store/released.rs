//! Files that released versions wrote, which every later version must open. They are never made
//! anew: a new version of a format adds its own.
//!
//! `v1.txt` is a store and a state file of a 2 MiB guest that only halts, with a drive of sevens.
//! They are decoded but not run, since that would take the CPU that they were made on.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_snapshot::{Base, Disk, Load, Memory, PageNumber, Pool, file};
use sha2::{Digest, Sha256};

use super::layer::LayerFile;
use crate::saved::Saved;
use crate::{Config, Status, Tenant, kvm};

/// Writes out the files, each a line with its path and then lines of base64, and the drive.
fn unpack(text: &str, folder: &Path) {
    for entry in text.split("\n\n") {
        let (name, encoded) = entry.split_once('\n').unwrap();
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, BASE64_STANDARD.decode(encoded.replace('\n', "")).unwrap()).unwrap();
    }
    fs::write(folder.join("drive"), [7; 16 << 10]).unwrap();
}

fn assert_written(disk: &Disk) {
    let blocks = [0, 1, 2, 3].map(|block| disk.block(PageNumber(block)).unwrap());
    assert!(blocks == [[7; 4096], [9; 4096], [0; 4096], [7; 4096]]);
}

#[test]
fn a_store_of_version_1_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    unpack(include_str!("released/v1.txt"), folder.path());
    let store = Some(folder.path().join("store"));
    let config = Config { store, warn: |trouble| panic!("{trouble}"), ..Config::default() };
    let tenant = Tenant::new(config).unwrap();

    let [first, second] = ["first", "second"].map(|name| tenant.snapshot(name).unwrap());
    assert_eq!((second.parent, second.own.pages, second.own.blocks), (Some(first.id), 3, 2));
    assert_eq!(second.labels["colour"], "green");
    let sandbox = tenant.sandbox("box").unwrap().info().unwrap();
    assert_eq!((sandbox.state, sandbox.snapshot), (Status::Suspended, Some(second.id)));
    assert_eq!((sandbox.memory_mib, sandbox.expires_in_ms.is_some()), (2, true));

    let (manifest, pool) =
        (tenant.manifest("second").unwrap(), Pool::new("test", 1 << 20).unwrap());
    let mut disk = Disk::new(Base::open(&folder.path().join("drive")).unwrap(), pool.clone());
    assert_eq!(disk.base().digest().unwrap(), manifest.bases[0].digest);
    let (store, mut memory) = (tenant.0.store().unwrap(), None);
    for id in manifest.layers.iter().map(|layer| layer.id) {
        let layer = LayerFile::open(&store.layer_path(id), id).unwrap();
        layer.state().unwrap();
        disk.apply(&layer.drive(0, 16 << 10).unwrap()).unwrap();
        let delta = layer.memory(&store.handle(id).unwrap().machine).unwrap();
        memory = Memory::load(delta, memory.as_ref(), 2 << 20, Load::Eagerly, pool.clone()).ok();
    }
    assert_written(&disk);
    let page = |number| *memory.as_ref().unwrap().page(PageNumber(number)).unwrap();
    // From the root: the guest's code. Then a page made zeros, one compressed, and one not.
    assert_eq!(page(0x100)[..3], [0xf4, 0xeb, 0xfd]);
    assert!(page(0x9) == [0; 4096] && page(0x180) == [5; 4096]);
    assert_eq!(page(0x1ff).as_chunks().0[127], <[u8; 32]>::from(Sha256::digest([127])));
}

#[test]
fn a_state_file_of_version_1_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    unpack(include_str!("released/v1.txt"), folder.path());
    let loaded =
        file::load::<Saved<kvm::State, coppice_devices::State>>(&folder.path().join("state"));
    let base = Base::open(&folder.path().join("drive")).unwrap();
    let mut disk = Disk::new(base, Pool::new("test", 1 << 20).unwrap());
    loaded.unwrap().1.apply(&mut [&mut disk]).unwrap();
    assert_written(&disk);
}
