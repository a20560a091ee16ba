//! The vCPU across pauses and restores.

use std::arch::x86_64::{_fxrstor64, _fxsave64};
use std::thread;

use crate::support::*;

#[test]
fn a_register_read_in_flight_is_never_lost_or_given_to_another_timeline() {
    let vmm = Vmm::probe().start();
    let mut rng = Rng(1);
    for bus in ["port", "mmio"] {
        let sandbox = vmm.create();
        let mut call = start_call(&sandbox, "echo", &format!("io {bus}"), false);
        let snapshots: Vec<_> = (0..30).map(|_| sandbox.checkpoint().id).collect();
        sandbox.rollback();
        assert_refused(call.receive(), "interrupted_by_rollback", "rollback");
        for snapshot in &snapshots {
            // The guest goes on reading in each, so the second restore meets an exit too.
            sandbox.rollback_to(rng.pick(&snapshots).as_str());
            jitter(&mut rng);
            sandbox.rollback_to(snapshot);
            let counts = numbers(&sandbox, "io");
            assert!(counts[0] > 0 && counts[1] == 0, "{bus} reads, and wrong ones: {counts:?}");
        }
    }
}

#[test]
fn a_pause_never_hangs_on_a_halted_or_a_spinning_guest() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create_with(json!({"vcpus": 2}));
    for _ in 0..rounds(500, 50) {
        sandbox.checkpoint();
        sandbox.rollback();
    }
    let call = start_call(&sandbox, "dirty 1 1 9", "spin 0xffffffffffff", false);
    for _ in 0..rounds(500, 50) {
        sandbox.checkpoint();
    }
    drop(call);
    assert_eq!(ask(&sandbox, "state"), 9);
}

#[test]
fn a_timer_that_was_set_at_the_checkpoint_fires_after_every_restore() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let mut call = start_call(&sandbox, "echo", "sleep 300000000; dirty 1 1 7", false);
    let asleep = sandbox.checkpoint();
    Output::from(call.receive().unwrap()).success();
    for _ in 0..5 {
        sandbox.rollback_to(&asleep.id);
        assert_eq!(ask(&sandbox, "sleep 1000000; state"), 7);
    }
    assert_eq!(ask(&vmm.create_with(json!({"snapshot": asleep.id})), "state"), 7);
}

#[test]
fn the_guests_clock_never_reads_earlier_than_its_own_past() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create_with(json!({"vcpus": 2}));
    for round in 0..rounds(100, 20) {
        let before = ask(&sandbox, "tsc");
        sandbox.checkpoint();
        sandbox.rollback();
        if round % 10 == 0 {
            sandbox.suspend();
        }
        let after = ask(&sandbox, "tsc");
        // A clock set from the wrong base is off by the host's uptime, or wraps round.
        let plausible = before..before + scaled(30.0).as_nanos() as u64 * 5;
        assert!(plausible.contains(&after), "{before} then {after}");
        assert!(ask(&sandbox, "sleep 100000; tsc") >= after + 100_000);
    }
}

#[test]
fn vector_registers_survive_rollback_fork_and_suspend() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    sandbox.run("vector 1234567");
    sandbox.checkpoint();
    sandbox.run("vector 7");
    sandbox.rollback();
    assert_eq!(ask(&sandbox, "vector"), 1_234_567);
    assert_eq!(ask(&sandbox.fork(1)[0], "vector"), 1_234_567);
    sandbox.suspend();
    assert_eq!(ask(&sandbox, "vector"), 1_234_567);
}

#[test]
fn no_interrupt_or_halt_of_an_abandoned_timeline_disturbs_the_next() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    sandbox.run("dirty 5 1 1; read 0; random");
    let state = sandbox.run("state");
    let mut rng = Rng(2);
    sandbox.checkpoint();
    for _ in 0..rounds(300, 40) {
        let command = format!("read 1; random; sleep {}; read 2", rng.below(1_000_000));
        let mut call = sandbox.begin("exec", json!({"command": command}));
        jitter(&mut rng);
        sandbox.rollback();
        match call.receive() {
            Ok(reply) => drop(Output::from(reply).success()),
            Err(error) => assert_eq!(error.code(), Some("interrupted_by_rollback"), "{error}"),
        }
        assert_eq!(ask(&sandbox, "random; sleep 1000; read 3"), original_sector(3));
        assert_eq!(sandbox.run("state"), state);
    }
    sandbox.verify();
}

/// In the lab this tends to fail if a guest may run on CPU 0.
#[test]
fn guests_are_undisturbed_by_threads_that_keep_loading_their_fpu() {
    #[repr(align(16))]
    struct Area([u8; 512]);
    let vmm = with_drive().start();
    thread::scope(|scope| {
        let guest = scope.spawn(|| vmm.create().run("fill; echo alive"));
        let mut area = Area([0; 512]);
        while !guest.is_finished() {
            // SAFETY: the area is aligned and large enough, and the state loaded is the one just saved.
            unsafe {
                _fxsave64(area.0.as_mut_ptr());
                _fxrstor64(area.0.as_ptr());
            }
        }
        assert!(guest.join().unwrap().ends_with("alive"));
    });
}

#[test]
fn a_page_remapped_after_the_checkpoint_is_translated_as_before_it() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    sandbox.run("poke 0x400000 1; poke 0x500000 2; remap 0x400000");
    let first = sandbox.checkpoint();
    for _ in 0..20 {
        assert_eq!(ask(&sandbox, "remap 0x500000; window"), 2);
        sandbox.rollback();
        assert_eq!(ask(&sandbox, "window"), 1);
    }
    sandbox.run("remap 0x500000");
    let second = sandbox.checkpoint();
    for (snapshot, expected) in [(&first, 1), (&second, 2), (&first, 1)] {
        sandbox.rollback_to(&snapshot.id);
        assert_eq!(ask(&sandbox, "window"), expected);
    }
}
