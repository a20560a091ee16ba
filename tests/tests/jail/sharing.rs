//! Images and golden snapshots, in jails.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::support::*;

fn golden_memory(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|kind| kind == "memory")).collect()
}

#[test]
fn two_tenants_on_one_golden_image_share_most_of_their_guest_memory() {
    let host = host_with(json!([["fill"]]));
    let jails = [FIRST, SECOND].map(|tenant| Jail::of(tenant).sharing(&host).start());
    let _files = host.stop();
    for jail in &jails {
        jail.run(&jail.create(json!({})), "sum; dirty 1024 1 1");
    }
    assert!(percent_shared("the probe, with 4 MiB written", &jails) >= 80.0);
}

#[test]
fn a_jail_maps_the_hosts_own_files_and_cannot_write_them() {
    let host = host();
    let jail = Jail::of(FIRST).sharing(&host).switch("--new-pid-ns").start();
    jail.exercise();

    let [memory] = &golden_memory(&host.folder().join("golden"))[..] else { panic!() };
    let inode = memory.metadata().unwrap().ino().to_string();
    let maps = fs::read_to_string(jail.proc("maps")).unwrap();
    let mapped: Vec<_> = maps.lines().filter(|line| line.ends_with(".memory")).collect();
    assert!(!mapped.is_empty());
    assert!(mapped.iter().all(|line| line.split_whitespace().nth(4) == Some(&inode)), "{mapped:?}");
    // What the host sees of them in the jail is only where they are mounted.
    let placeholders = golden_memory(&jail.root().join("coppice/golden"));
    assert!(placeholders.iter().all(|path| path.metadata().unwrap().len() == 0));

    let drive = json!({"drive_id": "d", "path_on_host": host.folder().join("drive.img"),
        "is_root_device": false, "is_read_only": false});
    assert_refused(jail.try_request("PUT", "/drives/d", drive), "bad_request", "read-only");
}

#[test]
fn a_shape_that_the_host_has_not_built_is_built_in_the_jail_alone() {
    let host = host();
    let jail = Jail::of(FIRST).sharing(&host).start();
    assert_eq!(jail.run(&jail.create(json!({"memory_mib": 32})), "echo alive"), "alive");
    assert_eq!(golden_memory(&host.folder().join("golden")).len(), 1);
    assert_eq!(golden_memory(&jail.root().join("coppice/golden")).len(), 2);
}

#[test]
fn a_running_jail_keeps_its_image_when_the_hosts_is_rebuilt() {
    let host = host_with(json!([["dirty", "1", "1", "7"]]));
    let jail = Jail::of(FIRST).sharing(&host).start();
    let newer = json!({"kernel": binary("coppice-probe"), "memory_mib": 64});
    let host = host.stop().image("default", newer).start();
    host.create();
    fs::remove_file(host.folder().join("drive.img")).unwrap();
    assert!(jail.run(&jail.create(json!({})), "state").starts_with("7 "));
}

#[test]
fn the_golden_snapshot_of_a_private_image_is_private_and_the_jailer_says_so() {
    let host = host();
    let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
    let golden = host.folder().join("golden");
    assert_eq!((mode(&golden), mode(&golden_memory(&golden)[0])), (0o700, 0o444));

    fs::set_permissions(host.folder().join("drive.img"), Permissions::from_mode(0o600)).unwrap();
    let host = host.stop().start();
    host.create();
    assert_eq!(mode(&golden_memory(&golden)[0]), 0o400);
    Jail::of(FIRST).sharing(&host).assert_refused("the jail's user cannot read");
}
