//! Bad input gets an error that names the cause, and everything else carries on.

use std::fs;
use std::process::Command;

use crate::support::*;

/// Writes kernels that cannot boot, and returns each one's name with a word of the cause.
fn bad_kernels(vmm: &Vmm) -> [(&'static str, &'static str); 6] {
    const E_MACHINE: usize = 18;
    const AARCH64: u8 = 183;
    let probe = fs::read(binary("coppice-probe")).unwrap();
    let mut foreign = probe.clone();
    foreign[E_MACHINE] = AARCH64;
    let write = |name, contents: &[u8]| fs::write(vmm.folder().join(name), contents).unwrap();
    write("empty.bin", b"");
    write("prose.bin", &b"not a kernel\n".repeat(999));
    write("cut.bin", &probe[..4200]);
    write("foreign.bin", &foreign);
    fs::create_dir(vmm.folder().join("folder.bin")).unwrap();
    [
        ("missing.bin", "no such file"),
        ("empty.bin", "kernel"),
        ("prose.bin", "kernel"),
        ("cut.bin", "truncated"),
        ("foreign.bin", "x86"),
        ("folder.bin", "kernel"),
    ]
}

fn write_image(vmm: &Vmm, name: &str, contents: impl AsRef<[u8]>) {
    fs::write(vmm.folder().join(format!("images/{name}.json")), contents).unwrap();
}

#[test]
fn a_bad_kernel_is_refused_by_name_and_a_good_one_then_boots() {
    let vmm = Vmm::probe().start();
    for (name, cause) in bad_kernels(&vmm) {
        let kernel = vmm.folder().join(name);
        write_image(&vmm, "bad", json!({"kernel": kernel}).to_string());
        for word in [name, cause] {
            let start =
                |_| vmm.try_request("PUT", "/actions", json!({"action_type": "InstanceStart"}));
            let source =
                vmm.try_request("PUT", "/boot-source", json!({"kernel_image_path": kernel}));
            assert_400(source.and_then(start), word);
            assert_400(vmm.try_create(json!({"image": "bad"})), word);
        }
    }
    assert!(vmm.sandboxes().is_empty());
    assert_eq!(boot_default(&vmm).run("echo alive"), "alive");
}

#[test]
fn impossible_sizes_are_refused() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    for count in [json!(0), json!(33), json!(-1), json!(1.5), json!(u64::MAX), json!("two")] {
        assert_400(vmm.try_create(json!({"vcpus": count})), "vcpu");
        let machine = json!({"vcpu_count": count, "mem_size_mib": 32});
        assert_400(vmm.try_request("PUT", "/machine-config", machine), "vcpu");
    }
    for size in [json!(0), json!(-1), json!(1u64 << 44), json!(u64::MAX)] {
        assert_400(vmm.try_create(json!({"memory_mib": size})), "mem");
        let machine = json!({"vcpu_count": 1, "mem_size_mib": size});
        assert_400(vmm.try_request("PUT", "/machine-config", machine), "mem");
    }
    assert_400(vmm.try_create(json!({"memory_mib": 1})), "mem");
    assert_400(sandbox.try_post("fork", json!({"count": 0})), "count");
    let refusal = sandbox.try_post("fork", json!({"count": u32::MAX})).unwrap_err();
    assert!(matches!(refusal, Error::Api { status: 400 | 429, .. }), "{refusal:?}");
    assert_eq!((vmm.sandboxes().len(), sandbox.run("echo alive")), (1, "alive".into()));
}

#[test]
fn the_largest_times_overflow_nothing() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    for outcome in [
        sandbox.try_post("exec", json!({"command": "echo", "timeout_ms": u64::MAX})),
        sandbox.try_post("checkpoint", json!({"ttl_ms": u64::MAX})),
        sandbox.try_post("fork", json!({"ttl_ms": u64::MAX})),
    ] {
        assert!(matches!(outcome, Ok(_) | Err(Error::Api { status: 400, .. })), "{outcome:?}");
    }
    assert_eq!(sandbox.run("echo alive"), "alive");
}

#[test]
fn unknown_ids_names_and_images_are_not_found() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    for id in ["sb-0123456789abcdef", "nobody"] {
        let ghost = vmm.sandbox(id);
        assert_refused(ghost.try_post("exec", json!({"command": "state"})), "not_found", id);
        for action in ["checkpoint", "rollback", "fork", "suspend", "verify"] {
            assert_refused(ghost.try_post(action, json!({})), "not_found", id);
        }
        for path in [ghost.path(), format!("/v1/snapshots/{id}")] {
            for method in ["GET", "DELETE"] {
                assert_refused(vmm.try_request(method, &path, Value::Null), "not_found", id);
            }
        }
        assert_refused(sandbox.try_post("rollback", json!({"snapshot": id})), "not_found", id);
        assert_refused(vmm.try_create(json!({"snapshot": id})), "not_found", id);
    }
    assert_refused(vmm.try_create(json!({"image": "nothing"})), "not_found", "nothing");
    assert_refused(sandbox.try_post("dance", json!({})), "not_found", "dance");
}

