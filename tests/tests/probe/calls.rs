//! Calls, atomic or not.

use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_client::Event;

use crate::support::*;

#[test]
fn a_failing_call_is_data_and_keeps_its_changes() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let output = sandbox.exec(json!({"argv": ["exit", "3", "10", "1", "8"]}));
    assert_eq!((output.exit_code, output.stdout.as_str(), output.rolled_back), (3, "3\n", false));
    assert_eq!(ask(&sandbox, "state"), 8);
}

#[test]
fn output_of_many_frames_arrives_whole_in_either_encoding() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let expected: Vec<u8> = (b'a'..=b'z').cycle().take(600_000).chain([b'\n']).collect();
    assert!(sandbox.exec(json!({"command": "print 600000"})).stdout.as_bytes() == expected);
    let encoded = sandbox.exec(json!({"command": "print 600000", "encoding": "base64"}));
    assert!(BASE64_STANDARD.decode(encoded.stdout).unwrap() == expected);
}

#[test]
fn the_host_bounds_the_output_of_a_guest_that_ignores_the_limit() {
    let vmm = Vmm::probe().start();
    let output = vmm.create().exec(json!({"command": format!("print {}", 9 * MIB)}));
    assert_eq!((output.truncated, output.stdout.len() as u64), (true, 8 * MIB));
}

#[test]
fn an_atomic_call_is_kept_on_success_and_undone_on_failure() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    let kept = sandbox.atomic("write 0 1; dirty 300 1 1");
    assert!(kept.exit_code == 0 && !kept.rolled_back, "{kept:?}");
    sandbox.run("write 1 2; dirty 300 2 2");
    let before = sandbox.run("sum; read 0; read 1");

    let undone = sandbox.atomic("write 0 3; write 1 3; exit 9 300 1 3");
    assert!(undone.exit_code == 9 && undone.rolled_back && undone.pages >= 300, "{undone:?}");
    assert_eq!(undone.stdout, "ok\nok\n9\n");
    assert_eq!(sandbox.run("sum; read 0; read 1"), before);
    assert_eq!(numbers(&sandbox, "read 0"), [1]);
    sandbox.verify();
}

#[test]
fn an_atomic_call_that_kills_or_wedges_the_guest_is_undone_and_keeps_its_output() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    sandbox.run("dirty 50 1 1");
    for ending in ["crash", "poweroff", "spin"] {
        let output = sandbox.atomic(&format!("echo so far; dirty 50 1 2; {ending}"));
        assert!(output.rolled_back && output.guest_failure.is_some(), "{output:?}");
        assert!(output.stdout.starts_with("so far\n"), "{output:?}");
        assert_eq!(ask(&sandbox, "state"), 1, "after {ending}");
    }
}

#[test]
fn the_host_ends_a_call_whose_guest_ignores_the_time_limit() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let command = format!("dirty 5 1 1; {WAIT}");
    let output = sandbox.exec(json!({"command": command, "atomic": true, "timeout_ms": 100}));
    assert!(output.timed_out && output.rolled_back, "{output:?}");
    assert_eq!(ask(&sandbox, "state"), 0);
}

#[test]
fn atomic_calls_leave_no_snapshot_and_no_memory_behind() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let own = sandbox.checkpoint();
    let snapshots = vmm.snapshots().len();
    let calls = rounds(1000, 60);
    for round in 1..=calls {
        let output = sandbox.atomic(&format!("exit {} 100 1 {round}", round % 2));
        assert_eq!(output.rolled_back, round % 2 == 1);
    }
    assert_eq!(vmm.snapshots().len(), snapshots);
    wait_until("the calls' pages to be freed", || snapshot_bytes(&vmm) < 4 * MIB);

    assert_eq!(ask(&sandbox, "state"), calls);
    assert_eq!(sandbox.rollback().id, own.id);
    assert_eq!(ask(&sandbox, "state"), 0);
}

#[test]
fn a_failing_atomic_call_loses_no_other_calls_acknowledged_work() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let address = |slot: u64| 4 * MIB + 4096 * slot;
    let slots = rounds(200, 30);
    thread::scope(|scope| {
        scope.spawn(|| (0..slots).for_each(|_| assert!(sandbox.atomic("exit 1").rolled_back)));
        for slot in 0..slots {
            let command = format!("poke {} 1", address(slot));
            sandbox.exec(json!({"command": command, "atomic": slot % 2 == 0})).success();
        }
    });
    for slot in 0..slots {
        assert_eq!(ask(&sandbox, &format!("peek {}", address(slot))), 1, "slot {slot}");
    }
}

