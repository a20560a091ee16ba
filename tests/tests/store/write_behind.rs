//! What reaches the store unasked, and what a sandbox says when a crash has cost it something.

use std::path::{Path, PathBuf};

use crate::mounts::Mount;
use crate::support::*;

/// These tests wait for the delay of writing behind, which the lab would make ten times as long.
fn promptly(builder: Builder) -> Builder {
    builder.flag("--time-scale", scaled(1.0).as_secs().min(3))
}

/// Waits until the store has this sandbox as it is, and no other.
fn await_written(store: &Path, sandbox: &Sandbox) {
    let record = store.join("sandboxes").join(&sandbox.id);
    wait_until("it to be written", || files(&store.join("sandboxes")) == [record.clone()]);
}

#[test]
fn a_running_sandbox_survives_power_loss_and_says_so_only_if_it_has_lost_a_call() {
    Mount::ext4(|mount| {
        let store = mount.path().join("store");
        let cut = |vmm: Vmm| {
            let stopped = vmm.stop();
            mount.lose_power();
            stopped.start()
        };
        let vmm = promptly(with_drive()).path_flag("--store", &store).start();
        let sandbox = vmm.create_with(json!({"name": "box"}));
        change(&sandbox, SMALL, 1);
        let unnamed = Saved::unnamed(&sandbox);
        change(&sandbox, LARGE, 2);
        let held = contents(&sandbox);
        await_written(&store, &sandbox);
        assert_eq!(sandbox.state(), "running");
        // This waits for that write's last sync.
        unnamed.persist(&vmm).unwrap();

        let vmm = cut(vmm);
        assert_eq!(contents(&vmm.sandbox("box")), held);
        change(&vmm.sandbox("box"), SMALL, 3);

        let vmm = cut(vmm);
        user_of(&vmm).try_run("exec box -- write 0 4").ends(125, "is as it was at 20");
        assert_eq!(contents(&vmm.sandbox("box")), held);
        vmm.sandbox("box").rollback();
        assert_eq!(contents(&vmm.sandbox("box")), unnamed.contents);
    });
}

#[test]
fn what_is_brief_ephemeral_or_idle_writes_nothing() {
    let vmm = promptly(with_store()).start();
    let store = vmm.folder().join("store");
    user_of(&vmm).run("up --name passing --ephemeral");
    let ephemeral = vmm.sandbox("passing");
    change(&ephemeral, SMALL, 1);
    ephemeral.fork(1)[0].suspend();
    let brief = vmm.create();
    brief.run("dirty 1 1 1");
    brief.delete();
    assert_eq!(files(&store.join("layers")), Vec::<PathBuf>::new());

    let idle = vmm.create_with(json!({"name": "idle"}));
    await_written(&store, &idle);
    let record = store.join("sandboxes").join(&idle.id);
    let stored = || (files(&store.join("layers")), std::fs::read(&record).unwrap());
    let before = stored();
    // Once a later sandbox has been written, the idle one has had its turn too.
    let later = vmm.create_with(json!({"suspended": true}));
    wait_until("another to be written", || store.join("sandboxes").join(&later.id).exists());
    later.delete();
    assert_eq!(stored(), before);

    vmm.post("/v1/shutdown", json!({}));
    assert!(vmm.wait_for_exit().success());
    let vmm = vmm.stop().start();
    let names: Vec<_> = vmm.sandboxes().iter().map(|it| text(&it["name"])).collect();
    assert_eq!(names, ["idle"]);
    assert!(!reports_loss(&vmm.sandbox("idle")));
}

#[test]
fn a_write_takes_what_has_changed_since_the_last_and_keeps_nothing_that_was_rolled_back() {
    let vmm = with_store().start();
    let layers = || files(&vmm.folder().join("store/layers"));
    let sandbox = vmm.create_with(json!({"name": "box"}));
    Saved::new(&sandbox, "start");
    let write = |pages, value| {
        let before = layers();
        change(&sandbox, pages, value);
        sandbox.suspend();
        layers().into_iter().find(|layer| !before.contains(layer)).unwrap()
    };
    let size = |layer: &Path| layer.metadata().unwrap().len();
    let large = write(LARGE, 1);
    let small = write(10, 2);
    assert!(size(&small) < size(&large) / 2, "{} of {}", size(&small), size(&large));

    sandbox.rollback();
    write(LARGE, 1);
    wait_until("the abandoned state to go", || !large.exists() && !small.exists());
    write(10, 3);
    let held = contents(&sandbox);
    sandbox.suspend();
    assert_eq!(contents(&vmm.stop().start().sandbox("box")), held);
}
