//! Registers, timers and clocks across a restore.

use std::thread;
use std::time::{Instant, UNIX_EPOCH};

use coppice_tests::{json, rounds, scaled};

use crate::support::{Connection, Guest, monitor, sandbox, served_sandbox};

/// Asserts that `read` gives the host's wall time, in seconds.
#[track_caller]
fn assert_right_time(read: impl FnOnce() -> String) {
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let slack = scaled(0.5).as_secs_f64();
    let before = now();
    let guest = read().parse::<f64>().unwrap();
    let after = now();
    assert!(
        (before - slack..after + slack).contains(&guest),
        "{guest} is not in {before}..{after}"
    );
}

#[test]
fn timers_fire_after_every_restore() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run("mkfifo /run/tick; while sleep 0.1; do echo tick >/run/tick; done &");
    for round in 0..rounds(10, 4) {
        // The background sleep has just begun, so its timer is pending in the snapshot.
        sandbox.run("read -r </run/tick");
        sandbox.checkpoint();
        if round % 2 == 0 {
            sandbox.run("sleep 0.2");
        }
        sandbox.rollback();
        assert_eq!(sandbox.run("sleep 0.1; cat /run/tick"), "tick");
    }
}

#[test]
fn clocks_agree_on_every_vcpu_after_quick_rollbacks() {
    let vmm = monitor();
    let sandbox = served_sandbox(&vmm, 2);
    sandbox.ask("start_clock_watch()");
    for _ in 0..rounds(20, 6) {
        sandbox.checkpoint();
        sandbox.rollback();
        assert_eq!(Connection::open(&vmm).ask("progress()"), "[]");
    }
    sandbox.assert_quiet_kernel();
}

#[test]
fn vector_registers_survive_a_rollback() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.install("vectors", include_str!("guest/vectors.c"));
    let verdict = "pkill -x vectors; until [[ -s /run/vectors ]]; do sleep 0.01; done; cat /run/vectors; rm /run/vectors";
    // Several times, as the registers are in the vCPU only if it is paused in that process.
    for _ in 0..3 {
        sandbox.run("vectors a");
        thread::sleep(scaled(0.03));
        sandbox.checkpoint();
        sandbox.run("pkill -KILL -x vectors; vectors b");
        thread::sleep(scaled(0.03));
        sandbox.rollback();
        assert_eq!(sandbox.run(verdict), "kept");
    }
}

#[test]
fn a_guest_wakes_to_the_right_time_and_its_monotonic_clock_has_not_jumped() {
    let vmm = monitor();
    let sandbox = served_sandbox(&vmm, 1);
    let mut guest = Connection::open(&vmm);
    // To the guest's wall clock, this is as if it will have slept for an hour.
    guest.ask("time.clock_settime(time.CLOCK_REALTIME, time.time() - 3600)");
    let start = Instant::now();
    guest.ask("(before := time.monotonic())");
    sandbox.suspend();
    let asleep = scaled(1.0);
    thread::sleep(asleep);

    assert_right_time(|| sandbox.ask("time.time()"));
    let passed: f64 = sandbox.ask("time.monotonic() - before").parse().unwrap();
    let awake = start.elapsed() - asleep;
    assert!((0.0..(awake + asleep / 2).as_secs_f64()).contains(&passed), "{passed} s in {awake:?}");
    sandbox.assert_quiet_kernel();
}

#[test]
fn a_call_sees_the_right_time_after_a_clock_has_stepped() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    for step in ["1 hour ago", "1 hour", "20 seconds ago", "20 seconds"] {
        sandbox.exec(json!({"argv": ["date", "--set", step]})).success();
        assert_right_time(|| sandbox.run("echo $EPOCHREALTIME"));
    }
}

#[test]
fn asynchronous_page_faults_are_hidden_from_the_guest() {
    const ASYNC_PAGE_FAULTS: u32 = 1 << 4 | 1 << 10 | 1 << 14;
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.install("kvm-features", include_str!("guest/kvm_features.c"));
    let report = sandbox.run("kvm-features");
    let features: u32 = report.strip_prefix("KVMKVMKVM ").expect(&report).parse().unwrap();
    assert_eq!(features & ASYNC_PAGE_FAULTS, 0, "{features:#x}");
}