#[test]
fn hanging_up_kills_a_call_and_undoes_only_an_atomic_one() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    drop(start_call(&sandbox, "dirty 10 1 1", WAIT, false));
    assert_eq!(ask(&sandbox, "state"), 1);
    drop(start_call(&sandbox, "dirty 10 1 2", WAIT, true));
    assert_eq!(ask(&sandbox, "state"), 1);
}

#[test]
fn rollback_interrupts_any_call_and_no_reply_goes_astray() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let clean = sandbox.checkpoint();
    for atomic in [false, true] {
        let mut call = start_call(&sandbox, "dirty 10 1 1", WAIT, atomic);
        sandbox.rollback_to(&clean.id);
        assert_refused(call.receive(), "interrupted_by_rollback", "rollback");
        assert_eq!(ask(&sandbox, "state"), 0);
    }

    // These fall inside the call's frames, which the restored guest goes on sending.
    let mut call = start_call(&sandbox, "echo", "print 2000000", false);
    let snapshots: Vec<_> = (0..5).map(|_| sandbox.checkpoint().id).collect();
    assert_eq!(Output::from(call.receive().unwrap()).stdout.len(), "\nok\n\n".len() + 2_000_000);
    for snapshot in snapshots {
        sandbox.rollback_to(&snapshot);
        assert_eq!(sandbox.run("echo mine"), "mine");
    }
}

#[test]
fn a_checkpoint_never_captures_half_of_an_atomic_call() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let call = start_call(&sandbox, "dirty 10 1 1", WAIT, true);
    let mut checkpoint = sandbox.begin("checkpoint", json!({}));
    linger();
    drop(call);
    let snapshot = checkpoint.receive().unwrap();
    assert_eq!(ask(&vmm.create_with(json!({"snapshot": snapshot["id"]})), "state"), 0);
}

#[test]
fn the_host_bounds_the_unread_stream_of_a_guest_that_ignores_flow_control() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let command = format!("print {}; flood 5", 20 * MIB);
    let mut call = sandbox.stream("exec", json!({"command": command}));
    wait_until("the guest to have sent it all", || sandbox.console().ends_with("abcde\n"));
    let mut received = Vec::new();
    let reply = loop {
        match call.receive().unwrap() {
            Event::Stdout(bytes) | Event::Stderr(bytes) => received.extend(bytes),
            Event::End(reply) => break json!(reply),
        }
    };
    assert!(reply["truncated"] == true && received.len() as u64 <= 17 * MIB, "{reply}");
    assert!(received.iter().copied().eq((b'a'..=b'z').cycle().take(received.len())));
}

#[test]
fn a_streaming_call_ends_with_the_cause_of_a_rollback_or_a_bad_frame() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let mut call = sandbox.stream("exec", json!({"command": format!("flood 5; {WAIT}")}));
    wait_until("the call to start", || sandbox.console().ends_with("abcde\n"));
    sandbox.rollback();
    let error = std::iter::repeat_with(|| call.receive()).find(Result::is_err).unwrap();
    assert_refused(error, "interrupted_by_rollback", "rollback");

    let mut call = sandbox.stream("exec", json!({"command": WAIT}));
    call.input().signal(200).unwrap();
    assert_refused(call.receive(), "bad_request", "signal");
    assert_eq!(sandbox.run("echo fine"), "fine");
}

#[test]
fn limits_and_forms_that_make_no_sense_are_refused() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    for (action, body, cause) in [
        ("exec", json!({"command": "echo", "limits": {"cpus": 0}}), "cpus"),
        ("exec", json!({"command": "echo", "limits": {"memory_mib": u64::MAX}}), "memory_mib"),
        ("exec", json!({"command": "echo", "limits": {"files": 1}}), "files"),
        ("exec", json!({"command": "echo", "interactive": true}), "streaming"),
        ("processes", json!({"command": "echo", "atomic": true}), "atomic"),
        ("code", json!({"code": "1", "language": "cobol"}), "cobol"),
    ] {
        assert_refused(sandbox.try_post(action, body), "bad_request", cause);
    }
}
