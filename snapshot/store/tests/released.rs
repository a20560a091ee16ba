//! Files that released versions wrote, which every later version must open. They are never made
//! anew: a new version of a format adds its own.
//!
//! `v1.txt` is a store and a state file of a 2 MiB guest that only halts, with a drive of sevens.
//! They are decoded but not run, since that would take the CPU that they were made on.

#![allow(clippy::unwrap_used, reason = "all of it is a test")]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_machine::arch::CpuModel;
use coppice_machine::{Digests, Pools, StateFile};
use coppice_snapshot::{Base, Disk, Lifetime, PageNumber, Pool};
use coppice_store::{FoundSandbox, FoundSnapshot, Store, StoreConfig, StoreFolder, StoreHost};
use sha2::{Digest, Sha256};

/// A host that runs any CPU, and has one disk image.
struct AnyHost(PathBuf);

impl StoreHost for AnyHost {
    fn check_can_run(&self, _: &CpuModel) -> coppice_api::Result<()> {
        Ok(())
    }

    fn disk_images(&self) -> Vec<PathBuf> {
        vec![self.0.clone()]
    }
}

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
    let pool = Pool::new("test", 1 << 20).unwrap();
    let config = StoreConfig {
        supplier: None,
        lazy: false,
        pools: Pools { memory: pool.clone(), disk: pool },
        digests: Arc::new(Digests::new(folder.path().into())),
        host: Arc::new(AnyHost(folder.path().join("drive"))),
        max_bytes: None,
    };
    let store = Store::new(StoreFolder::open(&folder.path().join("store")).unwrap(), config);
    let scan = store.scan().unwrap();
    assert!(scan.damage.is_empty() && scan.strays.is_empty());

    let [first, second] = ["first", "second"].map(|name| {
        let lifetime = Lifetime::Named(name.into());
        scan.snapshots.iter().find(|found| found.record.lifetime == lifetime).unwrap()
    });
    let FoundSnapshot { record, handle } = second;
    let own = store.own(handle.id).unwrap();
    assert_eq!((record.place.parent, own.pages, own.blocks), (Some(first.record.place.id), 3, 2));
    assert_eq!(record.labels["colour"], "green");
    let [FoundSandbox { record: sandbox, handle: state, .. }] = &scan.sandboxes[..] else {
        panic!("there is not one sandbox");
    };
    assert_eq!(sandbox.settings.name.as_deref(), Some("box"));
    assert_eq!((&sandbox.stop_reason, sandbox.cursor.at), (&None, Some(record.place.id)));
    assert_eq!((state.machine.config.memory_mib, sandbox.settings.expires_ms.is_some()), (2, true));

    let snapshot = store.load(handle).unwrap();
    let disk = snapshot.drives[0].overlay().unwrap();
    let bases = store.base_images(store.chain(handle.id)[0].id).unwrap();
    assert_eq!(disk.base().digest().unwrap(), bases[0].digest);
    assert_written(disk);
    let page = |number| *snapshot.memory.page(PageNumber(number)).unwrap();
    // From the root: the guest's code. Then a page made zeros, one compressed, and one not.
    assert_eq!(page(0x100)[..3], [0xf4, 0xeb, 0xfd]);
    assert!(page(0x9) == [0; 4096] && page(0x180) == [5; 4096]);
    assert_eq!(page(0x1ff).as_chunks().0[127], <[u8; 32]>::from(Sha256::digest([127])));
}

#[test]
fn a_state_file_of_version_1_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    unpack(include_str!("released/v1.txt"), folder.path());
    let loaded = StateFile::read(&folder.path().join("state")).unwrap();
    let base = Base::open(&folder.path().join("drive")).unwrap();
    let mut disk = Disk::new(base, Pool::new("test", 1 << 20).unwrap());
    loaded.overlays.apply(&mut [&mut disk]).unwrap();
    assert_written(&disk);
}
