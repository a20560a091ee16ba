//! A tenant's budgets: a clear refusal, and no harm to what exists.

use crate::model::Model;
use crate::support::*;

#[test]
fn a_fork_over_the_sandbox_budget_makes_none() {
    let vmm = Vmm::probe().flag("--max-sandboxes", 4).start();
    let parent = vmm.create();
    let snapshots = vmm.snapshots().len();
    assert_refused(parent.try_post("fork", json!({"count": 4})), "over_budget", "sandboxes");
    assert_eq!((vmm.sandboxes().len(), vmm.snapshots().len()), (1, snapshots));

    let children = parent.fork(3);
    assert_refused(vmm.try_create(json!({})), "over_budget", "sandboxes");
    children[0].delete();
    assert_eq!(vmm.create().run("echo room"), "room");
}

#[test]
fn the_snapshot_budget_refuses_checkpoints_until_one_is_deleted() {
    let vmm = Vmm::probe().flag("--max-snapshots", 4).start();
    let sandbox = vmm.create();
    sandbox.checkpoint_with(json!({"name": "first"}));
    let refusal = (0..4).map(|_| sandbox.try_post("checkpoint", json!({}))).find(Result::is_err);
    assert_refused(refusal.unwrap(), "over_budget", "snapshots");
    assert!(sandbox.atomic("exit 1").rolled_back);
    vmm.delete("/v1/snapshots/first");
    sandbox.checkpoint();
}

#[test]
fn a_checkpoint_over_the_memory_budget_is_refused_and_loses_no_dirty_page() {
    const STEP: u64 = 24 * PAGES_PER_MIB;
    let vmm = Vmm::probe().flag("--max-memory-mib", 116).start();
    let sandbox = vmm.create();
    let mut model = Model::new(&sandbox);
    let mut saved = Vec::new();
    let refusal = loop {
        assert!(saved.len() < 6, "the budget was never enforced");
        model.dirty(&sandbox, STEP, 1, saved.len() as u64);
        match sandbox.try_post("checkpoint", json!({})) {
            Ok(reply) => saved.push((text(&reply["id"]), model.clone())),
            refusal => break refusal,
        }
    };
    assert_refused(refusal, "over_budget", "memory");
    sandbox.verify();
    sandbox.rollback();
    saved.last().unwrap().1.check_memory(&sandbox);

    model.dirty(&sandbox, STEP, 1, 99);
    assert_refused(sandbox.try_post("checkpoint", json!({})), "over_budget", "memory");
    vmm.delete(&format!("/v1/snapshots/{}", saved[0].0));
    let complete =
        eventually(|| sandbox.try_post("checkpoint", json!({})).map_err(|e| e.to_string()));
    sandbox.rollback_to(&saved[1].0);
    sandbox.rollback_to(&text(&complete["id"]));
    model.check_memory(&sandbox);
}

#[test]
fn the_disk_budget_bounds_what_guests_write_and_spares_what_was_saved() {
    let vmm = with_drive().flag("--max-disk-mib", 1).start();
    let sandbox = vmm.create();
    sandbox.run("write 0 7");
    let first = sandbox.checkpoint();
    // Each round needs one more block. Either the write or the checkpoint may be what is refused.
    let refused = (0..1000).any(|value| {
        if sandbox.exec(json!({"command": format!("write 0 {value}")})).exit_code != 0 {
            return true;
        }
        let refusal = sandbox.try_post("checkpoint", json!({})).err();
        refusal.map(|error| assert_refused::<()>(Err(error), "over_budget", "disk")).is_some()
    });
    assert!(refused && vmm.metric("coppice_disk_bytes") <= 1.1 * MIB as f64);
    sandbox.rollback_to(&first.id);
    assert_eq!(ask(&sandbox, "read 0"), 7);
}

#[test]
fn near_the_memory_budget_the_largest_sandbox_stops_and_the_rest_survive() {
    let vmm = Vmm::probe().flag("--max-memory-mib", 256).start();
    let parent = vmm.create_with(json!({"memory_mib": 512}));
    parent.run("dirty 1000 1 1");
    let children = parent.fork(3);
    let (hog, siblings) = children.split_first().unwrap();
    for sibling in siblings {
        sibling.run("dirty 1000 2 2");
    }

    let output = hog.exec(json!({"command": format!("fill; {WAIT}")}));
    assert!(output.guest_failure.as_ref().is_some_and(|why| why.contains("memory")), "{output:?}");
    assert_eq!(hog.state(), "stopped");
    for sibling in siblings {
        assert_eq!(ask(sibling, "state"), 2);
    }
    hog.rollback();
    assert_eq!(hog.run("state"), parent.run("state"));
}
