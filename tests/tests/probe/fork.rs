//! Forks, and the VMs that they borrow.

use std::collections::HashSet;
use std::{fs, thread};

use rustix::process::Resource;

use crate::model::Model;
use crate::support::*;

#[test]
fn children_start_as_their_parent_and_then_see_nothing_of_each_other() {
    let vmm = with_drive().start();
    let parent = vmm.create();
    let mut inherited = Model::new(&parent);
    inherited.dirty(&parent, 2000, 1, 100);
    inherited.write(&parent, 0, 100);

    let mut children: Vec<_> =
        parent.fork(rounds(8, 2)).into_iter().map(|c| (c, inherited.clone())).collect();
    for ((child, model), value) in children.iter_mut().zip(1..) {
        model.check_memory(child);
        model.dirty(child, 500, 1, value);
        model.write(child, value, value);
    }
    inherited.check_memory(&parent);
    inherited.check_disk(&parent, 16);
    for (child, model) in &children {
        model.check_memory(child);
        model.check_disk(child, 16);
    }

    let (last, model) = children.pop().unwrap();
    parent.delete();
    children.iter().for_each(|(child, _)| child.delete());
    model.check_memory(&last.fork(1)[0]);
    last.verify();
}

#[test]
fn a_first_child_that_is_readied_during_its_fork_is_whole_however_much_is_new() {
    let vmm = with_drive().start();
    let parent = vmm.create();
    let mut model = Model::new(&parent);
    model.dirty(&parent, 300, 1, 1);
    parent.checkpoint();
    // It changes nothing, then pages that the spare has been given, and last enough for a slab.
    for ((pages, count), value) in [(0, 1), (200, 1), (400, 2), (5000, 4)].into_iter().zip(2..) {
        model.dirty(&parent, pages, 1, value);
        let registers = parent.run(&format!("vector {value}; vector"));
        wait_until("two spares", || vmm.metric("coppice_spare_vms") == 2.0);
        let children = parent.fork(count);
        let child = &children[0];
        assert!(registers.ends_with(&child.run("vector")));
        model.check_memory(child);
        assert!(child.atomic("dirty 600 1 99; exit 1").rolled_back);
        model.check_memory(child);
        child.verify();
        children.iter().for_each(Sandbox::delete);
    }
}

#[test]
fn each_child_has_its_own_entropy_and_hostname() {
    let vmm = Vmm::probe().start();
    let parent = vmm.create();
    let mut seen = HashSet::new();
    for sandbox in parent.fork(8).iter().chain([&parent]) {
        seen.extend(sandbox.run("seed; generation; random; hostname").lines().map(String::from));
    }
    assert_eq!(seen.len(), 4 * 9);
}

#[test]
fn a_reused_vm_keeps_nothing_of_its_last_sandbox() {
    let vmm = with_drive().flag("--max-running", 1).flag("--spares", 1).start();
    let first = vmm.create();
    let clean = Model::new(&first);
    let registers = first.run("vector; input; io");
    first.delete();
    for round in 1..=rounds(10, 2) {
        let used = vmm.create();
        used.run(&format!("dirty 3000 {round} 1; write 0 1; vector 1; random; io port 9"));
        used.run("remap 0x400000; flood 20");
        if round % 2 == 0 {
            used.delete()
        } else {
            used.suspend()
        }

        let next = vmm.create();
        assert_eq!(next.run("vector; input; io"), registers);
        assert_eq!(next.exec(json!({"command": "window"})).exit_code, 2);
        assert!(!next.console().contains("abcdefgh"));
        clean.check_memory(&next);
        clean.check_disk(&next, 8);
        next.verify();
        next.delete();
    }
}

#[test]
fn a_snapshot_deleted_while_it_is_being_restored_is_whole_or_not_found() {
    let vmm = with_drive().start();
    let mover = vmm.create();
    let mut rng = Rng(3);
    for round in 1..=rounds(40, 3) {
        let author = vmm.create();
        author.run(&format!("dirty {} 1 {round}", rng.pick(&[100, 5000])));
        let expected = author.run("sum");
        let id = author.checkpoint_with(json!({"name": "contested"})).id;
        author.delete();
        let check = |restored: Result<Sandbox, Error>| match restored {
            Ok(sandbox) => assert_eq!(sandbox.run("sum"), expected),
            Err(error) => assert_eq!(error.code(), Some("not_found"), "{error}"),
        };
        thread::scope(|scope| {
            scope.spawn(|| check(vmm.try_create(json!({"snapshot": id}))));
            scope.spawn(|| {
                check(mover.try_post("rollback", json!({"snapshot": id})).map(|_| mover.clone()))
            });
            jitter(&mut rng);
            vmm.delete("/v1/snapshots/contested");
        });
    }
}

