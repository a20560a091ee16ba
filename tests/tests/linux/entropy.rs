//! No two restores of a snapshot share random bytes.

use std::collections::HashSet;

use coppice_tests::{Sandbox, json, rounds, wait_until};

use crate::support::{Guest, monitor, sandbox};

#[track_caller]
fn assert_all_differ(sandbox: &Sandbox, rollbacks: usize, read: impl Fn() -> String) {
    sandbox.checkpoint();
    let mut seen = HashSet::new();
    for round in 0..rollbacks {
        sandbox.rollback();
        let bytes = read();
        assert!(bytes.len() >= 32, "too short: {bytes:?}");
        assert!(seen.insert(bytes), "rollback {round} repeated an earlier one");
    }
}

#[test]
fn every_rollback_gives_another_first_read_of_getrandom() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.install("first-random", include_str!("guest/first_random.c"));
    assert_all_differ(&sandbox, rounds(200, 15), || {
        sandbox.exec(json!({"argv": ["first-random"]})).success()
    });
}

#[test]
fn a_process_that_was_already_running_diverges() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.start_server();
    assert_all_differ(&sandbox, 10, || sandbox.ask("os.getrandom(16).hex()"));
}

#[test]
fn bytes_buffered_by_the_rng_driver_are_never_replayed() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    // Reading one byte leaves the rest of a buffer in the kernel, beside the driver's own.
    sandbox.run("dd if=/dev/hwrng of=/dev/null bs=1 count=1");
    assert_all_differ(&sandbox, 10, || sandbox.run("od -An -tx1 -N16 /dev/hwrng"));
}

#[test]
fn the_kernel_hears_of_each_restore_through_vmgenid() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let reseeds = || sandbox.run("dmesg").matches("reseeded due to virtual machine fork").count();
    // The golden snapshot has had one, and starting from it is the second. Each is waited for, since
    // a checkpoint in the middle of one would merge it with the next.
    for restores in 2..=5 {
        wait_until("the kernel to log a reseed", || reseeds() == restores);
        sandbox.checkpoint();
        sandbox.rollback();
    }
}
