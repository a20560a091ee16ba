//! Names, labels, times to live, and what deleting frees.

use rustix::process::Signal;

use crate::model::Model;
use crate::support::*;

fn snapshot(vmm: &Vmm, id: &str) -> Result<Value, Error> {
    vmm.try_request("GET", &format!("/v1/snapshots/{id}"), Value::Null)
}

#[test]
fn a_name_stands_for_an_id_and_is_free_again_after_deletion() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create_with(json!({"name": "web-1.a_b"}));
    assert_eq!(vmm.sandbox("web-1.a_b").info()["id"], sandbox.id);
    assert_refused(vmm.try_create(json!({"name": "web-1.a_b"})), "conflict", "web-1.a_b");
    assert_refused(sandbox.try_post("fork", json!({"name": "web-1.a_b"})), "conflict", "web-1.a_b");
    assert_eq!(vmm.sandboxes().len(), 1);

    let saved = sandbox.checkpoint_with(json!({"name": "base"}));
    assert_eq!(sandbox.rollback_to("base").id, saved.id);
    sandbox.delete();
    let again = vmm.create_with(json!({"name": "web-1.a_b", "snapshot": "base"}));
    assert_ne!(again.id, sandbox.id);
}

#[test]
fn names_that_could_be_mistaken_for_something_else_are_refused() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    for name in ["", "a/b", "..", "-a", "a b", "a\nb", "é", "sb-12", "sn-12", &"a".repeat(64)] {
        assert_refused(vmm.try_create(json!({"name": name})), "bad_request", "name");
        assert_refused(
            sandbox.try_post("checkpoint", json!({"name": name})),
            "bad_request",
            "name",
        );
    }
    assert_refused(
        sandbox.try_post("fork", json!({"count": 2, "name": "a"})),
        "bad_request",
        "name",
    );
}

#[test]
fn labels_come_back_as_they_were_given() {
    let vmm = Vmm::probe().start();
    let labels = json!({"team": "a \"b\"\n\\ é", "empty": ""});
    let sandbox = vmm.create_with(json!({"labels": labels}));
    assert_eq!(vmm.sandboxes()[0]["labels"], labels);
    let child = sandbox.fork_with(json!({"labels": {"try": "1"}})).remove(0);
    assert_eq!(child.info()["labels"]["try"], "1");
    let saved = sandbox.checkpoint_with(json!({"labels": labels}));
    assert_eq!(snapshot(&vmm, &saved.id).unwrap()["labels"], labels);
}

#[test]
fn what_has_a_time_to_live_goes_when_it_is_up_and_nothing_else_does() {
    let vmm = Vmm::probe().start();
    let lasting = vmm.create_with(json!({"ttl_ms": 3_600_000}));
    assert!((1..=3_600_000).contains(&number(&lasting.info()["expires_in_ms"])));
    lasting.checkpoint_with(json!({"name": "brief", "ttl_ms": 100}));
    lasting.checkpoint_with(json!({"name": "lasting"}));
    vmm.create_with(json!({"ttl_ms": 100}));
    lasting.fork_with(json!({"count": 2, "ttl_ms": 100, "suspended": true}));

    wait_until("them to expire", || vmm.sandboxes().len() == 1 && snapshot(&vmm, "brief").is_err());
    lasting.rollback_to("lasting");
    assert_eq!(lasting.run("echo alive"), "alive");
}

#[test]
fn removing_a_sandbox_keeps_only_its_named_snapshots() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    sandbox.run("dirty 10 1 1");
    let unnamed = sandbox.checkpoint();
    sandbox.run("dirty 10 2 2");
    let expected = sandbox.run("sum");
    let named = sandbox.checkpoint_with(json!({"name": "kept"}));
    assert_eq!(snapshot(&vmm, "kept").unwrap()["parent"], unnamed.id);
    sandbox.delete();

    assert_refused(snapshot(&vmm, &unnamed.id), "not_found", &unnamed.id);
    let [root, kept] = &vmm.snapshots()[..] else { panic!("{:?}", vmm.snapshots()) };
    assert_eq!((&kept["id"], &kept["parent"]), (&json!(named.id), &root["id"]));
    assert_eq!(vmm.create_with(json!({"snapshot": "kept"})).run("sum"), expected);
}

#[test]
fn forking_and_deleting_over_and_over_does_not_grow_the_tree() {
    let vmm = Vmm::probe().start();
    let parent = vmm.create();
    for value in 0..rounds(50, 5) {
        parent.run(&format!("dirty 10 1 {value}"));
        parent.fork(2).iter().for_each(Sandbox::delete);
    }
    assert!(vmm.snapshots().len() <= 2, "{:?}", vmm.snapshots());
}

