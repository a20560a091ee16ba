//! The host's side of the metadata service, CPU templates and `GET /vm/config`.

use std::fs;

use crate::support::*;

#[test]
fn metadata_is_read_from_a_file_patched_and_replaced_within_its_limit() {
    let builder = Vmm::probe();
    fs::write(builder.folder().join("m.json"), "\u{feff}{\"a\": {\"b\": 1, \"c\": null}}\r\n")
        .unwrap();
    let vmm = builder.flag("--metadata", "m.json").flag("--mmds-size-limit", 50).start();
    vmm.request("PATCH", "/mmds", json!({"a": {"b": null, "d": {"e": "f"}}}));
    let patched = json!({"a": {"c": null, "d": {"e": "f"}}});
    assert_eq!(vmm.get("/mmds"), patched);

    let refusal = vmm.try_request("PATCH", "/mmds", json!({"g": "x".repeat(30)})).unwrap_err();
    assert!(matches!(refusal, Error::Api { status: 413, .. }), "{refusal:?}");
    assert_eq!(vmm.get("/mmds"), patched);
    vmm.put("/mmds", json!({"h": []}));
    assert_400(vmm.try_request("PUT", "/mmds", Value::Null), "empty");
    assert_eq!(vmm.get("/mmds"), json!({"h": []}));
}

#[test]
fn metadata_needs_a_document_to_patch_and_an_interface_to_be_served_on() {
    let vmm = Vmm::probe().start();
    assert_eq!(vmm.get("/mmds"), json!({}));
    assert_400(vmm.try_request("PATCH", "/mmds", json!({})), "PUT /mmds");
    let config = json!({"network_interfaces": ["eth7"], "ipv4_address": "169.254.77.1"});
    assert_400(vmm.try_request("PUT", "/mmds/config", config), "eth7");
}

#[test]
fn a_cpu_template_that_is_wrong_or_does_not_fit_is_named() {
    let vmm = Vmm::probe().start();
    configure_default(&vmm);
    let leaf = |leaf: &str, bitmap: &str| {
        let modifiers = json!([{"register": "ecx", "bitmap": bitmap}]);
        json!({"cpuid_modifiers": [{"leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": modifiers}]})
    };
    assert_400(vmm.try_request("PUT", "/cpu-config", leaf("one", "0b1")), "leaf");
    assert_400(vmm.try_request("PUT", "/cpu-config", leaf("0x1", "0b2")), "bitmap");
    for (template, cause) in [
        (leaf("0x1", "0b1xxxxx"), "lacks CPUID 0x1.0 ECX bits 0x20"),
        (leaf("0x777", "0b1"), "0x777"),
        (json!({"msr_modifiers": [{"addr": "0x12345", "bitmap": "0b1"}]}), "0x12345"),
        (json!({"kvm_capabilities": ["!1", "99999"]}), "99999"),
    ] {
        vmm.put("/cpu-config", template);
        assert_400(
            vmm.try_request("PUT", "/actions", json!({"action_type": "InstanceStart"})),
            cause,
        );
    }
    vmm.put("/cpu-config", leaf("0x1", "0b0x"));
    assert_eq!(start_default(&vmm).fork(1)[0].run("echo alive"), "alive");
    let odd = json!({"vcpu_count": 3, "mem_size_mib": 32, "smt": true});
    assert_400(Vmm::probe().start().try_request("PUT", "/machine-config", odd), "smt");
}

#[test]
fn the_reported_configuration_boots_the_same_machine_as_a_config_file() {
    let vmm = with_drive().start();
    vmm.put(
        "/drives/d",
        json!({"drive_id": "d", "path_on_host": "drive.img", "is_root_device": true}),
    );
    vmm.put("/cpu-config", json!({"msr_modifiers": [{"addr": "0x1a0", "bitmap": "0b0"}]}));
    boot_default(&vmm);
    let config = vmm.get("/vm/config");
    assert_eq!(config["cpu-config"]["msr_modifiers"][0]["addr"], "0x1a0");

    let builder = with_drive();
    fs::write(builder.folder().join("vm.json"), config.to_string()).unwrap();
    assert_eq!(builder.flag("--config-file", "vm.json").start().get("/vm/config"), config);
}