#[test]
fn an_image_name_cannot_reach_outside_the_images_folder() {
    let vmm = Vmm::probe().start();
    write_image(&vmm, "../outside", json!({"kernel": binary("coppice-probe")}).to_string());
    for name in [json!("../outside"), json!(vmm.folder().join("outside"))] {
        let refusal = vmm.try_create(json!({"image": name})).unwrap_err();
        assert!(matches!(refusal, Error::Api { status: 400 | 404, .. }), "{refusal:?}");
    }
}

#[test]
fn a_request_that_makes_no_sense_is_refused_by_its_field() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    for (body, field) in [
        (json!({}), "argv"),
        (json!({"argv": []}), "argv"),
        (json!({"argv": "echo"}), "argv"),
        (json!({"argv": ["echo"], "command": "echo"}), "command"),
        (json!({"command": "echo", "atomik": true}), "atomik"),
        (json!({"command": "echo", "timeout_ms": -1}), "timeout_ms"),
        (json!({"command": "echo", "encoding": "morse"}), "encoding"),
        (json!({"command": "echo", "encoding": "base64", "stdin": "!"}), "base64"),
    ] {
        assert_refused(sandbox.try_post("exec", body), "bad_request", field);
    }
    let id = sandbox.checkpoint().id;
    assert_400(vmm.try_create(json!({"image": "default", "snapshot": id})), "snapshot");
    assert_400(vmm.try_create(json!({"snapshot": id, "vcpus": 2})), "vcpus");
    assert_400(sandbox.try_post("fork", json!({"count": 2, "vsock_paths": ["a"]})), "vsock_paths");
}

#[test]
fn nulls_are_like_absent_fields() {
    let vmm = Vmm::probe().start();
    let nulls =
        |fields: &str| -> Value { fields.split(' ').map(|field| (field, Value::Null)).collect() };
    let sandbox =
        vmm.create_with(nulls("image snapshot vcpus memory_mib name labels ttl_ms suspended"));
    let mut call = nulls("argv stdin env cwd user timeout_ms atomic encoding");
    call["command"] = json!("echo fine");
    assert_eq!(sandbox.exec(call).success(), "fine");
    assert_eq!(sandbox.fork_with(nulls("count vsock_paths name labels")).len(), 1);
    sandbox.post("checkpoint", Value::Null);
}

#[test]
fn an_image_file_works_as_people_save_it_and_is_named_when_it_is_wrong() {
    let vmm = Vmm::probe().start();
    fs::copy(binary("coppice-probe"), vmm.folder().join("images/my kernel")).unwrap();
    let saved =
        "\u{feff}{\r\n\"kernel\": \"my kernel\",\r\n\"rootfs\": null, \"warm\": null\r\n}\r\n";
    write_image(&vmm, "saved", saved);
    assert_eq!(vmm.create_with(json!({"image": "saved"})).run("echo fine"), "fine");

    for contents in ["", "{", "{}", r#"{"kernel": "my kernel", "colour": 1}"#] {
        write_image(&vmm, "wrong", contents);
        assert_400(vmm.try_create(json!({"image": "wrong"})), "wrong.json");
    }
}

#[test]
fn too_little_memory_to_start_in_is_the_requests_fault() {
    let vmm = Vmm::probe().start();
    assert_400(vmm.try_create(json!({"memory_mib": 2})), "did not start in 2 MiB");
}

#[test]
fn an_image_whose_guest_dies_while_warming_is_an_error_and_is_not_kept() {
    let image = json!({"kernel": binary("coppice-probe"), "warm": [["crash"]]});
    let vmm = Vmm::probe().image("doomed", image).start();
    for _ in 0..2 {
        assert_refused(vmm.try_create(json!({"image": "doomed"})), "guest_failed", "crash");
    }
    assert!(vmm.sandboxes().is_empty() && vmm.snapshots().is_empty());
}

#[test]
fn a_socket_path_that_is_taken_or_too_long_is_an_error_and_a_live_socket_stays() {
    let vmm = Vmm::probe().start();
    for socket in [vmm.socket(), vmm.folder().join("x".repeat(120))] {
        let second =
            Command::new(binary("coppice-vmm")).arg("--api-sock").arg(&socket).output().unwrap();
        let stderr = String::from_utf8_lossy(&second.stderr);
        assert!(!second.status.success() && stderr.contains(socket.to_str().unwrap()), "{stderr}");
    }
    vmm.connect().get("/version").unwrap();
}
