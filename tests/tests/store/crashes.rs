//! A monitor that is killed, or loses power, in the middle of persisting and deleting.

use std::path::Path;
use std::thread;
use std::time::Instant;

use crate::mounts::Mount;
use crate::support::*;

/// What the monitors have promised so far.
#[derive(Default)]
struct Ledger {
    kept: Vec<Saved>,
    deleted: Vec<String>,
    /// Its request had no reply, so it may be there or not. If it is, it must be whole.
    in_doubt: Option<Saved>,
}

impl Ledger {
    fn audit(&mut self, vmm: &Vmm, store: &Path) {
        let listed: Vec<_> = vmm.snapshots().iter().map(|snapshot| text(&snapshot["id"])).collect();
        self.kept.extend(self.in_doubt.take().filter(|saved| listed.contains(&saved.id)));
        for saved in &self.kept {
            assert!(listed.contains(&saved.id), "{} was lost", saved.id);
        }
        for id in &self.deleted {
            assert!(!listed.contains(id), "{id} came back");
        }
        self.kept.last().inspect(|newest| newest.check(vmm));
        assert!(!vmm.log().contains(store.to_str().unwrap()), "a crash damaged a file");
    }
}

/// Crashes at `least` so often, and until each request has been both cut short and acknowledged.
/// Calls `aftermath` after each crash.
fn crash_repeatedly(least: u64, store: &Path, aftermath: impl Fn()) {
    let mut setup = with_drive().path_flag("--store", store);
    let mut ledger = Ledger::default();
    let mut rng = Rng(least);
    // For persists and for deletes: how late a kill may come. It follows the host's speed, so that
    // about half of the kills come before the reply.
    let mut windows = [scaled(0.01); 2];
    let mut outcomes = [[0; 2]; 2];
    for round in 1..=least + 100 {
        if round > least && !outcomes.as_flattened().contains(&0) {
            break;
        }
        let vmm = setup.start();
        ledger.audit(&vmm, store);
        let mut client = vmm.connect();
        let deleting = ledger.kept.len() as u64 > 2 + rng.below(6);
        let saved = if deleting {
            let saved = ledger.kept.remove(rng.below(ledger.kept.len() as u64) as usize);
            client.send("DELETE", &saved.route(), None).unwrap();
            saved
        } else {
            let sandbox = ledger.kept.last().map_or_else(|| vmm.create(), |last| last.open(&vmm));
            // The same pages each time, so that a deleted ancestor is worth merging.
            sandbox.run(&format!("dirty {} 1 {round}; write 0 {round}", rng.pick(&[SMALL, 1500])));
            let saved = Saved::unnamed(&sandbox);
            client.send("POST", &format!("{}/persist", saved.route()), Some(&json!({}))).unwrap();
            saved
        };
        let window = &mut windows[usize::from(deleting)];
        let deadline = Instant::now() + window.mul_f64(rng.below(1000) as f64 / 1000.0);
        while Instant::now() < deadline {
            thread::yield_now();
        }
        setup = vmm.stop();
        aftermath();

        let acknowledged = match client.receive() {
            Err(refusal @ Error::Api { .. }) => panic!("round {round}: {refusal}"),
            reply => reply.is_ok(),
        };
        *window = window.mul_f64(if acknowledged { 0.7 } else { 1.5 });
        outcomes[usize::from(deleting)][usize::from(acknowledged)] += 1;
        match (acknowledged, deleting) {
            (true, true) => ledger.deleted.push(saved.id),
            (true, false) => ledger.kept.push(saved),
            (false, _) => ledger.in_doubt = Some(saved),
        }
    }
    println!("[cut short, acknowledged] of persists and of deletes: {outcomes:?}");
    assert!(outcomes.as_flattened().iter().all(|&count| count > 0), "{outcomes:?}");

    let vmm = setup.start();
    ledger.audit(&vmm, store);
    ledger.kept.iter().for_each(|saved| saved.check(&vmm));
    for snapshot in vmm.snapshots().iter().filter(|snapshot| snapshot["durable"] == true) {
        vmm.delete(&format!("/v1/snapshots/{}", text(&snapshot["id"])));
    }
    wait_until("what the crashes left to go", || files(&store.join("layers")).is_empty());
}

#[test]
fn sigkills_lose_nothing_that_was_acknowledged() {
    let folder = tempfile::tempdir().unwrap();
    crash_repeatedly(rounds(60, 8), &folder.path().join("store"), || ());
}

#[test]
#[ignore = "a soak"]
fn two_hundred_sigkills_lose_nothing_that_was_acknowledged() {
    let folder = tempfile::tempdir().unwrap();
    crash_repeatedly(200, &folder.path().join("store"), || ());
}

#[test]
fn power_loss_loses_nothing_that_was_acknowledged() {
    Mount::ext4(|mount| {
        crash_repeatedly(rounds(60, 8), &mount.path().join("store"), || mount.lose_power())
    });
}

#[test]
fn a_new_store_a_suspend_an_import_and_an_export_each_survive_power_loss() {
    Mount::ext4(|mount| {
        let cut = |vmm: Vmm| {
            let stopped = vmm.stop();
            mount.lose_power();
            stopped.start()
        };
        let vmm = with_drive().path_flag("--store", mount.path().join("new/store")).start();
        let sandbox = vmm.create_with(json!({"name": "box"}));
        change(&sandbox, LARGE, 1);
        let held = contents(&sandbox);
        sandbox.suspend();
        let vmm = cut(vmm);
        assert_eq!(contents(&vmm.sandbox("box")), held);

        let saved = Saved::new(&vmm.sandbox("box"), "saved");
        let file = mount.path().join("saved.tar");
        user_of(&vmm).run(&format!("export saved {}", file.display()));
        drop(cut(vmm));

        let other = Vmm::probe().path_flag("--store", mount.path().join("other")).start();
        let user = user_of(&other);
        user.run(&format!("import {}", file.display()));
        saved.check(&cut(other));
    });
}

#[test]
fn a_snapshot_that_is_persisted_while_it_or_its_parent_is_deleted_is_whole_or_gone() {
    let vmm = with_store().start();
    let sandbox = vmm.create();
    let mut children = Vec::new();
    let mut survivors = Vec::new();
    let pairs = rounds(12, 2);
    for round in 0..pairs {
        let pair = ["parent", "child"].map(|name| {
            change(&sandbox, SMALL, 2 * round + name.len() as u64);
            Saved::unnamed(&sandbox)
        });
        children.push(pair[1].id.clone());
        let doomed = &pair[round as usize % 2];
        let child = &pair[1];
        std::thread::scope(|scope| {
            scope.spawn(|| vmm.delete(&doomed.route()));
            match child.persist(&vmm) {
                Err(error) => assert!(doomed.id == child.id && error.code() == Some("not_found")),
                Ok(_) => survivors.extend((doomed.id != child.id).then(|| child.clone())),
            }
        });
    }
    vmm.signal(rustix::process::Signal::KILL);
    let vmm = vmm.stop().start();
    survivors.iter().for_each(|saved| saved.check(&vmm));
    let listed: Vec<_> = vmm.snapshots().iter().map(|it| text(&it["id"])).collect();
    assert_eq!(
        listed.iter().filter(|id| children.contains(id)).count() as u64,
        pairs / 2,
        "{listed:?}"
    );
}
