//! Large numbers. Each test has a small size, and a soak at the size that we promise.

use std::time::Instant;

use crate::support::*;

fn leaves_nothing_behind(count: u64) {
    let vmm = with_drive().start();
    let round = |value: u64| {
        let sandbox = vmm.create();
        sandbox.run(&format!("dirty 50 {value} {value}; write 0 {value}"));
        sandbox.checkpoint();
        if value.is_multiple_of(4) {
            sandbox.fork(1)[0].delete();
            sandbox.suspend();
        }
        sandbox.delete();
    };
    // The first rounds load the image, and fill the pool and the allocator's caches.
    (0..40).for_each(round);
    wait_until("old VMs to go", || vmm.usage().vms <= 2);
    let before = vmm.usage();
    (0..count).for_each(round);
    // One spare VM may have been missing at the start. A leak of one a round is far beyond this.
    wait_for_usage(&vmm, before, |now| {
        now.descriptors <= before.descriptors + 8
            && now.threads <= before.threads + 2
            && now.mappings <= before.mappings + 64
            && now.anonymous_bytes <= before.anonymous_bytes + 8 * MIB
            && now.memfd_bytes <= before.memfd_bytes + MIB
    });
    assert_eq!((vmm.sandboxes().len(), vmm.snapshots().len()), (0, 1));
    println!("before {count} rounds: {before:?}\nafter: {:?}", vmm.usage());
}

#[test]
fn creating_and_deleting_leaves_nothing_behind() {
    leaves_nothing_behind(rounds(500, 70));
}

#[test]
#[ignore = "a soak"]
fn ten_thousand_rounds_of_creating_and_deleting_leave_nothing_behind() {
    leaves_nothing_behind(10_000);
}

fn suspended_sandboxes_wake_right(count: u64, woken: u64) {
    let vmm = Vmm::probe().start();
    let author = vmm.create();
    let start = author.checkpoint();
    let before = vmm.usage();
    let make = |value| {
        author.rollback_to(&start.id);
        author.run(&format!("dirty 2 {value} {value}"));
        (author.run("state"), author.fork_with(json!({"suspended": true})).remove(0))
    };
    let sandboxes: Vec<_> = (1..=count).map(make).collect();
    assert_eq!(vmm.metric(r#"coppice_sandboxes{state="suspended"}"#), count as f64);
    let after = vmm.usage();
    assert!(after.descriptors < before.descriptors + 32 && after.threads < before.threads + 8);
    println!("before: {before:?}\nwith {count} suspended: {after:?}");

    let mut rng = Rng(4);
    for _ in 0..woken {
        let (state, sandbox) = rng.pick(&sandboxes);
        assert_eq!(&sandbox.run("state"), state);
    }
}

#[test]
fn many_suspended_sandboxes_each_wake_with_their_own_contents() {
    suspended_sandboxes_wake_right(rounds(2000, 50), rounds(150, 5));
}

#[test]
#[ignore = "a soak"]
fn fifty_thousand_suspended_sandboxes_each_wake_with_their_own_contents() {
    suspended_sandboxes_wake_right(50_000, 1000);
}

/// Prints what the crowd does to a fork's first work.
fn sandboxes_run_at_once(count: usize) {
    let vmm = Vmm::probe().start();
    let parent = vmm.create();
    let report = |running: usize| {
        let first_work = |places| {
            let child = parent.fork(1).remove(0);
            let start = Instant::now();
            child.run(&format!("dirty {} {places} 1", 10 * PAGES_PER_MIB));
            let time = start.elapsed();
            child.delete();
            time
        };
        let mut times: Vec<_> = (0..rounds(9, 1)).map(first_work).collect();
        times.sort();
        let median = times[times.len() / 2];
        println!("a fork's first 10 MiB beside {running} running: {median:.1?} (the median)");
    };
    report(1);
    let crowd = parent.fork(count - 1);
    for (child, value) in crowd.iter().zip(1..) {
        child.run(&format!("dirty 4 1 {value}"));
    }
    report(count);
    assert_eq!(count_in_state(&vmm, "running"), count);
    for (child, value) in crowd.iter().zip(1..) {
        assert_eq!(ask(child, "state"), value);
    }
}

#[test]
fn a_hundred_sandboxes_run_at_once() {
    sandboxes_run_at_once(rounds(100, 6));
}

#[test]
#[ignore = "a soak"]
fn a_thousand_sandboxes_run_at_once() {
    sandboxes_run_at_once(1000);
}

#[test]
fn forks_that_memory_has_no_room_to_run_are_suspended_and_all_answer() {
    let vmm = Vmm::probe().flag("--max-memory-mib", 300).flag("--max-running", 1000).start();
    let parent = vmm.create_with(json!({"memory_mib": 16}));
    let children = parent.fork(rounds(120, 80));
    assert!((64..75).contains(&count_in_state(&vmm, "running")));
    for (child, value) in children.iter().zip(1..) {
        child.run(&format!("dirty 4 1 {value}"));
    }
    for (child, value) in children.iter().zip(1..) {
        assert_eq!(ask(child, "state"), value);
    }
}

fn a_chain_is_crossed_and_dropped(depth: u64) {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let mut ends = Vec::new();
    for value in 1..=depth {
        sandbox.run(&format!("poke 0x400000 {value}"));
        let id = sandbox.checkpoint().id;
        if value == 1 || value == depth {
            ends.push((id, value));
        }
    }
    assert_eq!(vmm.snapshots().len() as u64, depth + 1);
    for (id, value) in ends {
        assert!(sandbox.rollback_to(&id).pages <= SLACK);
        assert_eq!(ask(&sandbox, "peek 0x400000"), value);
    }
    sandbox.delete();
    wait_until("the chain to go", || vmm.snapshots().len() == 1 && snapshot_bytes(&vmm) < MIB);
    assert_eq!(vmm.create().run("echo alive"), "alive");
}

#[test]
fn a_deep_chain_is_crossed_and_dropped() {
    a_chain_is_crossed_and_dropped(rounds(5000, 100));
}

#[test]
#[ignore = "a soak"]
fn a_chain_a_hundred_thousand_deep_is_crossed_and_dropped() {
    a_chain_is_crossed_and_dropped(100_000);
}
