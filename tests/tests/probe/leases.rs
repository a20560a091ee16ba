//! Sandboxes that end with their owner's connection.

use crate::support::*;

fn lease(vmm: &Vmm) -> (Client, Value) {
    let mut owner = vmm.connect();
    let id = owner.post("/v1/leases", &json!({})).unwrap()["id"].clone();
    (owner, id)
}

fn names(vmm: &Vmm) -> Vec<String> {
    vmm.sandboxes().iter().map(|sandbox| text(&sandbox["name"])).collect()
}

fn with_store() -> Builder {
    let builder = Vmm::probe();
    let store = builder.folder().join("store");
    builder.path_flag("--store", store)
}

#[test]
fn closing_the_connection_deletes_exactly_what_is_under_its_lease() {
    let vmm = Vmm::probe().start();
    let (mut owner, id) = lease(&vmm);
    let (_other_owner, other) = lease(&vmm);
    assert_eq!(owner.post("/v1/leases", &json!({})).unwrap()["id"], id);
    let parent = vmm.create_with(json!({"name": "parent", "lease": id}));
    parent.checkpoint_with(json!({"name": "kept"}));
    parent.fork_with(json!({"name": "child", "lease": id}));
    parent.fork_with(json!({"name": "free"}));
    parent.fork_with(json!({"name": "other", "lease": other}));
    let detached = vmm.create_with(json!({"name": "detached", "lease": id}));
    assert_eq!(detached.info()["leased"], true);
    vmm.delete("/v1/sandboxes/detached/lease");
    assert_eq!(detached.info()["leased"], false);
    let mut call = occupy(&parent);

    drop(owner);
    assert_refused(call.receive(), "not_found", "deleted");
    wait_until("the lease to end", || names(&vmm) == ["free", "other", "detached"]);
    assert_refused(vmm.try_create(json!({"lease": id})), "not_found", "no lease");
    assert_refused(detached.try_post("fork", json!({"lease": id})), "not_found", "no lease");
    assert_refused(vmm.try_create(json!({"lease": "mine"})), "bad_request", "not an id");
    assert_eq!(vmm.get("/v1/snapshots/kept")["name"], "kept");
}

#[test]
fn a_store_brings_back_no_leased_sandbox_after_a_crash_or_a_shutdown() {
    for crash in [true, false] {
        let vmm = with_store().start();
        let (_owner, id) = lease(&vmm);
        for name in ["leased", "detached"] {
            vmm.create_with(json!({"name": name, "lease": id})).suspend();
        }
        vmm.delete("/v1/sandboxes/detached/lease");
        if !crash {
            vmm.post("/v1/shutdown", json!({}));
            vmm.wait_for_exit();
        }
        let vmm = vmm.stop().start();
        wait_until("the leased one to go", || names(&vmm) == ["detached"]);
    }
}
