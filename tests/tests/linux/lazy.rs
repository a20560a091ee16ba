//! A balloon over memory that is paged in.

use coppice_tests::{Handler, Sandbox, Vmm, folders, json, number, wait_until};

use crate::support::{Guest, monitor};

const CHECK: &str = "md5sum /dev/shm/kept";

/// Takes pages that held data in the snapshot, gives them back, and has the guest use them.
fn squeeze(sandbox: &Sandbox, kept: &str) {
    for amount in [48, 0] {
        sandbox.vmm.request("PATCH", "/balloon", json!({"amount_mib": amount}));
        let actual = || number(&sandbox.vmm.get("/balloon/statistics")["actual_mib"]);
        wait_until("the balloon", || actual() == amount);
    }
    let reuse = "head -c 32M /dev/zero >/dev/shm/zeros; cmp -n 32M /dev/zero /dev/shm/zeros";
    assert!(sandbox.atomic(&format!("{reuse} && exit 9")).exit_code == 9);
    assert_eq!(sandbox.run(CHECK), kept);
    sandbox.assert_quiet_kernel();
}

#[test]
#[ignore = "boots Linux, and takes minutes in the lab"]
fn a_balloon_may_drop_pages_that_the_store_or_a_handler_serves() {
    let image = std::fs::read(folders::home().unwrap().join("images/default.json")).unwrap();
    let image: coppice_tests::Value = serde_json::from_slice(&image).unwrap();
    let source = Vmm::linux().flag("--store", "store").start();
    source.put("/machine-config", json!({"vcpu_count": 1, "mem_size_mib": 128}));
    let boot = json!({"kernel_image_path": image["kernel"], "initrd_path": image["initrd"]});
    source.put("/boot-source", boot);
    let root = json!({
        "drive_id": "root", "path_on_host": image["rootfs"], "is_root_device": true,
        "is_read_only": false, "copy_on_write": true,
    });
    source.put("/drives/root", root);
    source.put("/vsock", json!({"guest_cid": 3, "uds_path": "vsock.sock"}));
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 60});
    source.put("/balloon", balloon);
    source.put("/actions", json!({"action_type": "InstanceStart"}));
    let sandbox = source.sandbox("default");
    sandbox.run("cd /dev/shm; head -c 1M /dev/urandom >kept; yes | head -c 32M >gone; rm gone");
    let kept = sandbox.run(CHECK);
    let saved = sandbox.checkpoint().id;
    source.post(&format!("/v1/snapshots/{saved}/persist"), json!({}));
    let [state, memory, socket] =
        ["state", "memory", "uffd"].map(|name| source.folder().join(name));
    source.request("PATCH", "/vm", json!({"state": "Paused"}));
    source.put("/snapshot/create", json!({"snapshot_path": state, "mem_file_path": memory}));

    let vmm = source.stop().start();
    squeeze(&vmm.create_with(json!({"snapshot": saved, "name": "default"})), &kept);
    vmm.sandbox("default").verify();
    assert!(vmm.metric(r#"coppice_lazy_pages_total{cause="fault"}"#) > 0.0);

    let other = monitor();
    let handler = Handler::start(&socket, &memory);
    let backend = json!({"backend_type": "Uffd", "backend_path": socket});
    let load = json!({"snapshot_path": state, "mem_backend": backend, "resume_vm": true});
    other.put("/snapshot/load", load);
    squeeze(&other.sandbox("default"), &kept);
    assert!(handler.served() > 0);
}