#[test]
fn a_sandbox_can_still_roll_back_to_the_deleted_snapshot_that_it_stands_on() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    sandbox.run("dirty 10 1 1");
    let saved = sandbox.checkpoint();
    vmm.delete(&format!("/v1/snapshots/{}", saved.id));
    sandbox.run("dirty 10 1 2");
    assert_refused(
        sandbox.try_post("rollback", json!({"snapshot": saved.id})),
        "not_found",
        &saved.id,
    );
    assert!(sandbox.post("rollback", json!({}))["snapshot"].is_null());
    assert_eq!(ask(&sandbox, "state"), 1);
}

#[test]
fn deleting_from_the_middle_of_a_chain_frees_exactly_the_pages_that_nothing_else_needs() {
    const STEP: u64 = 32 * PAGES_PER_MIB;
    let vmm = Vmm::probe().flag("--spares", 0).start();
    let sandbox = vmm.create();
    let mut model = Model::new(&sandbox);
    // The last snapshot overwrites half of the middle one's pages, and still needs the rest.
    let mut chain = Vec::new();
    for (name, count, value) in [("first", STEP, 1), ("middle", 2 * STEP, 2), ("last", STEP, 3)] {
        model.dirty(&sandbox, count, 1, value);
        sandbox.checkpoint_with(json!({"name": name}));
        chain.push((name, model.clone()));
    }
    sandbox.delete();
    wait_until("its VM to go", || vmm.usage().vms == 0);
    let counted = snapshot_bytes(&vmm);
    let before = vmm.usage();

    vmm.delete("/v1/snapshots/middle");
    let exactly = STEP * 4096..=(STEP + SLACK) * 4096;
    eventually(|| {
        let freed = counted.saturating_sub(snapshot_bytes(&vmm));
        exactly
            .contains(&freed)
            .then_some(())
            .ok_or(format!("the metrics show {freed} bytes freed"))
    });
    wait_for_usage(&vmm, before, |now| now.memfd_bytes + STEP * 4096 <= before.memfd_bytes);

    assert_eq!(snapshot(&vmm, "last").unwrap()["parent"], snapshot(&vmm, "first").unwrap()["id"]);
    for (name, model) in [&chain[0], &chain[2]] {
        model.check_memory(&vmm.create_with(json!({"snapshot": name})));
    }
}

#[test]
fn deleting_a_sandbox_ends_its_calls() {
    let vmm = Vmm::probe().start();
    for atomic in [false, true] {
        let sandbox = vmm.create();
        let mut call = start_call(&sandbox, "echo", WAIT, atomic);
        sandbox.delete();
        match call.receive() {
            Ok(reply) => assert_ne!(reply["exit_code"], 0),
            Err(error) => assert!(error.code().is_some(), "{error}"),
        }
    }
    assert!(vmm.sandboxes().is_empty());
}

#[test]
fn labels_and_lifetimes_can_change_and_outlast_a_crash() {
    let builder = Vmm::probe();
    let store = builder.folder().join("store");
    let vmm = builder.path_flag("--store", store).start();
    let update =
        |name: &str, body| vmm.try_request("PATCH", &format!("/v1/sandboxes/{name}"), body);
    for name in ["kept", "shortened", "resting"] {
        let labels = json!({"a": "1", "b": "2"});
        let sandbox = vmm.create_with(json!({"name": name, "ttl_ms": 3_600_000, "labels": labels}));
        sandbox.run("dirty 1 1 7");
        sandbox.suspend();
    }
    let kept = update("kept", json!({"keep": true, "labels": {"a": null, "c": "3"}})).unwrap();
    assert_eq!(kept["state"], "suspended");
    assert_refused(update("kept", json!({"keep": true, "ttl_ms": 1})), "bad_request", "not both");
    assert_refused(
        update("kept", json!({"labels": {"c": "x".repeat(5000)}})),
        "bad_request",
        "labels",
    );
    update("shortened", json!({"ttl_ms": 1})).unwrap();
    wait_until("it to expire", || vmm.sandboxes().len() == 2);

    let resting = vmm.sandbox("resting");
    let call = occupy(&resting);
    update("resting", json!({"ttl_ms": 1, "on_expiry": "suspend"})).unwrap();
    wait_until("its time to pass", || resting.info()["expires_in_ms"] == 0);
    assert_eq!(resting.state(), "running");
    drop(call);
    wait_until("it to be suspended", || resting.info()["expires_in_ms"].is_null());
    assert_eq!(resting.state(), "suspended");

    vmm.signal(Signal::KILL);
    let vmm = vmm.stop().start();
    let kept = vmm.sandbox("kept").info();
    assert_eq!(kept["labels"], json!({"b": "2", "c": "3"}));
    assert!(kept["expires_in_ms"].is_null());
    wait_until("it to expire again", || vmm.sandbox("resting").info()["expires_in_ms"].is_null());
}
