//! Memory that is paged in from the store as the guest touches it.

use std::{env, fs, thread};

use crate::support::*;

/// A new monitor, and in its store a snapshot of 30 MiB and a child that has changed part of it.
fn cold(setup: Builder) -> (Vmm, [Saved; 2]) {
    let vmm = setup.start();
    let sandbox = vmm.create_with(json!({"memory_mib": 32}));
    sandbox.run("fill");
    let chain = [Saved::persisted(&sandbox, 1, 1), Saved::persisted(&sandbox, LARGE, 2)];
    (vmm.stop().start(), chain)
}

#[test]
fn a_sandbox_answers_before_its_memory_has_been_read() {
    let (vmm, [_, saved]) = cold(with_store());
    let sandbox = saved.open(&vmm);
    assert_eq!(sandbox.run("vector"), "2");
    assert!((1.0..1000.0).contains(&vmm.metric(FAULTS)), "{}", vmm.metric(FAULTS));
    assert!(vmm.metric(FAULTS) + vmm.metric(PREFETCHES) < 2000.0);
    assert_eq!(contents(&sandbox), saved.contents);
    assert!(vmm.metric(FAULTS) + vmm.metric(PREFETCHES) >= 7680.0);
}

#[test]
fn without_userfaultfd_it_is_read_whole() {
    let (vmm, [_, saved]) = cold(with_store().switch("--no-uffd"));
    saved.check(&vmm);
    assert_eq!(vmm.metric(FAULTS), 0.0);
}

#[test]
fn the_pages_that_were_needed_last_time_are_fetched_ahead() {
    let (vmm, [_, saved]) = cold(with_store());
    let work = |sandbox: &Sandbox| {
        let before = sandbox.vmm.metric(FAULTS);
        (sandbox.run("sum 100 9"), sandbox.vmm.metric(FAULTS) - before)
    };
    let sandbox = saved.open(&vmm);
    let (sum, unaided) = work(&sandbox);
    sandbox.delete();
    vmm.post("/v1/shutdown", json!({}));
    vmm.wait_for_exit();

    let vmm = vmm.stop().start();
    let sandbox = saved.open(&vmm);
    wait_until("the prefetch", || vmm.metric(PREFETCHES) >= unaided * 0.9);
    let (again, aided) = work(&sandbox);
    assert!(again == sum && aided < unaided / 4.0, "{unaided} faults, then {aided}");
    assert!(vmm.metric(PREFETCHES) < 5000.0);
}

#[test]
fn moves_over_pages_that_were_never_faulted_in_give_the_right_contents() {
    let (vmm, [parent, child]) = cold(with_store());
    let sandbox = child.open(&vmm);
    sandbox.rollback_to(&parent.id);
    assert_eq!(contents(&sandbox), parent.contents);

    let vmm = vmm.stop().start();
    let sandbox = parent.open(&vmm);
    assert!(sandbox.atomic("dirty 500 7 7; exit 1").rolled_back);
    let untouched = sandbox.checkpoint_with(json!({"name": "untouched"}));
    let fork = sandbox.fork(1).remove(0);
    // The child's own change, made anew.
    change(&fork, LARGE, 2);
    let again = Saved { id: fork.checkpoint().id, ..child.clone() };
    again.persist(&vmm).unwrap();
    sandbox.suspend();
    sandbox.rollback_to(&child.id);
    assert_eq!(contents(&sandbox), child.contents);
    sandbox.verify();

    let vmm = vmm.stop().start();
    again.check(&vmm);
    Saved { id: untouched.id, ..parent }.check(&vmm);
}

#[test]
fn guests_that_fault_on_the_same_pages_while_being_paused_all_go_on() {
    let (vmm, [_, saved]) = cold(with_store());
    let guests = saved.open(&vmm).fork(rounds(6, 2));
    thread::scope(|scope| {
        for guest in &guests {
            let reader = scope.spawn(|| assert_eq!(contents(guest), saved.contents));
            scope.spawn(move || {
                for _ in (0..rounds(200, 20)).take_while(|_| !reader.is_finished()) {
                    guest.checkpoint();
                }
                reader.join().unwrap();
            });
        }
    });
    guests.iter().for_each(|guest| drop(guest.verify()));
}

/// The setting is one for the whole host, so this runs two of the tests above in a lab of its own.
#[test]
fn transparent_huge_pages_expose_no_page_before_it_is_filled() {
    let script = r#"
        test -d /run/lab
        for setting in enabled shmem_enabled; do
            echo always >/sys/kernel/mm/transparent_hugepage/$setting
        done
        exec "$0" --test-threads=2 a_sandbox_answers_before moves_over_pages"#;
    let user = User::new("home");
    let mut lab = user.lab();
    lab.args(["run", "--", "sh", "-ec", script]).arg(env::current_exe().unwrap());
    let ran = Ran::from(lab.env("COPPICE_TIME_SCALE", "10").output().unwrap());
    user.lab().arg("down").status().unwrap();
    assert!(ran.ends(0, "").stdout.contains("2 passed"), "{ran:#?}");
}

