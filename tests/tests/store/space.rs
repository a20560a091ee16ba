//! Disk, memory and descriptors: running out of them, and getting them back.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;

use rustix::process::{Resource, Signal};

use crate::mounts::Mount;
use crate::support::*;

fn layer_bytes(vmm: &Vmm) -> u64 {
    let layers = files(&vmm.folder().join("store/layers"));
    layers.iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum()
}

/// Leaves 16 KiB free, so that a layer can be begun but not finished.
fn fill(mount: &Mount) {
    let mut ballast = File::create(mount.path().join("ballast")).unwrap();
    io::copy(&mut io::repeat(1), &mut ballast).unwrap_err();
    ballast.set_len(ballast.metadata().unwrap().len() - 16384).unwrap();
}

#[test]
fn a_full_disk_is_a_clear_error_and_loses_nothing() {
    Mount::tmpfs("16m", |mount| {
        let store = mount.path().join("store");
        let vmm = with_drive().path_flag("--store", &store).start();
        let sandbox = vmm.create();
        let old = Saved::persisted(&sandbox, SMALL, 1);
        change(&sandbox, LARGE, 2);
        let new = Saved::unnamed(&sandbox);
        fill(mount);
        assert_names(new.persist(&vmm), "No space");
        assert_names(sandbox.try_post("checkpoint", json!({"name": "named"})), "No space");
        assert_refused(
            vmm.try_request("GET", "/v1/snapshots/named", Value::Null),
            "not_found",
            "named",
        );
        assert_names(sandbox.try_post("suspend", json!({})), "No space");
        let export = format!("export {} {}", old.id, mount.path().join("old.tar").display());
        user_of(&vmm).try_run(&export).ends(1, "No space");
        assert_eq!(vmm.get(&new.route())["durable"], false);
        assert_eq!(contents(&sandbox), new.contents);
        wait_until("the partial files to go", || files(&store.join("tmp")).is_empty());
        assert_eq!(files(&mount.path()).len(), 2);

        fs::remove_file(mount.path().join("ballast")).unwrap();
        new.persist(&vmm).unwrap();
        change(&sandbox, LARGE, 3);
        fill(mount);
        vmm.signal(Signal::TERM);
        assert_eq!(vmm.wait_for_exit().code(), Some(1));
        assert!(vmm.log().contains("No space"));

        let vmm = vmm.stop().start();
        old.check(&vmm);
        new.check(&vmm);
        vmm.delete(&new.route());
    });
}

#[test]
fn with_no_descriptor_left_the_host_is_blamed_and_nothing_is_lost() {
    let vmm = with_store().start();
    let sandbox = vmm.create();
    Saved::persisted(&sandbox, SMALL, 1);
    change(&sandbox, SMALL, 2);
    let saved = Saved::unnamed(&sandbox);
    let export = json!({"path": vmm.folder().join("drive.raw")});
    let digest = "0".repeat(64);
    let bases = json!({&digest: vmm.folder().join("drive.img")});
    let results = vmm.limited(Resource::Nofile, 3, || {
        [
            saved.persist(&vmm),
            sandbox.try_post("drives/rootfs/export", export),
            vmm.try_request("POST", "/v1/snapshots", json!({"layers": [], "bases": bases})),
            vmm.try_request("GET", &format!("/v1/bases/{digest}"), Value::Null),
        ]
    });
    for result in results {
        assert_refused(result, "internal", "Too many open files");
    }
    saved.persist(&vmm).unwrap();
    saved.check(&vmm.stop().start());
}

#[test]
fn zeros_take_no_room_and_a_child_takes_only_its_own() {
    let vmm = with_store().start();
    // On a slow host, its own state would be written behind too.
    let sandbox = vmm.create_with(json!({"memory_mib": rounds(512, 32), "ephemeral": true}));
    Saved::persisted(&sandbox, LARGE, 1);
    let before = layer_bytes(&vmm);
    assert!(before < LARGE * STORED_PAGE, "{before}");
    Saved::persisted(&sandbox, SMALL, 2);
    assert!(layer_bytes(&vmm) - before < SMALL * STORED_PAGE + (32 << 10));
    assert!(vmm.metric("coppice_store_bytes") >= layer_bytes(&vmm) as f64);
}

