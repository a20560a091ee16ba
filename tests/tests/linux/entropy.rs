//! No two restores of a snapshot share random bytes.

use std::collections::HashSet;
use std::time::{Duration, UNIX_EPOCH};

use coppice_tests::{Sandbox, json, rounds, wait_until};

use crate::code::Repl;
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

#[test]
fn no_warm_interpreter_makes_the_same_key_twice() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let node = Repl(&sandbox, "node");
    let python = Repl(&sandbox, "python");
    let key = "require('crypto').createECDH('prime256v1').generateKeys('hex')";
    let token = "import ssl; ssl.RAND_bytes(16).hex()";
    let name = "import tempfile; tempfile.mktemp() * 2";
    for (repl, code) in [(&node, key), (&python, token), (&python, name)] {
        repl.value(code);
        assert_all_differ(&sandbox, 3, || repl.value(code));
    }
}

#[test]
fn a_background_process_goes_on_only_with_new_entropy_and_the_right_time() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.install("draw", include_str!("guest/draw.c"));
    sandbox.run("draw >/dev/shm/drawn 2>&1 & until [ -s /dev/shm/drawn ]; do :; done");
    let snapshot = sandbox.checkpoint_with(json!({"name": "drawing"})).id;
    sandbox.delete();

    let frozen = vmm.create_with(json!({"snapshot": snapshot, "frozen": true}));
    let count = || frozen.run("wc -l </dev/shm/drawn").parse::<u64>().unwrap();
    let drawn = count();
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(count(), drawn, "a frozen process ran");

    // The snapshot may have come between one draw and its line.
    let line = drawn + 2;
    let read = format!("until sed -n '{line}{{p;q}}' /dev/shm/drawn | grep .; do :; done");
    let mut seen = HashSet::new();
    for _ in 0..rounds(20, 4) {
        let began = UNIX_EPOCH.elapsed().unwrap().as_secs();
        let copy = vmm.create_with(json!({"snapshot": snapshot}));
        let first = copy.run(&read);
        copy.delete();
        let (random, time) = first.split_once(' ').unwrap();
        assert!(seen.insert(random.to_owned()), "two copies drew {random}");
        assert!(time.parse::<u64>().unwrap() >= began, "it drew at {time}, before {began}");
    }
}
