//! Which snapshot a name, or no name, means, and how long one stays.

use crate::support::*;

fn save(sandbox: &Sandbox, value: u64, name: &str) -> String {
    sandbox.run(&format!("dirty 1 1 {value}"));
    sandbox.checkpoint_with(json!({"name": name})).id
}

#[test]
fn each_sandbox_has_its_own_names_and_its_ancestors() {
    let vmm = Vmm::probe().flag("--store", "store").start();
    let first = vmm.create_with(json!({"name": "first"}));
    let second = vmm.create_with(json!({"name": "second"}));
    let ids = [save(&first, 1, "good"), save(&second, 2, "good")];
    assert_refused(first.try_post("checkpoint", json!({"name": "good"})), "conflict", "good");
    save(&first, 3, "unique");
    second.fork_with(json!({"name": "child"}));
    save(&second.fork_with(json!({"name": "rival"}))[0], 4, "good");

    vmm.post("/v1/shutdown", json!({}));
    vmm.wait_for_exit();
    let vmm = vmm.stop().start();
    for (name, value) in [("first", 1), ("second", 2), ("child", 2), ("rival", 4)] {
        let sandbox = vmm.sandbox(name);
        sandbox.run("dirty 1 1 9");
        sandbox.rollback_to("good");
        assert_eq!(ask(&sandbox, "state"), value, "{name}");
    }
    let stranger = vmm.create();
    for id in &ids {
        assert_refused(stranger.try_post("rollback", json!({"snapshot": "good"})), "conflict", id);
        assert_refused(vmm.try_create(json!({"snapshot": "good"})), "conflict", id);
        let deleted = vmm.try_request("DELETE", "/v1/snapshots/good", Value::Null);
        assert_refused(deleted, "conflict", id);
    }
    assert_eq!(vmm.get("/v1/sandboxes/child/snapshots/good")["id"], ids[1]);
    assert_eq!(ask(&vmm.create_with(json!({"snapshot": "unique"})), "state"), 3);
}

#[test]
fn a_bare_rollback_goes_to_the_users_last_checkpoint_and_says_which() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let whole = save(&sandbox, 1, "whole");
    sandbox.run("dirty 1 1 2");
    let fork = sandbox.fork(1).remove(0);
    sandbox.atomic("dirty 1 1 3").success();
    sandbox.suspend();

    let reply = sandbox.post("rollback", json!({}));
    assert_eq!([&reply["snapshot"], &reply["name"]], [whole.as_str(), "whole"]);
    assert_eq!(ask(&sandbox, "state"), 1);
    fork.run("dirty 1 1 4");
    fork.rollback();
    assert_eq!(ask(&fork, "state"), 2);
    User::of(&vmm).try_run(&format!("rollback {}", sandbox.id)).ends(0, "rolled back to whole");
}

#[test]
fn a_checkpoint_under_a_lease_outlasts_its_sandbox_and_ends_with_the_lease() {
    let vmm = Vmm::probe().start();
    let mut owner = vmm.connect();
    let lease = owner.post("/v1/leases", &json!({})).unwrap()["id"].clone();
    let sandbox = vmm.create();
    sandbox.run("dirty 1 1 7");
    let held = sandbox.checkpoint_with(json!({"lease": lease})).id;
    sandbox.delete();

    let copy = vmm.create_with(json!({"snapshot": held}));
    assert_eq!(ask(&copy, "state"), 7);
    copy.delete();
    drop(owner);
    wait_until("it to go", || vmm.snapshots().iter().all(|snapshot| snapshot["id"] != held));
}