#[test]
fn a_long_chain_of_large_layers_wakes_with_few_descriptors() {
    let vmm = with_store().start();
    let sandbox = vmm.create();
    let chain: Vec<_> = (1..=200).map(|value| Saved::persisted(&sandbox, 1100, value)).collect();
    let mut setup = vmm.stop();
    for _ in ["paged in", "read whole"] {
        let vmm = setup.start();
        chain[199].check(&vmm);
        assert!(vmm.usage().descriptors < 128, "{:?}", vmm.usage());
        [3, 64, 100].into_iter().for_each(|index| chain[index].check(&vmm));
        setup = vmm.stop().switch("--no-uffd");
    }
}

/// Snapshots that each differ from where the sandbox stands by a layer that is paged in.
fn branches(sandbox: &Sandbox, count: u64) -> Vec<Saved> {
    let trunk = sandbox.checkpoint();
    let branch = |value| {
        sandbox.rollback_to(&trunk.id);
        Saved::persisted(sandbox, 1100, 1000 + value)
    };
    (0..count).map(branch).collect()
}

#[test]
fn branches_of_one_trunk_open_each_of_its_files_once() {
    let vmm = with_store().start();
    let sandbox = vmm.create();
    let (depth, count) = rounds((10, 8), (5, 4));
    (1..=depth).for_each(|value| drop(Saved::persisted(&sandbox, 1100, value)));
    let branches = branches(&sandbox, count);
    let vmm = vmm.stop().start();
    branches.iter().for_each(|branch| branch.check(&vmm));

    let open = files(format!("/proc/{}/fd", vmm.pid()).as_ref());
    let open = open.iter().filter_map(|descriptor| fs::read_link(descriptor).ok());
    let layers = open.filter(|file| file.starts_with(vmm.folder().join("store/layers"))).count();
    // Besides, the root's may be open, and the store may be writing.
    assert!((depth + count..depth + count + 6).contains(&(layers as u64)), "{layers}");
}

#[test]
fn a_branch_is_whole_after_a_merge_has_replaced_a_file_that_its_sibling_has_open() {
    let vmm = with_store().start();
    let sandbox = vmm.create();
    // The second replaces most of the first, but not all.
    sandbox.run("dirty 1200 1 1");
    let merged = Saved::new(&sandbox, "merged");
    sandbox.run("dirty 1100 1 2");
    Saved::new(&sandbox, "trunk");
    let branches = branches(&sandbox, 2);
    let layer = merged.layer(&vmm);
    let vmm = vmm.stop().start();
    vmm.sandboxes().iter().for_each(|it| vmm.sandbox(&text(&it["id"])).delete());

    let first = branches[0].open(&vmm);
    vmm.delete(&merged.route());
    wait_until("the merge", || !layer.exists());
    branches[1].check(&vmm);
    assert_eq!(contents(&first), branches[0].contents);
}

#[test]
fn more_can_be_paged_in_than_there_are_descriptors_for() {
    let vmm = with_store().start();
    let branches = branches(&vmm.create(), 70);
    let mut setup = vmm.stop().descriptors(192);
    let by_creating = |vmm: &Vmm| branches.iter().for_each(|branch| branch.open(vmm).suspend());
    let by_rolling_back = |vmm: &Vmm| {
        let sandbox = branches[0].open(vmm);
        branches.iter().for_each(|branch| drop(sandbox.rollback_to(&branch.id)));
    };
    for page_in in [&by_creating as &dyn Fn(&Vmm), &by_rolling_back] {
        let vmm = setup.start();
        page_in(&vmm);
        branches.iter().step_by(10).for_each(|branch| branch.check(&vmm));
        setup = vmm.stop();
    }
}

#[test]
fn the_system_call_serves_where_the_userfaultfd_device_is_closed() {
    const CLOSE_DEVICE: &str =
        "mkdir -p dev; mount -t tmpfs -o nodev dev dev; mknod dev/userfaultfd c 10 1
        for name in kvm null urandom; do : >dev/$name; mount --bind /dev/$name dev/$name; done
        mount --rbind dev /dev; exec \"$@\"";
    let vmm = with_store().start();
    let saved = Saved::persisted(&vmm.create(), LARGE, 1);
    let vmm = vmm.stop().under(&["unshare", "--mount", "sh", "-ec", CLOSE_DEVICE, "sh"]).start();
    saved.check(&vmm);
    assert!(vmm.metric(FAULTS) > 0.0);
}