#[test]
fn deleting_gives_the_disk_back_even_in_the_middle_of_a_chain() {
    let vmm = with_store().start();
    let sandbox = vmm.create_with(json!({"memory_mib": 32}));
    let chain = [1, 2, 3].map(|value| {
        sandbox.run("fill");
        Saved::persisted(&sandbox, 7000, value)
    });
    sandbox.delete();
    let each = 30 * MIB;
    assert!(layer_bytes(&vmm) > 3 * each - 4 * MIB);

    vmm.delete(&chain[1].route());
    wait_until("the middle layer to go", || layer_bytes(&vmm) < 2 * each + 4 * MIB);
    chain[2].check(&vmm);
    let vmm = vmm.stop().start();
    assert_eq!(vmm.get(&chain[2].route())["parent"], chain[0].id);
    chain[0].check(&vmm);

    let user = chain[2].open(&vmm);
    vmm.delete(&chain[0].route());
    vmm.delete(&chain[2].route());
    assert_eq!(contents(&user), chain[2].contents);
    user.delete();
    wait_until("every layer to go", || layer_bytes(&vmm) < MIB);
}

#[test]
fn cold_snapshots_leave_memory_under_the_budget_and_come_back() {
    let vmm = with_store().flag("--max-memory-mib", 100).start();
    let resident = || vmm.metric(r#"coppice_memory_bytes{kind="snapshots"}"#) / MIB as f64;
    let saved: Vec<_> = (1..=rounds(16, 9))
        .map(|value| {
            let sandbox = vmm.create();
            change(&sandbox, LARGE, value);
            let saved = Saved::new(&sandbox, &format!("cold-{value}"));
            sandbox.delete();
            wait_until("the oldest to leave", || resident() <= 70.0);
            saved
        })
        .collect();
    wait_until("the kernel to agree", || vmm.usage().memfd_bytes < 100 * MIB);
    for saved in &saved {
        saved.check(&vmm);
        wait_until("the oldest to leave again", || resident() <= 70.0);
    }
}

#[test]
fn looking_at_all_of_ram_fills_no_hole_of_a_golden_file_on_a_tmpfs() {
    Mount::tmpfs("32m", |mount| {
        let builder = with_store();
        symlink(mount.path(), builder.folder().join("golden")).unwrap();
        let vmm = builder.start();
        let sandbox = vmm.create_with(json!({"memory_mib": 256}));
        change(&sandbox, SMALL, 1);
        let saved = sandbox.checkpoint();
        let is_memory = |path: &PathBuf| path.extension().is_some_and(|end| end == "memory");
        let golden = files(&mount.path()).into_iter().find(is_memory).unwrap();
        let blocks = || golden.metadata().unwrap().blocks();
        let before = blocks();
        sandbox.verify();
        let export = format!("export {} {}", saved.id, vmm.folder().join("all.tar").display());
        user_of(&vmm).run(&export);
        assert_eq!(blocks(), before);
    });
}

#[test]
fn keeping_only_the_latest_checkpoint_takes_bounded_disk_and_memory() {
    let vmm = with_store().start();
    let sandbox = vmm.create_with(json!({"memory_mib": 24}));
    sandbox.run("fill");
    let mut latest = Saved::persisted(&sandbox, 1, 1);
    let live = layer_bytes(&vmm);
    let resident = || vmm.metric(r#"coppice_memory_bytes{kind="snapshots"}"#);
    for value in 2..=rounds(40, 18) {
        let earlier = std::mem::replace(&mut latest, Saved::persisted(&sandbox, 450, value));
        vmm.delete(&earlier.route());
        wait_until("the store to shrink", || layer_bytes(&vmm) < 2 * live);
        wait_until("the memory to shrink", || resident() < 2.0 * live as f64);
    }
    let export = vmm.folder().join("latest.tar");
    user_of(&vmm).run(&format!("export {} {}", latest.id, export.display()));
    assert!(export.metadata().unwrap().len() < 2 * live);
    latest.check(&vmm.stop().start());
}

#[test]
fn a_hole_of_a_memory_file_on_a_full_tmpfs_stops_at_most_the_guest_that_touches_it() {
    Mount::tmpfs("8m", |mount| {
        let source = with_drive().start();
        let drive = source.folder().join("drive.img");
        let body = json!({"drive_id": "d", "path_on_host": drive, "is_root_device": false, "copy_on_write": true});
        source.put("/drives/d", body);
        let original = boot_default(&source);
        // The page that only devices write is all zeros after this.
        original.run("write 0 5; read 100");
        let memory = mount.path().join("memory");
        save_default(&source, "Full", &memory);

        let vmm = Vmm::probe().start();
        let sandbox = load_default(&vmm, "File", &memory).unwrap();
        sandbox.run("state");
        let before = sandbox.checkpoint();
        let mut ballast = File::create(mount.path().join("ballast")).unwrap();
        io::copy(&mut io::repeat(1), &mut ballast).unwrap_err();
        assert_eq!(sandbox.run("read 0"), "5");
        let failure = sandbox.exec(json!({"command": "fill"})).guest_failure;
        assert!(failure.unwrap().contains("tmpfs that is full"));
        sandbox.rollback_to(&before.id);
        assert_eq!(sandbox.run("input"), "0");
        sandbox.verify();
    });
}
