//! Memory that is paged in from the store as the guest touches it.

use std::{env, thread};

use crate::support::*;

/// A new monitor, and in its store a snapshot of 30 MiB and a child that has changed part of it.
fn cold(setup: Builder) -> (Vmm, [Saved; 2]) {
    let vmm = setup.start();
    let sandbox = vmm.create();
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
    let guests = saved.open(&vmm).fork(6);
    thread::scope(|scope| {
        for guest in &guests {
            let reader = scope.spawn(|| assert_eq!(contents(guest), saved.contents));
            scope.spawn(move || {
                for _ in (0..200).take_while(|_| !reader.is_finished()) {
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
