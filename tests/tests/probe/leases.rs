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

fn renew(vmm: &Vmm, id: &Value) -> Client {
    let mut owner = vmm.connect();
    assert_eq!(owner.post("/v1/leases", &json!({"id": id})).unwrap()["id"], *id);
    owner
}

#[test]
fn a_lease_outlives_a_crash_or_a_shutdown_and_ends_with_the_connection_that_renews_it() {
    for crash in [true, false] {
        let vmm = with_store().start();
        let (owner, id) = lease(&vmm);
        for name in ["leased", "detached"] {
            let sandbox = vmm.create_with(json!({"name": name, "lease": id}));
            sandbox.run("dirty 1 1 7");
            sandbox.suspend();
        }
        // Its record is an earlier state's from here on.
        vmm.sandbox("detached").verify();
        vmm.delete("/v1/sandboxes/detached/lease");
        if !crash {
            vmm.post("/v1/shutdown", json!({}));
            vmm.wait_for_exit();
        }
        let vmm = vmm.stop().start();
        assert!(owner.is_closed());
        let [first, second] = [(); 2].map(|()| renew(&vmm, &id));
        drop(first);
        linger();
        assert_eq!(ask(&vmm.sandbox("leased"), "state"), 7);
        drop(second);
        wait_until("the leased one to go", || names(&vmm) == ["detached"]);
    }
}

#[test]
fn a_lease_that_nobody_renews_ends_and_takes_its_sandboxes_and_checkpoints() {
    let vmm = with_store().flag("--lease-grace-ms", scaled_ms(1000)).start();
    let [(_first, renewed), (_second, left)] = [(); 2].map(|()| lease(&vmm));
    let [kept, _] = [("renewed", &renewed), ("left", &left)].map(|(name, id)| {
        vmm.create_with(json!({"name": name, "lease": id}));
        let author = vmm.create();
        let checkpoint = author.checkpoint_with(json!({"lease": id}));
        author.delete();
        checkpoint.id
    });
    vmm.post("/v1/shutdown", json!({}));
    vmm.wait_for_exit();

    let vmm = vmm.stop().start();
    let _owner = renew(&vmm, &renewed);
    wait_until("the other to end", || names(&vmm) == ["renewed"]);
    let snapshots = vmm.snapshots();
    assert_eq!((snapshots.len(), text(&snapshots[1]["id"])), (2, kept));
}

#[test]
fn a_lease_that_lingers_can_be_taken_up_again_and_otherwise_ends() {
    let vmm = Vmm::probe().start();
    let mut owners = Vec::new();
    let mut ids = Vec::new();
    for (name, linger_ms) in [("patient", 3_600_000), ("brief", 50)] {
        let mut owner = vmm.connect();
        let id = owner.post("/v1/leases", &json!({"linger_ms": linger_ms})).unwrap()["id"].clone();
        vmm.create_with(json!({"name": name, "lease": id}));
        owners.push(owner);
        ids.push(id);
    }
    drop(owners);
    wait_until("the brief one to end", || names(&vmm) == ["patient"]);
    drop(renew(&vmm, &ids[0]));
    wait_until("the other to end", || names(&vmm).is_empty());
}
