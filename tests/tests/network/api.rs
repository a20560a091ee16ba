//! The policy as a setting, and the audit log as a file. The probe sends no packet.

use std::fs::{self, File};

use crate::support::*;

#[test]
fn a_policy_is_the_sandboxs_own_through_forks_rollbacks_and_crashes() {
    let vmm = Vmm::probe().flag("--store", "store").start();
    assert_eq!(vmm.create().info()["network"], "none");
    let sandbox = vmm.create_with(json!({"name": "box", "network": "open"}));
    let before = sandbox.checkpoint_with(json!({"name": "before"}));
    assert_eq!(vmm.create_with(json!({"snapshot": "before"})).info()["network"], "none");

    let list = json!(["*.example.com", "Example.org:443", "10.1.0.0/16", "[fd00::1]:80"]);
    sandbox.suspend();
    set_network(&sandbox, list.clone());
    assert_eq!(sandbox.state(), "suspended");
    sandbox.rollback_to(&before.id);
    let child = sandbox.fork_with(json!({"name": "child"})).remove(0);
    assert_eq!([&sandbox.info()["network"], &child.info()["network"]], [&list; 2]);

    // It runs, so the store has an earlier state of it.
    child.suspend();
    sandbox.run("state");
    set_network(&sandbox, json!("none"));
    let vmm = vmm.stop().start();
    assert_eq!(vmm.sandbox("box").info()["network"], "none");
    assert_eq!(vmm.sandbox("child").info()["network"], list);
}

#[test]
fn a_policy_that_may_not_have_reached_the_store_is_not_acknowledged() {
    let vmm = Vmm::probe().flag("--store", "store").start();
    let sandbox = vmm.create_with(json!({"network": "open"}));
    sandbox.suspend();
    // Now its record can be neither found nor ruled out.
    let shelf = vmm.folder().join("store/sandboxes");
    std::fs::rename(&shelf, shelf.with_extension("aside")).unwrap();
    std::fs::write(&shelf, "").unwrap();
    let route = format!("{}/network", sandbox.path());
    let closed = vmm.try_request("PUT", &route, json!({"network": "none"}));
    assert_refused(closed, "internal", "has changed, but not in the store");
}

#[test]
fn a_mistaken_policy_is_refused_with_its_cause_and_changes_nothing() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create_with(json!({"network": ["example.com"]}));
    let put = |body| vmm.try_request("PUT", &format!("{}/network", sandbox.path()), body);
    for (network, cause) in [
        (json!("example.com"), "or a list"),
        (json!(true), "or a list"),
        (json!([80]), "list of strings"),
        (json!(["ok.example", "https://example.com"]), "\"https://example.com\""),
        (json!(vec!["a"; 2000]), "at most 1024"),
    ] {
        assert_refused(vmm.try_create(json!({"network": network})), "bad_request", cause);
        assert_refused(put(json!({"network": network})), "bad_request", cause);
    }
    assert_refused(put(json!({"network": null})), "bad_request", "network");
    assert_refused(vmm.try_create(json!({"taps": {"uplink": "t"}})), "bad_request", "interface");
    assert_eq!(sandbox.info()["network"], json!(["example.com"]));
    assert_eq!(vmm.sandboxes().len(), 1);
}

#[test]
fn a_network_that_could_not_work_is_refused_with_the_reason() {
    let open = json!({"network": "open"});
    let vmm = Vmm::probe().switch("--no-network").start();
    assert_refused(vmm.try_create(open.clone()), "internal", "--no-network");
    assert!(descendants_named(vmm.pid(), "coppice-net").is_empty());

    let vmm = Vmm::probe().start();
    vmm.put("/boot-source", json!({"kernel_image_path": binary("coppice-probe")}));
    vmm.put("/actions", json!({"action_type": "InstanceStart"}));
    let put = vmm.try_request("PUT", "/v1/sandboxes/default/network", open);
    assert_refused(put, "wrong_state", "no uplink");
}

#[test]
fn a_helper_that_has_ended_is_started_again_when_it_is_needed() {
    let vmm = Vmm::probe().start();
    for _ in 0..3 {
        kill(helper_of(&vmm));
        vmm.create_with(json!({"network": "open"})).run("state");
        wait_until("another", || descendants_named(vmm.pid(), "coppice-net").len() == 1);
    }
}

#[test]
fn the_helper_is_confined_and_ends_with_its_monitor() {
    let vmm = Vmm::probe().start();
    let status = format!("/proc/{}/status", helper_of(&vmm));
    let says = |line: &str| fs::read_to_string(&status).is_ok_and(|status| status.contains(line));
    wait_until("its filter", || says("Seccomp:\t2"));
    assert!(says("NoNewPrivs:\t1") && says("CapPrm:\t0000000000000000"));
    drop(vmm);
    wait_until("the helper to end", || !says("Name:\tcoppice-net") || says("State:\tZ"));
}

#[test]
fn the_audit_log_is_read_by_sandbox_across_its_rotation_and_past_damage() {
    let vmm = Vmm::probe().flag("--audit-log", "audit.jsonl").start();
    let [log, older] = ["audit.jsonl", "audit.jsonl.1"].map(|name| vmm.folder().join(name));
    let sandboxes = ["a", "b"].map(|name| vmm.create_with(json!({"name": name})));
    let deny = |sandbox: usize, tool: &str| {
        let call = sandboxes[sandbox].try_post(&format!("tools/{tool}"), json!({}));
        assert_refused(call, "not_found", tool);
    };
    // The hole reads as a line of zeros, as after a power loss.
    let fill = || File::options().write(true).open(&log).unwrap().set_len(64 << 20).unwrap();
    let tools = |query: &str| {
        audit(&vmm, query).iter().map(|entry| text(&entry["tool"])).collect::<String>()
    };

    deny(0, "1");
    deny(1, "2");
    fill();
    deny(0, "3");
    deny(1, "4");
    assert!(log.metadata().unwrap().len() < 1000 && older.metadata().unwrap().len() == 64 << 20);
    assert_eq!(
        ["", "limit=3", "limit=0", "sandbox=a", "sandbox=b&limit=1"].map(tools),
        ["1234", "234", "", "13", "4"]
    );

    fill();
    deny(0, "5");
    sandboxes[0].delete();
    assert_eq!(
        ["", "sandbox=a", &format!("sandbox={}", sandboxes[0].id)].map(tools),
        ["345", "35", "35"]
    );
    for (query, cause) in [("limit=-1", "number"), ("limit=10001", "at most"), ("box=a", "box")] {
        assert_refused(
            vmm.try_request("GET", &format!("/v1/audit?{query}"), Value::Null),
            "bad_request",
            cause,
        );
    }
}

#[test]
fn adding_rules_is_one_step_which_neither_loses_nor_revives_another() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create_with(json!({"name": "box", "network": ["revoked.example"]}));
    let user = User::of(&vmm);
    let add = |n| user.command(&format!("network box --add {n}.example")).spawn().unwrap();
    let finish =
        |adding: std::process::Child| assert!(adding.wait_with_output().unwrap().status.success());
    let adding: Vec<_> = (0..8).map(add).collect();
    set_network(&sandbox, json!("none"));
    adding.into_iter().for_each(finish);
    assert!(!sandbox.info()["network"].to_string().contains("revoked"));

    set_network(&sandbox, json!("none"));
    (0..16).map(add).collect::<Vec<_>>().into_iter().for_each(finish);
    assert_eq!(sandbox.info()["network"].as_array().unwrap().len(), 16);
}
