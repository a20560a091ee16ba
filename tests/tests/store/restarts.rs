//! What outlives a monitor.

use std::process::Command;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_named_snapshot_and_its_ancestors_outlive_sigkill() {
    let vmm = with_store().start();
    let sandbox = vmm.create();
    change(&sandbox, LARGE, 1);
    let parent = Saved::unnamed(&sandbox);
    let child = Saved::persisted(&sandbox, SMALL, 2);
    change(&sandbox, SMALL, 3);
    let passing = Saved::unnamed(&sandbox);
    assert_eq!(vmm.get(&parent.route())["durable"], true);
    assert_eq!(vmm.get(&passing.route())["durable"], false);

    let vmm = vmm.stop().start();
    assert_eq!(vmm.get("/v1/snapshots/saved-2")["parent"], parent.id);
    child.check(&vmm);
    parent.check(&vmm);
    assert_refused(passing.try_open(&vmm), "not_found", &passing.id);
}

#[test]
fn a_suspended_sandbox_outlives_sigkill_as_last_written_and_a_deleted_one_stays_gone() {
    let vmm = with_store().start();
    let kept = vmm.create_with(json!({"name": "kept"}));
    let deleted = vmm.create();
    change(&kept, LARGE, 1);
    let written = contents(&kept);
    kept.suspend();
    change(&kept, SMALL, 2);
    deleted.suspend();
    deleted.delete();

    let vmm = vmm.stop().start();
    assert_eq!(vmm.sandboxes().len(), 1);
    assert_eq!(vmm.sandbox("kept").state(), "suspended");
    assert!(reports_loss(&vmm.sandbox("kept")));
    assert_eq!(contents(&vmm.sandbox("kept")), written);
}

fn identities(list: Vec<Value>) -> Vec<String> {
    let fields = ["id", "name", "labels", "parent", "snapshot", "image", "suspend_when_busy"];
    let identity = |item: &Value| {
        format!("{:?} {}", fields.map(|name| &item[name]), item["expires_in_ms"].is_null())
    };
    list.iter().map(identity).collect()
}

#[test]
fn sigterm_and_shutdown_keep_every_sandbox_and_snapshot() {
    let mut vmm = with_store().start();
    let tags = json!({"name": "box", "labels": {"a": "b"}, "ttl_ms": 3_600_000, "suspend_when_busy": true});
    let named = vmm.create_with(tags);
    change(&named, LARGE, 1);
    let base = contents(&named);
    named.checkpoint_with(json!({"labels": {"c": "d"}, "ttl_ms": 7_200_000}));
    change(&named, SMALL, 2);
    let unnamed = vmm.create();
    change(&unnamed, SMALL, 3);
    unnamed.fork_with(json!({"count": 2, "suspended": true}));

    for by_signal in [true, false] {
        let ids: Vec<_> = vmm.sandboxes().iter().map(|sandbox| text(&sandbox["id"])).collect();
        let held = |vmm: &Vmm| -> Vec<_> {
            let each = ids.iter().map(|id| vmm.sandbox(id));
            each.map(|sandbox| (contents(&sandbox), sandbox.run("hostname"))).collect()
        };
        let before = held(&vmm);
        let lists = |vmm: &Vmm| (identities(vmm.sandboxes()), identities(vmm.snapshots()));
        let listed = lists(&vmm);
        let left = number(&vmm.sandbox("box").info()["expires_in_ms"]);
        if by_signal {
            vmm.signal(Signal::TERM);
        } else {
            vmm.post("/v1/shutdown", json!({}));
        }
        assert_eq!(vmm.wait_for_exit().code(), Some(0));
        assert!(!vmm.socket().exists());

        vmm = vmm.stop().start();
        assert_eq!(lists(&vmm), listed);
        assert!((3_000_000..=left).contains(&number(&vmm.sandbox("box").info()["expires_in_ms"])));
        assert_eq!(held(&vmm), before);
    }
    vmm.sandbox("box").rollback();
    assert_eq!(contents(&vmm.sandbox("box")), base);
}

#[test]
fn sigterm_does_not_wait_for_a_call_that_never_ends() {
    let vmm = with_store().start();
    let sandbox = vmm.create_with(json!({"name": "busy"}));
    change(&sandbox, SMALL, 1);
    let held = contents(&sandbox);
    let _call = sandbox.begin("exec", json!({"command": "flood 5; sleep 0xffffffffffff"}));
    wait_until("the call to start", || sandbox.console().ends_with("abcde\n"));
    vmm.signal(Signal::TERM);
    assert_eq!(vmm.wait_for_exit().code(), Some(0));
    assert_eq!(contents(&vmm.stop().start().sandbox("busy")), held);
}

#[test]
fn a_lifetime_runs_on_while_no_monitor_does() {
    let vmm = with_store().start();
    vmm.create_with(json!({"ttl_ms": scaled_ms(1500)})).suspend();
    let stopped = vmm.stop();
    std::thread::sleep(scaled(1.5));
    let vmm = stopped.start();
    assert!(vmm.sandboxes().iter().all(|sandbox| sandbox["expires_in_ms"] == 0));
    wait_until("its record to go", || files(&vmm.folder().join("store/sandboxes")).is_empty());
}

#[test]
fn a_second_monitor_on_one_store_is_refused_and_harms_nothing() {
    let vmm = with_store().start();
    let saved = Saved::persisted(&vmm.create(), SMALL, 1);
    let store = vmm.folder().join("store");
    vmm.connect().put_bytes(&format!("/v1/layers/{}/0", "a".repeat(32)), b"begun").unwrap();
    let staged = files(&store.join("tmp"));

    let mut second = Command::new(binary("coppice-vmm"));
    second.arg("--store").arg(&store).arg("--api-sock").arg(vmm.folder().join("second.sock"));
    Ran::from(second.output().unwrap()).ends(1, store.to_str().unwrap());
    assert_eq!(files(&store.join("tmp")), staged);
    saved.check(&vmm.stop().start());
}

#[test]
fn with_no_store_persist_says_what_is_missing() {
    let vmm = with_drive().start();
    assert_refused(Saved::new(&vmm.create(), "one").persist(&vmm), "wrong_state", "store");
}
