//! Firecracker's routes, which address the sandbox `default`.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

fn add_drive(vmm: &Vmm, read_only: bool, copy_on_write: bool) {
    fs::write(vmm.folder().join("drive.img"), drive_contents()).unwrap();
    let drive = json!({
        "drive_id": "data", "path_on_host": "drive.img", "is_root_device": false,
        "is_read_only": read_only, "copy_on_write": copy_on_write,
    });
    vmm.put("/drives/data", drive);
}

fn first_word_on_host(vmm: &Vmm) -> u64 {
    let contents = fs::read(vmm.folder().join("drive.img")).unwrap();
    u64::from_le_bytes(*contents.first_chunk().unwrap())
}

#[test]
fn the_instance_describes_itself_as_it_starts_pauses_and_resumes() {
    let vmm = Vmm::probe().flag("--id", "tenant-1").start();
    assert!(vmm.get("/version")["firecracker_version"].is_string());
    assert_eq!(vmm.get("/")["id"], "tenant-1");
    assert_eq!(vmm.get("/")["state"], "Not started");
    let sandbox = boot_default(&vmm);
    assert_eq!(vmm.get("/")["state"], "Running");

    set_state(&vmm, "Paused");
    assert_eq!((vmm.get("/")["state"].take(), sandbox.state()), (json!("Paused"), "paused".into()));
    vmm.serial_write("echo held back\n");
    linger();
    assert!(!vmm.serial().contains("held back"));
    set_state(&vmm, "Resumed");
    wait_until("the guest to go on", || vmm.serial().contains("held back"));
}

#[test]
fn the_machine_is_configured_as_put_and_patched() {
    let vmm = Vmm::probe().start();
    let shape =
        || ["vcpu_count", "mem_size_mib"].map(|field| number(&vmm.get("/machine-config")[field]));
    assert_eq!(shape(), [1, 128]);
    configure_default(&vmm);
    vmm.put("/machine-config", json!({"vcpu_count": 2, "mem_size_mib": 32, "smt": false}));
    vmm.request("PATCH", "/machine-config", json!({"mem_size_mib": 64}));
    assert_eq!(shape(), [2, 64]);
    assert_eq!(ask(&start_default(&vmm), "ram"), 62 * PAGES_PER_MIB);
}

#[test]
fn a_guest_with_only_a_serial_port_checkpoints_rolls_back_and_forks() {
    let vmm = Vmm::probe().start();
    vmm.put("/boot-source", json!({"kernel_image_path": binary("coppice-probe")}));
    let sandbox = start_default(&vmm);
    ask_serial(&vmm, "dirty 500 1 1");
    let expected = ask_serial(&vmm, "sum");
    sandbox.checkpoint();
    ask_serial(&vmm, "dirty 500 2 2");
    sandbox.rollback();
    assert_eq!(ask_serial(&vmm, "sum"), expected);
    sandbox.verify();
    sandbox.fork(1)[0].verify();
    assert_refused(sandbox.try_post("exec", json!({"command": "state"})), "wrong_state", "vsock");
}

#[test]
fn a_drive_writes_through_to_its_file_and_so_refuses_checkpoints() {
    let vmm = Vmm::probe().start();
    add_drive(&vmm, false, false);
    let sandbox = boot_default(&vmm);
    sandbox.run("write 0 42");
    assert_eq!(first_word_on_host(&vmm), 42);
    let refusal = sandbox.try_post("checkpoint", json!({})).unwrap_err();
    assert!(refusal.to_string().contains("copy_on_write"), "{refusal}");
    assert_eq!(ask(&sandbox, "read 0"), 42);
}

#[test]
fn a_copy_on_write_drive_rolls_back_and_never_changes_its_file() {
    let vmm = Vmm::probe().start();
    add_drive(&vmm, false, true);
    let sandbox = boot_default(&vmm);
    sandbox.run("write 0 1");
    sandbox.checkpoint();
    sandbox.run("write 0 2");
    sandbox.rollback();
    assert_eq!((ask(&sandbox, "read 0"), first_word_on_host(&vmm)), (1, original_sector(0)));
}

#[test]
fn a_read_only_drive_refuses_writes_and_sectors_past_its_end() {
    let vmm = Vmm::probe().start();
    add_drive(&vmm, true, false);
    let sandbox = boot_default(&vmm);
    for command in ["write 0 1".into(), format!("read {SECTORS}")] {
        assert_eq!(sandbox.exec(json!({"command": command})).exit_code, 2, "{command}");
    }
    assert_eq!(ask(&sandbox, "read 0"), original_sector(0));
    sandbox.checkpoint();
}

#[test]
fn the_process_exits_when_its_only_guest_reboots_or_powers_off() {
    for ending in ["reset\n", "poweroff\n"] {
        let vmm = Vmm::probe().start();
        boot_default(&vmm);
        vmm.serial_write(ending);
        assert_eq!(vmm.wait_for_exit().code(), Some(0), "after {ending}");
    }
}

#[test]
fn the_process_outlives_a_guest_that_has_a_checkpoint_or_company() {
    for has_checkpoint in [true, false] {
        let vmm = Vmm::probe().start();
        let sandbox = boot_default(&vmm);
        let survivor = if has_checkpoint { sandbox.clone() } else { vmm.create() };
        survivor.checkpoint();
        vmm.serial_write("poweroff\n");
        wait_until("the guest to stop", || sandbox.state() == "stopped");
        linger();
        survivor.rollback();
        assert_eq!(survivor.run("echo alive"), "alive");
    }
}

#[test]
fn a_shutdown_or_sigterm_ends_the_process_in_the_middle_of_a_call() {
    for by_signal in [false, true] {
        let vmm = Vmm::probe().start();
        let _call = occupy(&vmm.create());
        if by_signal {
            kill_process(Pid::from_raw(vmm.pid().try_into().unwrap()).unwrap(), Signal::TERM)
                .unwrap();
        } else {
            vmm.post("/v1/shutdown", json!({}));
        }
        assert!(vmm.wait_for_exit().success() || by_signal);
        assert!(!vmm.socket().exists());
    }
}

#[test]
fn requests_in_the_wrong_state_are_refused_with_400() {
    let vmm = Vmm::probe().start();
    let start = json!({"action_type": "InstanceStart"});
    assert_400(vmm.try_request("PUT", "/actions", start.clone()), "boot");
    assert_400(vmm.try_request("PATCH", "/vm", json!({"state": "Paused"})), "start");
    assert_400(vmm.try_request("PUT", "/actions", json!({"action_type": "Dance"})), "Dance");

    let sandbox = boot_default(&vmm);
    for (path, body) in [
        ("/actions", start),
        ("/machine-config", json!({"vcpu_count": 1, "mem_size_mib": 64})),
        ("/boot-source", json!({"kernel_image_path": binary("coppice-probe")})),
        ("/entropy", json!({})),
    ] {
        assert_400(vmm.try_request("PUT", path, body), "start");
    }
    set_state(&vmm, "Paused");
    assert_refused(sandbox.try_post("exec", json!({"command": "state"})), "wrong_state", "paused");
    set_state(&vmm, "Resumed");
    assert_eq!(sandbox.run("echo alive"), "alive");
}
