//! The base disk image that a stored snapshot needs.

use std::fs;

use crate::support::*;

#[test]
fn a_base_image_that_is_missing_or_was_rebuilt_is_refused_until_it_is_found_by_digest() {
    let vmm = with_store().start();
    let saved = Saved::persisted(&vmm.create(), SMALL, 1);
    let digest = text(&vmm.get(&format!("{}/layers", saved.route()))["bases"][0]["digest"]);
    let drive = vmm.folder().join("drive.img");
    let moved = vmm.folder().join("moved.img");
    let mut setup = vmm.stop();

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
fn a_base_image_rewritten_in_place_is_refused() {
    let vmm = with_store().start();
    let saved = Saved::persisted(&vmm.create(), SMALL, 1);
    let stopped = vmm.stop();
    write_drive(&stopped.folder().join("drive.img"), 2);
    assert_names(saved.try_open(&stopped.start()), "drive.img");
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
