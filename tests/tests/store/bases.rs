//! The base disk image that a stored snapshot needs.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use crate::support::*;

#[test]
fn a_base_image_that_the_store_has_lost_too_is_refused_until_it_is_found_by_digest() {
    let vmm = with_store().start();
    let saved = Saved::persisted(&vmm.create(), SMALL, 1);
    let digest = text(&vmm.get(&format!("{}/layers", saved.route()))["bases"][0]["digest"]);
    let drive = vmm.folder().join("drive.img");
    let moved = vmm.folder().join("moved.img");
    let mut setup = vmm.stop();
    fs::remove_file(setup.folder().join("store/bases").join(&digest)).unwrap();

    fs::rename(&drive, &moved).unwrap();
    for rebuilt in [false, true] {
        if rebuilt {
            // With the same size and age, as a reproducible build would leave it.
            write_drive(&drive, 2);
            let age = moved.metadata().unwrap().modified().unwrap();
            fs::File::open(&drive).unwrap().set_modified(age).unwrap();
        }
        let vmm = setup.start();
        for cause in ["rootfs", "drive.img", &digest] {
            assert_names(saved.try_open(&vmm), cause);
        }
        let export = format!("export {} {}", saved.id, vmm.folder().join("out").display());
        user_of(&vmm).try_run(&export).ends(1, &digest);
        user_of(&vmm).run(&format!("{export} --no-base"));
        setup = vmm.stop();
    }
    let other = json!({"kernel": binary("coppice-probe"), "rootfs": moved});
    saved.check(&setup.image("other", other).start());
}

#[test]
fn the_store_keeps_a_base_image_until_its_last_snapshot_goes() {
    // One that could be rewritten in place is copied, and else a link will do.
    for read_only in [false, true] {
        let setup = with_store();
        let drive = setup.folder().join("drive.img");
        let pins = setup.folder().join("store/bases");
        let mode = if read_only { 0o444 } else { 0o644 };
        fs::set_permissions(&drive, fs::Permissions::from_mode(mode)).unwrap();
        let vmm = setup.start();
        let saved = Saved::persisted(&vmm.create_with(json!({"ephemeral": true})), SMALL, 1);
        let setup = vmm.stop();
        assert_eq!(files(&pins)[0].metadata().unwrap().nlink(), 1 + u64::from(read_only));
        if read_only {
            fs::remove_file(&drive).unwrap()
        } else {
            write_drive(&drive, 2)
        }

        let vmm = setup.start();
        saved.check(&vmm);
        vmm.delete(&saved.route());
        wait_until("its pin to go", || files(&pins).is_empty());
    }
}

#[test]
fn a_store_that_has_no_pins_gets_them_when_it_is_opened() {
    let vmm = with_store().start();
    Saved::persisted(&vmm.create(), SMALL, 1);
    let setup = vmm.stop();
    let pins = setup.folder().join("store/bases");
    fs::remove_file(&files(&pins)[0]).unwrap();
    let _vmm = setup.start();
    wait_until("a pin", || files(&pins).len() == 1);
}

#[test]
fn a_stored_snapshot_needs_neither_its_image_nor_its_golden_files() {
    let vmm = with_store().start();
    let saved = Saved::persisted(&vmm.create(), LARGE, 1);
    let stopped = vmm.stop();
    fs::remove_dir_all(stopped.folder().join("golden")).unwrap();
    fs::remove_dir_all(stopped.folder().join("images")).unwrap();
    saved.check(&stopped.start());
}
