//! Checkpoints and rollbacks, of memory and disk.

use std::collections::HashSet;
use std::fs;

use crate::model::Model;
use crate::support::*;

fn random_walk(seed: u64, vcpus: u32, steps: u64) {
    const BUSY_SECTORS: u64 = 24;
    let vmm = with_drive().start();
    let mut sandbox = vmm.create_with(json!({"vcpus": vcpus}));
    let mut rng = Rng(seed);
    let mut model = Model::new(&sandbox);
    let mut saved = vec![(sandbox.checkpoint_with(json!({"name": "start"})).id, model.clone())];
    for round in 1..=steps {
        // Mostly a few pages, and now and then a delta that is large enough to be mapped.
        let most = *rng.pick(&[8, 8, 300, 300, 6000]);
        model.dirty(&sandbox, 1 + rng.below(most), rng.below(5), round);
        model.write(&sandbox, rng.below(BUSY_SECTORS), round);
        match rng.below(8) {
            0..3 => {
                let snapshot = sandbox.checkpoint_with(json!({"name": format!("round-{round}")}));
                saved.push((snapshot.id, model.clone()));
            }
            3..6 => {
                let (id, then) = rng.pick(&saved);
                assert_eq!(&sandbox.rollback_to(id).id, id);
                model = then.clone();
            }
            6 => sandbox.suspend(),
            _ => {
                let child = sandbox.fork(1).remove(0);
                std::mem::replace(&mut sandbox, child).delete();
            }
        }
        if saved.len() > 12 {
            let (id, _) = saved.swap_remove(rng.below(12) as usize);
            vmm.delete(&format!("/v1/snapshots/{id}"));
        }
        model.check_memory(&sandbox);
        model.check_disk(&sandbox, BUSY_SECTORS as usize);
        sandbox.verify();
    }
}

#[test]
fn any_walk_over_the_tree_agrees_with_full_copies() {
    random_walk(1, 1, rounds(70, 10));
    random_walk(2, 2, rounds(25, 5));
}

#[test]
#[ignore = "a soak"]
fn long_walks_over_the_tree_agree_with_full_copies() {
    (10..14).for_each(|seed| random_walk(seed, 1 + seed as u32 % 2, 1000));
}

#[test]
fn a_checkpoint_and_rollback_aside_leave_the_default_rollback_as_it_was() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let home = sandbox.checkpoint();
    sandbox.run("dirty 1 1 1");
    let aside = sandbox.checkpoint_with(json!({"aside": true}));
    sandbox.run("dirty 1 1 2");
    sandbox.post("rollback", json!({"snapshot": aside.id, "aside": true}));
    assert_eq!(ask(&sandbox, "state"), 1);
    assert_eq!((sandbox.rollback().id, ask(&sandbox, "state")), (home.id, 0));
    sandbox.delete();
    assert_eq!(vmm.snapshots().len(), 1);
}

/// A worker holds its guest for a moment after a rollback, and these requests come within that.
#[test]
fn a_call_or_a_checkpoint_right_behind_a_rollback_meets_its_target_in_a_new_timeline() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let home = sandbox.checkpoint();
    let rollback = ("rollback", json!({"snapshot": home.id}));
    let call = ("exec", json!({"command": "state; seed; dirty 8 1 1"}));
    let checkpoint = ("checkpoint", json!({}));
    let mut seeds = HashSet::new();
    for _ in 0..50 {
        for rest in [vec![&call], vec![&rollback, &call], vec![&checkpoint, &call]] {
            let mut client = sandbox.begin(rollback.0, rollback.1.clone());
            for (action, body) in &rest {
                client.send("POST", &format!("{}/{action}", sandbox.path()), Some(body)).unwrap();
            }
            let replies: Vec<_> = (0..=rest.len()).map(|_| client.receive().unwrap()).collect();
            let lines: Vec<_> = replies[rest.len()]["stdout"].as_str().unwrap().lines().collect();
            assert!(lines[0].starts_with("0 "), "{lines:?}");
            assert!(seeds.insert(lines[1].to_owned()), "{lines:?}");
        }
    }
}

#[test]
fn rollback_reverts_pages_written_only_by_a_device() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    sandbox.run("read 1");
    sandbox.checkpoint();
    for command in ["read 2", "random"] {
        assert_ne!(ask(&sandbox, command), original_sector(1));
        sandbox.verify();
        sandbox.rollback();
        assert_eq!(ask(&sandbox, "input"), original_sector(1), "after {command}");
        sandbox.verify();
    }
}

#[test]
fn a_checkpoint_refused_for_its_name_loses_no_dirty_page() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    let clean = Model::new(&sandbox);
    sandbox.checkpoint_with(json!({"name": "taken"}));
    let mut dirty = clean.clone();
    let mut change_then_fail = || {
        dirty.dirty(&sandbox, 500, 1, 7);
        dirty.write(&sandbox, 3, 7);
        assert_refused(
            sandbox.try_post("checkpoint", json!({"name": "taken"})),
            "conflict",
            "taken",
        );
    };

    change_then_fail();
    sandbox.rollback();
    clean.check_memory(&sandbox);
    clean.check_disk(&sandbox, 8);

    change_then_fail();
    let kept = sandbox.checkpoint();
    let copy = vmm.create_with(json!({"snapshot": kept.id}));
    dirty.check_memory(&copy);
    dirty.check_disk(&copy, 8);
}

