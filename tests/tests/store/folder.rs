//! Files that are not the store's, in its folder or under its snapshots.

use std::fs::{self, File};
use std::process::Command;
use std::time::SystemTime;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_folder_that_holds_other_things_is_refused_and_left_as_it_is() {
    for stranger in ["tmp/thesis.txt", "tmp/.tmpAb12Cd", "layers/base.psd", "notes"] {
        let builder = Vmm::probe();
        let folder = builder.folder().join("mine");
        let file = folder.join(stranger);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, "mine").unwrap();
        let mut monitor = Command::new("timeout");
        monitor.arg(scaled(10.0).as_secs().to_string()).arg(binary("coppice-vmm"));
        monitor.args(["--api-sock", "api.sock", "--store", "mine"]).current_dir(builder.folder());
        Ran::from(monitor.output().unwrap()).ends(1, "not a store");
        assert_eq!(fs::read_to_string(file).unwrap(), "mine");
        assert_eq!(files(&folder).len(), 1);
    }
}

#[test]
fn stray_files_in_a_store_stay_and_are_no_damage() {
    let vmm = with_store().start();
    let saved = Saved::persisted(&vmm.create(), SMALL, 1);
    let layer = saved.layer(&vmm);
    let store = vmm.folder().join("store");
    let shelves = ["", "bases", "hints", "layers", "sandboxes", "snapshots", "tmp"];
    let strays = shelves.map(|shelf| store.join(shelf).join(".DS_Store"));
    strays.iter().for_each(|stray| fs::write(stray, "mine").unwrap());

    let vmm = vmm.stop().start();
    saved.check(&vmm);
    vmm.delete(&saved.route());
    wait_until("its layer to go", || !layer.exists());
    assert!(strays.iter().all(|stray| stray.exists()));
    assert!(!vmm.log().contains("DS_Store"), "{}", vmm.log());
}

#[test]
fn a_root_disk_that_is_touched_is_the_same_disk() {
    let vmm = with_store().start();
    let drive = vmm.folder().join("drive.img");
    let touch = || File::open(&drive).unwrap().set_modified(SystemTime::now()).unwrap();
    let sandbox = vmm.create_with(json!({"name": "box"}));
    change(&sandbox, SMALL, 1);
    for action in ["checkpoint", "fork", "suspend"] {
        touch();
        sandbox.post(action, json!({}));
    }
    change(&sandbox, SMALL, 2);
    let held = contents(&sandbox);
    touch();
    vmm.signal(Signal::TERM);
    assert!(vmm.wait_for_exit().success());
    assert_eq!(contents(&vmm.stop().start().sandbox("box")), held);
}
