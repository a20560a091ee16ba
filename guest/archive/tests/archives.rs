//! Round trips, and archives that try to get out.

#![allow(clippy::unwrap_used, reason = "all of this is tests")]

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use coppice_archive::{Destination, Trust, pack};
use coppice_protocol::Selection;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tar::{EntryType, Header};

fn to<'a>(folder: &'a Path, name: Option<&'a str>) -> Destination<'a> {
    Destination { folder, name: name.map(AsRef::as_ref), trust: Trust::Foreign }
}

fn unpack(archive: impl Read, destination: Destination) -> anyhow::Result<()> {
    coppice_archive::unpack(archive, destination, &Selection::default())?.finish()
}

/// One entry, with none of the checks that a builder makes.
fn entry(kind: EntryType, path: &str, target: &str, size: u64) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o4777);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().to_vec()
}

fn mode(path: &Path) -> u32 {
    fs::symlink_metadata(path).unwrap().permissions().mode() & 0o7777
}

#[test]
fn a_tree_arrives_with_its_modes_and_links_under_any_name() {
    let home = tempfile::tempdir().unwrap();
    let source = home.path().join("source");
    let long = "-a \n".repeat(60);
    fs::create_dir_all(source.join("shut")).unwrap();
    fs::write(source.join("shut").join(&long), b"\0\xff").unwrap();
    fs::set_permissions(source.join("shut").join(&long), Permissions::from_mode(0o4751)).unwrap();
    fs::set_permissions(source.join("shut"), Permissions::from_mode(0o500)).unwrap();
    symlink("/no/where", source.join("link")).unwrap();
    for (from, name, copy) in [
        (source.clone(), None, "source"),
        (source.clone(), Some("other"), "other"),
        (source.clone(), Some("."), ""),
        (source.join("shut/.."), Some("other"), "other"),
    ] {
        let out = tempfile::tempdir().unwrap();
        let mut archive = Vec::new();
        pack(&from, &Selection::default(), &mut archive).unwrap();
        unpack(&archive[..], to(out.path(), name)).unwrap();
        let copy = out.path().join(copy);
        let shut = copy.join("shut");
        assert_eq!(fs::read(shut.join(&long)).unwrap(), b"\0\xff");
        assert_eq!((mode(&shut), mode(&shut.join(&long))), (0o500, 0o751));
        assert_eq!(fs::read_link(copy.join("link")).unwrap(), Path::new("/no/where"));
    }
}

#[test]
fn a_file_that_is_cut_short_leaves_the_old_one() {
    let out = tempfile::tempdir().unwrap();
    fs::write(out.path().join("a"), "old").unwrap();
    let archive = [entry(EntryType::Regular, "a", "", 9), b"new".into()].concat();
    assert!(unpack(&archive[..], to(out.path(), None)).is_err());
    assert_eq!(fs::read(out.path().join("a")).unwrap(), b"old");
    assert_eq!(fs::read_dir(&out).unwrap().count(), 1);
}

#[test]
fn an_endless_name_is_refused() {
    let out = tempfile::tempdir().unwrap();
    let header = entry(EntryType::GNULongName, "x", "", 1 << 40);
    let error = unpack(header.chain(io::repeat(b'a')), to(out.path(), None)).unwrap_err();
    assert!(format!("{error:#}").contains("64 KiB"), "{error:#}");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 1000, failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn no_archive_touches_anything_beside_its_destination(
        entries in prop::collection::vec((0..5_usize, 0..9_usize, 0..9_usize), 1..5),
        mirror: bool,
    ) {
        use EntryType::{Directory, Fifo, Link, Regular, Symlink};
        let home = tempfile::tempdir().unwrap();
        let home = home.path();
        let secret = home.join("secret");
        fs::write(&secret, "kept").unwrap();
        let paths = ["t", "t/a", "t/a/secret", "t/a/new", "t/../secret", "secret", "..", "../secret", secret.to_str().unwrap()];
        let before = (mode(home), mode(&secret));
        // Each in turn, so that a refusal spares it none of the later ones.
        for (kind, path, target) in entries {
            let archive = entry([Regular, Directory, Symlink, Link, Fifo][kind], paths[path], paths[target], 0);
            let archive = [archive, vec![0; 1024]].concat();
            let selection = Selection { mirror, ..Selection::default() };
            let unpacked = coppice_archive::unpack(&archive[..], to(home, Some("out")), &selection);
            let _ = unpacked.and_then(|unpacked| unpacked.finish());
        }
        let beside = fs::read_dir(home).unwrap().filter(|found| found.as_ref().unwrap().file_name() != "out");
        prop_assert_eq!(beside.count(), 1);
        prop_assert!(!home.join("out").is_symlink());
        prop_assert_eq!(fs::read(&secret).unwrap(), b"kept");
        prop_assert_eq!((mode(home), mode(&secret)), before);
    }
}