#[test]
fn rollback_to_a_sibling_or_descendant_moves_every_page_that_differs() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    let root = (sandbox.checkpoint().id, Model::new(&sandbox));
    let mut nodes = vec![root];
    for (parent, value) in [(0, 1), (1, 2), (0, 3)] {
        let (id, mut model) = nodes[parent].clone();
        sandbox.rollback_to(&id);
        model.dirty(&sandbox, 200, value, value);
        model.write(&sandbox, value * 8, value);
        nodes.push((sandbox.checkpoint().id, model));
    }
    for (from, _) in &nodes {
        for (to, model) in &nodes {
            sandbox.rollback_to(from);
            sandbox.rollback_to(to);
            model.check_memory(&sandbox);
            model.check_disk(&sandbox, 32);
        }
    }
}

#[test]
fn the_first_and_last_pages_on_both_sides_of_the_hole_revert() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create_with(json!({"memory_mib": 4200}));
    let [_, low_end, high_end] = numbers(&sandbox, "ram")[..] else { panic!("no memory map") };
    assert!(low_end < 1 << 32 && high_end > 1 << 32, "{low_end:#x} {high_end:#x}");
    let edges = [8, low_end - 8, 1 << 32, high_end - 8];
    let read = || edges.map(|address| ask(&sandbox, &format!("peek {address}")));
    let write = |value| edges.map(|address| sandbox.run(&format!("poke {address} {value}")));

    let original = read();
    let first = sandbox.checkpoint();
    write(11);
    sandbox.checkpoint();
    write(22);
    sandbox.rollback();
    assert_eq!(read(), [11; 4]);
    sandbox.rollback_to(&first.id);
    assert_eq!(read(), original);
    sandbox.verify();
}

#[test]
fn a_reverted_page_reads_as_the_snapshot_has_it_and_not_as_the_golden_file_does() {
    let image = json!({"kernel": binary("coppice-probe"), "memory_mib": 32, "warm": [["fill"]]});
    let vmm = Vmm::probe().image("default", image).start();
    let sandbox = vmm.create();
    let golden = sandbox.run("sum");
    let root = sandbox.checkpoint();
    // One page becomes all zeros, where the golden file has none.
    for word in 0..512 {
        sandbox.run(&format!("poke {} 0", 4 * MIB + 8 * word));
    }
    for count in [4, 7000] {
        sandbox.run(&format!("dirty {count} 1 1"));
        let changed = sandbox.run("sum");
        sandbox.checkpoint();
        sandbox.run("fill");
        sandbox.rollback();
        assert_eq!(sandbox.run("sum"), changed, "with {count} pages");
    }
    sandbox.rollback_to(&root.id);
    assert_eq!(sandbox.run("sum"), golden);
}

#[test]
fn writing_part_of_a_block_keeps_the_rest_and_spares_the_base_image() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    let mut model = Model::new(&sandbox);
    model.write(&sandbox, 9, 1);
    model.check_disk(&sandbox, 24);
    assert_eq!(sandbox.checkpoint().blocks, 1);

    let before = model.clone();
    model.write(&sandbox, 15, 2);
    model.check_disk(&sandbox, 24);
    sandbox.rollback();
    before.check_disk(&sandbox, 24);
    assert!(fs::read(vmm.folder().join("drive.img")).unwrap() == drive_contents());
}

#[test]
fn pages_that_were_only_read_do_not_bloat_a_snapshot() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    sandbox.run("dirty 5000 1 1");
    sandbox.checkpoint();
    sandbox.run("sum");
    let after_reading = sandbox.checkpoint().pages;
    linger();
    let after_idling = sandbox.checkpoint().pages;
    assert!(after_reading <= SLACK && after_idling <= SLACK, "{after_reading}, {after_idling}");
}

#[test]
fn only_changed_pages_move_and_the_metrics_count_them() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create_with(json!({"memory_mib": 512}));
    sandbox.run("dirty 300 0 1");
    let stored = sandbox.checkpoint().pages;
    assert!((300..=300 + SLACK).contains(&stored), "{stored}");

    let mut total = 0;
    for places in 1..=20 {
        sandbox.run(&format!("dirty 300 {places} 2"));
        let moved = sandbox.rollback().pages;
        assert!((300..=2 * 300 + SLACK).contains(&moved), "{moved} in round {places}");
        total += moved;
    }
    assert_eq!(vmm.metric(r#"coppice_pages_moved_total{operation="rollback"}"#), total as f64);
    assert_eq!(vmm.metric(r#"coppice_operation_seconds_count{operation="rollback"}"#), 20.0);
}

#[test]
fn rollback_reaches_a_snapshot_of_another_shape_and_comes_back() {
    let vmm = Vmm::probe().start();
    let small = vmm.create_with(json!({"memory_mib": 64}));
    small.run("dirty 10 1 4");
    let other = small.checkpoint();
    let sandbox = vmm.create();
    sandbox.run("dirty 10 1 5");
    let own = sandbox.checkpoint();
    for (snapshot, memory_mib, state) in [(other, 64, 4), (own, 128, 5)] {
        sandbox.post("rollback", json!({"snapshot": snapshot.id}));
        assert_eq!(sandbox.info()["memory_mib"], memory_mib);
        assert_eq!(ask(&sandbox, "state"), state);
        sandbox.verify();
    }
}
