//! What the first release stored of a Linux sandbox, with that release's init inside.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::support::*;

fn released(name: &str) -> PathBuf {
    let path = checkout().join("target/released").join(name);
    assert!(path.is_file(), "{} is missing: run tests/released/build", path.display());
    path
}

/// The default image's kernel and root disk, under the old init.
fn old_image() -> Value {
    let default = fs::read(folders::home().unwrap().join("images/default.json")).unwrap();
    let Value::Object(image) = serde_json::from_slice(&default).unwrap() else { panic!() };
    let initrd = released("initrd.cpio");
    json!({"kernel": image["kernel"], "rootfs": image["rootfs"], "initrd": initrd, "memory_mib": 256})
}

/// Leaves something in an interpreter, on the disk, and in a background process.
fn fill(sandbox: &Sandbox) {
    assert_eq!(sandbox.post("code", json!({"code": "x = 41"}))["exit_code"], 0);
    sandbox.run("echo kept >note; sync");
    sandbox.post("processes", json!({"command": "echo logged; exec sleep 99999"}));
}

#[track_caller]
fn assert_answers(sandbox: &Sandbox) {
    assert!(sandbox.atomic("rm note; false").rolled_back);
    sandbox.vmm.connect().put_bytes(&sandbox.file("new"), b"put").unwrap();
    let fork = sandbox.fork(1).remove(0);
    assert_eq!(fork.run("dd if=note iflag=direct status=none; cat new"), "kept\nput");
    assert_eq!(fork.post("code", json!({"code": "x + 1"}))["value"], "42");
    let process = &fork.vmm.get(&format!("{}/processes", fork.path()))["processes"][0]["id"];
    let attach = format!("processes/{process}/attach");
    assert_eq!(fork.post(&attach, json!({"timeout_ms": scaled_ms(100)}))["stdout"], "logged\n");

    let since_fork = fork.vmm.post("/v1/diff", json!({"to": fork.id}));
    assert_eq!(since_fork, json!({"changes": []}));
    for (action, request) in
        [("processes", json!({"command": "true", "name": "a"})), ("ports/1/wait", json!({}))]
    {
        let refusal = fork.try_post(action, request).unwrap_err().to_string();
        assert!(refusal.contains("earlier release"), "{refusal}");
    }
}

#[test]
#[ignore = "builds an earlier release"]
fn the_first_releases_store_export_and_snapshot_files_answer_on_linux() {
    let image = old_image();
    let old = add_store(Vmm::probe()).image("default", image.clone());
    let old = old.program(released("coppice-vmm")).start();
    let sandbox = old.create_with(json!({"name": "box"}));
    fill(&sandbox);
    sandbox.checkpoint_with(json!({"name": "saved"}));
    let export = old.folder().join("saved.tar");
    let mut command = Command::new(released("coppice"));
    command.env("COPPICE_SOCKET", old.socket()).args(["export", "saved", "--no-base"]).arg(&export);
    Ran::from(command.output().unwrap()).ends(0, "");

    let memory = old.folder().join("memory");
    fill(&boot_through_firecrackers_routes(&old, &image));
    save_default(&old, "Full", &memory);
    old.post("/v1/shutdown", json!({}));
    assert!(old.wait_for_exit().success());

    let upgraded = old.stop().program(binary("coppice-vmm")).start();
    assert_answers(&upgraded.sandbox("box"));
    let other = add_store(Vmm::probe()).image("default", image).start();
    user_of(&other).run(&format!("import {}", export.display()));
    for vmm in [&upgraded, &other] {
        assert_answers(&vmm.create_with(json!({"snapshot": "saved"})));
    }
    assert_answers(&load_default(&other, "File", &memory).unwrap());
}

fn boot_through_firecrackers_routes<'a>(vmm: &'a Vmm, image: &Value) -> Sandbox<'a> {
    vmm.put("/machine-config", json!({"vcpu_count": 1, "mem_size_mib": 256}));
    let arguments = "console=ttyS0 quiet";
    let source = json!({"kernel_image_path": image["kernel"], "initrd_path": image["initrd"], "boot_args": arguments});
    vmm.put("/boot-source", source);
    let root = json!({"drive_id": "root", "path_on_host": image["rootfs"], "is_root_device": true, "copy_on_write": true});
    vmm.put("/drives/root", root);
    vmm.put("/vsock", json!({"guest_cid": 3, "uds_path": "vsock.sock"}));
    vmm.put("/actions", json!({"action_type": "InstanceStart"}));
    vmm.sandbox("default")
}
