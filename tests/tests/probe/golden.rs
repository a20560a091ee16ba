//! The golden snapshot's files.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::model::Model;
use crate::support::*;

/// The files under a folder that have contents, largest first.
fn files(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(files(&path));
        } else if path.metadata().unwrap().len() > 0 {
            found.push(path);
        }
    }
    found.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().len()));
    found
}

fn overwrite(file: &File, length: u64) {
    file.write_all_at(&[0xAA; 64], length / 2).unwrap();
}

fn shrink(file: &File, length: u64) {
    file.set_len(length / 2).unwrap();
}

fn damage(path: &Path, how: fn(&File, u64)) {
    let before = path.metadata().unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    how(&File::options().write(true).open(path).unwrap(), before.len());
    fs::set_permissions(path, before.permissions()).unwrap();
}

fn assert_refused_by_name_or_rebuilt(vmm: &Vmm) {
    match vmm.try_create(json!({})) {
        Ok(sandbox) => Model::new(&sandbox).check_memory(&sandbox),
        Err(error) => {
            assert!(error.code().is_some(), "the monitor did not answer: {error}");
            let folder = vmm.folder().join("golden");
            assert!(error.to_string().contains(folder.to_str().unwrap()), "{error}");
        }
    }
    assert_eq!(vmm.create_with(json!({"memory_mib": 48})).run("echo alive"), "alive");
}

#[test]
fn a_golden_snapshot_is_made_once_kept_read_only_and_never_written() {
    let vmm = with_drive().start();
    vmm.create().run("fill");
    let identify = |path: PathBuf| {
        let file = path.metadata().unwrap();
        assert!(file.permissions().readonly(), "{} is writable", path.display());
        (file.ino(), file.modified().unwrap())
    };
    let identities = |vmm: &Vmm| -> Vec<_> {
        files(&vmm.folder().join("golden")).into_iter().map(identify).collect()
    };
    let before = identities(&vmm);
    assert!(!before.is_empty());

    let vmm = vmm.stop().start();
    let sandbox = vmm.create();
    Model::new(&sandbox).check_memory(&sandbox);
    assert_eq!(identities(&vmm), before);
}

#[test]
fn a_golden_file_damaged_between_monitors_is_refused_or_rebuilt() {
    for how in [overwrite, shrink] {
        for pick in [<[PathBuf]>::first, <[PathBuf]>::last] {
            let vmm = with_drive().start();
            vmm.create();
            let stopped = vmm.stop();
            damage(pick(&files(&stopped.folder().join("golden"))).unwrap(), how);
            assert_refused_by_name_or_rebuilt(&stopped.start());
        }
    }
}

#[test]
fn a_golden_file_damaged_under_a_monitor_is_refused_or_rebuilt() {
    for how in [overwrite, shrink] {
        let vmm = with_drive().start();
        vmm.create().delete();
        damage(&files(&vmm.folder().join("golden"))[0], how);
        assert_refused_by_name_or_rebuilt(&vmm);
    }
}

#[test]
fn a_sandbox_whose_golden_file_is_damaged_under_it_cannot_move_and_the_monitor_lives() {
    for how in [overwrite, shrink] {
        let vmm = with_drive().start();
        let sandbox = vmm.create();
        sandbox.checkpoint();
        let files = files(&vmm.folder().join("golden"));
        damage(files.iter().find(|path| path.extension() == Some("memory".as_ref())).unwrap(), how);
        assert_refused(sandbox.try_post("rollback", json!({})), "wrong_state", ".memory");
        sandbox.try_post("checkpoint", json!({})).unwrap_err();
        sandbox.delete();
        assert_refused_by_name_or_rebuilt(&vmm);
    }
}

#[test]
fn a_changed_image_never_gets_the_old_golden_snapshot() {
    let image =
        |value| json!({"kernel": binary("coppice-probe"), "warm": [["dirty", "1", "1", value]]});
    let vmm = Vmm::probe().image("default", image("1")).start();
    assert_eq!(ask(&vmm.create(), "state"), 1);
    let vmm = vmm.stop().image("default", image("2")).start();
    assert_eq!(ask(&vmm.create(), "state"), 2);
}

#[test]
fn a_golden_snapshot_that_is_built_anew_says_what_was_wrong_with_it() {
    let vmm = Vmm::probe().start();
    vmm.create();
    assert_eq!(vmm.log(), "");
    let golden = files(&vmm.folder().join("golden"));
    let state = golden.iter().find(|path| path.extension().is_some_and(|end| end == "state"));
    let setup = vmm.stop();
    damage(state.unwrap(), overwrite);

    let vmm = setup.start();
    assert_eq!(vmm.create().run("echo alive"), "alive");
    assert!(vmm.log().contains(state.unwrap().to_str().unwrap()), "{}", vmm.log());
}
