//! The store as a whole: its size and budget, its check, its backups, and old golden snapshots.

use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use crate::support::*;

#[test]
fn df_says_what_the_store_takes() {
    let vmm = with_store().flag("--max-store-mib", 500).start();
    Saved::persisted(&vmm.create_with(json!({"ephemeral": true})), SMALL, 1);
    let user = user_of(&vmm);
    let usage = user.json("df");
    let layers = files(&vmm.folder().join("store/layers"));
    let bytes: u64 = layers.iter().map(|layer| layer.metadata().unwrap().len()).sum();
    let figures = ["layers", "layer_bytes", "max_layer_bytes", "bases"];
    assert_eq!(figures.map(|name| number(&usage[name])), [2, bytes, 500 * MIB, 1]);
    assert!(["golden_bytes", "memory_bytes"].iter().all(|name| number(&usage[name]) > 0));
    assert!(user.run("df").lines().nth(1).unwrap().starts_with("layers"));
}

#[test]
fn a_snapshot_beyond_the_budget_is_refused_until_another_goes_and_a_shutdown_loses_nothing() {
    let vmm = with_store().flag("--max-store-mib", 20).start();
    let sandbox = vmm.create_with(json!({"ephemeral": true}));
    sandbox.run("fill");
    let first = Saved::new(&sandbox, "first");
    sandbox.delete();
    let sandbox = vmm.create_with(json!({"ephemeral": true}));
    sandbox.run("fill");
    let second = Saved::unnamed(&sandbox);
    assert_refused(second.persist(&vmm), "over_budget", "the store's budget of 20 MiB");
    vmm.delete(&first.route());
    second.persist(&vmm).unwrap();

    let other = vmm.create_with(json!({"name": "other"}));
    other.run("fill");
    let held = contents(&other);
    vmm.post("/v1/shutdown", json!({}));
    assert!(vmm.wait_for_exit().success());
    assert_eq!(contents(&vmm.stop().start().sandbox("other")), held);
}

#[test]
fn a_check_names_each_damaged_file_and_all_that_need_it() {
    let vmm = with_store().start();
    let sandbox = vmm.create_with(json!({"ephemeral": true}));
    let [first, second, third] = [1, 2, 3].map(|value| Saved::persisted(&sandbox, LARGE, value));
    let user = user_of(&vmm);
    assert_eq!(user.run("check"), "4 layers and 4 records: nothing is damaged");

    let store = vmm.folder().join("store");
    let record = store.join("snapshots").join(&first.id);
    let pin = files(&store.join("bases")).remove(0);
    let cases = [
        (second.layer(&vmm), vec![&second, &third]),
        (record, vec![&first]),
        (pin, vec![&first, &second, &third]),
    ];
    for (path, affected) in cases {
        let whole = fs::read(&path).unwrap();
        replace(&path, &flipped(&whole, whole.len() / 2));
        let report = user.try_run("check").ends(1, "").stdout.clone();
        assert!(report.contains(name_of(&path)) && report.contains(": 1 damaged"), "{report}");
        let named = [&first, &second, &third].into_iter().filter(|it| report.contains(&it.id));
        assert!(named.map(|it| &it.id).eq(affected.iter().map(|it| &it.id)), "{report}");
        replace(&path, &whole);
    }
    user.run("check");
}

#[test]
fn a_backup_under_load_is_a_whole_store_that_needs_nothing_else() {
    let vmm = with_store().start();
    let running = vmm.create_with(json!({"name": "running"}));
    let named = Saved::persisted(&running, LARGE, 1);
    change(&running, SMALL, 2);
    let unnamed = Saved::unnamed(&running);
    change(&running, SMALL, 3);
    let held = contents(&running);

    let elsewhere = Vmm::probe();
    let backup = elsewhere.folder().join("backup");
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let busy = vmm.create_with(json!({"ephemeral": true}));
            for value in (10..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                vmm.delete(&Saved::persisted(&busy, SMALL, value).route());
            }
        });
        let ran = user_of(&vmm).try_run(&format!("backup {}", backup.display()));
        is_done.store(true, Ordering::Relaxed);
        ran.ends(0, "");
    });
    user_of(&vmm).try_run(&format!("backup {}", backup.display())).ends(1, "exists already");
    drop(vmm);

    let vmm = elsewhere.path_flag("--store", backup).start();
    user_of(&vmm).run("check");
    assert_eq!(contents(&vmm.sandbox("running")), held);
    named.check(&vmm);
    unnamed.check(&vmm);
}

#[test]
fn a_damaged_store_gives_no_backup() {
    let vmm = with_store().start();
    let layer = Saved::persisted(&vmm.create(), LARGE, 1).layer(&vmm);
    let whole = fs::read(&layer).unwrap();
    replace(&layer, &flipped(&whole, whole.len() / 2));
    let folder = tempfile::tempdir().unwrap();
    let backup = format!("backup {}", folder.path().join("backup").display());
    user_of(&vmm).try_run(&backup).ends(1, "damaged");
    assert!(files(folder.path()).is_empty());
}

#[test]
fn an_outdated_golden_snapshot_leaves_the_tree_once_nothing_needs_it() {
    let vmm = with_store().start();
    let old = vmm.create();
    let image = vmm.folder().join("images/default.json");
    let mut description: Value = serde_json::from_slice(&fs::read(&image).unwrap()).unwrap();
    description["warm"] = json!([["echo"]]);
    fs::write(image, description.to_string()).unwrap();
    let current = text(&vmm.create().info()["snapshot"]);
    std::thread::sleep(Duration::from_millis(1500));
    assert_eq!(vmm.snapshots().len(), 2);
    old.delete();
    wait_until("it to go", || vmm.snapshots().len() == 1);
    assert_eq!(vmm.snapshots()[0]["id"], current);
}

#[test]
fn golden_files_that_nobody_has_loaded_for_a_month_are_removed() {
    let vmm = with_drive().start();
    let golden = vmm.folder().join("golden");
    let of_kind = |kind| {
        let is_wanted = |path: &std::path::PathBuf| path.extension().is_some_and(|it| it == kind);
        files(&golden).into_iter().filter(is_wanted).collect::<Vec<_>>()
    };
    vmm.create();
    let [old] = &of_kind("lock")[..] else { panic!() };
    let outdated = of_kind("memory");
    vmm.create_with(json!({"memory_mib": 32}));
    let long_ago = SystemTime::now() - Duration::from_secs(31 * 24 * 3600);
    File::open(old).unwrap().set_modified(long_ago).unwrap();

    let _vmm = vmm.stop().start();
    wait_until("them to go", || of_kind("memory").len() == 1 && of_kind("state").len() == 1);
    assert_ne!(of_kind("memory"), outdated);
}