#[test]
fn alternate_pages_of_a_gibibyte_fork_a_hundred_ways_and_are_paid_for_once() {
    let (memory_mib, forks) = rounds((1024, 100), (128, 20));
    let vmm = Vmm::probe().flag("--max-running", 128).start();
    let parent = vmm.create_with(json!({"memory_mib": memory_mib}));
    parent.run(&format!("stride {} 2 1", ask(&parent, "ram") / 2));
    let expected = parent.run("sum 200 1");
    for child in parent.fork(forks) {
        assert_eq!(child.run("sum 200 1"), expected);
    }
    assert_eq!(count_in_state(&vmm, "running"), forks + 1);
    let usage = vmm.usage();
    assert!(usage.mappings < 60_000, "{usage:?}");
    assert!(usage.resident_bytes + usage.memfd_bytes < 6 * memory_mib * MIB, "{usage:?}");
}

#[test]
fn a_prefaulted_spare_has_nothing_of_the_sandboxes_that_it_learnt_from() {
    let vmm = Vmm::probe().start();
    let fresh = vmm.create().run("sum");
    let parent = vmm.create();
    parent.run("dirty 2000 1 5");
    let changed = parent.run("sum");
    for round in 0..rounds(6, 3) {
        let child = if round % 3 == 2 { vmm.create() } else { parent.fork(1).remove(0) };
        assert_eq!(&child.run("sum"), if round % 3 == 2 { &fresh } else { &changed });
        child.run(&format!("dirty 3000 1 {round}"));
        child.verify();
        child.delete();
        if round > 0 {
            wait_until("a spare to be prefaulted", || vmm.metric("coppice_prefaulted_vms") > 0.0);
        }
    }
    let booted = boot_default(&vmm);
    booted.checkpoint();
    booted.verify();
}

/// Forks while the monitor has only `headroom` more of a resource than it uses.
fn fork_while_short_of(setup: Builder, resource: Resource, in_use: fn(&Vmm) -> u64, headroom: u64) {
    let vmm = setup.start();
    let parent = vmm.create();
    parent.run("dirty 100 1 5");
    let fork = || parent.try_post("fork", json!({"count": 40}));
    let outcome = vmm.limited(resource, in_use(&vmm) + headroom, fork);

    assert_refused(outcome, "internal", "(os error");
    assert_eq!((vmm.sandboxes().len(), ask(&parent, "state")), (1, 5));
    assert_eq!(ask(&parent.fork(3)[2], "state"), 5);
}

#[test]
fn a_fork_that_runs_out_of_descriptors_makes_all_or_none() {
    for setup in [Vmm::probe(), Vmm::probe().switch("--no-workers")] {
        fork_while_short_of(setup, Resource::Nofile, |vmm| vmm.usage().descriptors as u64, 12);
    }
}

#[test]
fn a_fork_that_cannot_map_ram_or_stacks_makes_all_or_none() {
    let mapped = |vmm: &Vmm| {
        let statm = fs::read_to_string(format!("/proc/{}/statm", vmm.pid())).unwrap();
        4096 * statm.split(' ').next().unwrap().parse::<u64>().unwrap()
    };
    fork_while_short_of(Vmm::probe().switch("--no-workers"), Resource::As, mapped, 360 * MIB);
}

#[test]
fn each_child_can_have_its_own_vsock_socket_and_a_bad_path_makes_none() {
    let vmm = Vmm::probe().start();
    let parent = vmm.create();
    let paths = ["a.sock", "b.sock", "missing/c.sock"].map(|name| vmm.folder().join(name));
    let refusal = parent.try_post("fork", json!({"count": 3, "vsock_paths": paths}));
    assert_400(refusal, "c.sock");
    assert_eq!(vmm.sandboxes().len(), 1);

    parent.fork_with(json!({"count": 2, "vsock_paths": paths[..2]}));
    for path in &paths[..2] {
        std::os::unix::net::UnixStream::connect(path).unwrap();
    }
}
