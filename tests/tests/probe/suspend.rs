//! Suspending, waking, and the cap on running sandboxes.

use std::sync::Barrier;
use std::thread;

use crate::support::*;

#[test]
fn a_suspended_sandbox_holds_no_vm_thread_or_descriptor_and_wakes_unchanged() {
    let vmm = Vmm::probe().flag("--spares", 0).start();
    vmm.create().suspend();
    wait_until("the first VM to go", || vmm.usage().vms == 0);
    let before = vmm.usage();

    let sandboxes: Vec<_> = (0..30).map(|_| vmm.create()).collect();
    for (sandbox, value) in sandboxes.iter().zip(1..) {
        sandbox.run(&format!("dirty 20 1 {value}"));
        sandbox.suspend();
    }
    wait_for_usage(&vmm, before, |now| {
        now.vms == 0 && now.threads <= before.threads && now.descriptors <= before.descriptors
    });
    assert_eq!(vmm.metric(r#"coppice_sandboxes{state="suspended"}"#), 31.0);
    for (sandbox, value) in sandboxes.iter().zip(1..) {
        assert_eq!(ask(sandbox, "state"), value);
        assert_eq!(sandbox.state(), "running");
    }
}

#[test]
fn suspending_does_not_move_the_target_of_a_rollback() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    sandbox.run("dirty 5 1 1");
    let saved = sandbox.checkpoint();
    sandbox.run("dirty 5 1 2");
    sandbox.suspend();
    assert_eq!(sandbox.rollback().id, saved.id);
    assert_eq!(ask(&sandbox, "state"), 1);
}

#[test]
fn a_suspended_sandbox_can_be_checkpointed_forked_and_born_that_way() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create_with(json!({"suspended": true}));
    assert_eq!(sandbox.state(), "suspended");
    sandbox.run("dirty 5 1 4");
    sandbox.suspend();
    let child = sandbox.fork_with(json!({"suspended": true})).remove(0);
    assert_eq!(child.state(), "suspended");
    let copy = vmm.create_with(json!({"snapshot": child.checkpoint().id}));
    assert_eq!([&sandbox, &child, &copy].map(|each| ask(each, "state")), [4; 3]);
}

#[test]
fn calls_that_race_each_other_and_a_suspend_all_reach_one_vm() {
    let vmm = Vmm::probe().start();
    let sandbox = &vmm.create();
    let barrier = &Barrier::new(4);
    let address = |caller: u64| 4 * MIB + 4096 * caller;
    for round in 1..=rounds(100, 16) {
        if round % 2 == 0 {
            sandbox.suspend();
        }
        thread::scope(|scope| {
            for caller in 0..3 {
                scope.spawn(move || {
                    barrier.wait();
                    sandbox.run(&format!("poke {} {round}", address(caller)))
                });
            }
            barrier.wait();
            if let Err(error) = sandbox.try_post("suspend", json!({})) {
                assert_eq!(error.code(), Some("wrong_state"), "{error}");
            }
        });
        for caller in 0..3 {
            assert_eq!(ask(sandbox, &format!("peek {}", address(caller))), round);
        }
    }
}

#[test]
fn an_idle_sandbox_suspends_by_itself_but_not_during_a_call() {
    let vmm = Vmm::probe().flag("--idle-suspend-ms", 100).start();
    let idle = vmm.create();
    let busy = vmm.create();
    let call = occupy(&busy);
    idle.run("dirty 5 1 3");
    wait_until("the idle one to suspend", || idle.state() == "suspended");
    linger();
    assert_eq!(busy.state(), "running");
    drop(call);
    wait_until("the other to suspend", || busy.state() == "suspended");
    assert_eq!(ask(&idle, "state"), 3);
}

#[test]
fn pages_that_a_rollback_copied_are_given_back_once_the_sandbox_is_idle() {
    let vmm = Vmm::probe().flag("--idle-suspend-ms", 0).start();
    let sandbox = vmm.create();
    sandbox.run("dirty 100 1 7");
    let sum = sandbox.run("sum");
    let _ = sandbox.checkpoint();
    let before = vmm.usage();
    for places in 0..rounds(40, 10) {
        sandbox.run(&format!("dirty 1000 {places} 1"));
        sandbox.rollback();
    }
    // The golden file's pages stay mapped, but they are the page cache's, and everyone's.
    let held = |usage: Usage| usage.anonymous_bytes + usage.memfd_bytes;
    wait_for_usage(&vmm, before, |now| held(now) < held(before) + 16 * MIB);
    assert_eq!((sandbox.state().as_str(), sandbox.run("sum")), ("running", sum));
    sandbox.verify();
}

#[test]
fn at_the_cap_idle_sandboxes_give_way_and_all_answer_in_turn() {
    let vmm = Vmm::probe().flag("--max-running", 4).start();
    let children = vmm.create().fork(rounds(50, 12));
    assert!(count_in_state(&vmm, "running") <= 4);
    thread::scope(|scope| {
        for group in children.chunks(rounds(5, 2)) {
            scope.spawn(move || {
                let names: Vec<_> = group.iter().map(|child| child.run("hostname")).collect();
                for (child, value) in group.iter().zip(1..) {
                    child.run(&format!("dirty 10 1 {value}"));
                }
                for ((child, name), value) in group.iter().zip(names).zip(1..) {
                    assert_eq!((child.run("hostname"), ask(child, "state")), (name, value));
                }
            });
        }
    });
    assert!(count_in_state(&vmm, "running") <= 4);
}

#[test]
fn a_call_queues_while_every_vm_is_busy() {
    let vmm = Vmm::probe().flag("--max-running", 2).start();
    let first = vmm.create();
    let second = vmm.create();
    let third = vmm.create_with(json!({"suspended": true}));
    let first_call = occupy(&first);
    let _second_call = occupy(&second);
    let mut queued = third.begin("exec", json!({"command": "echo at last"}));
    linger();
    assert_eq!([&first, &second, &third].map(Sandbox::state), ["running", "running", "suspended"]);

    drop(first_call);
    assert_eq!(Output::from(queued.receive().unwrap()).success(), "at last");
    assert_eq!([&first, &second].map(Sandbox::state), ["suspended", "running"]);
}

#[test]
fn a_request_that_waits_is_dropped_when_its_client_hangs_up() {
    let vmm = Vmm::probe().flag("--max-running", 1).start();
    let sandbox = vmm.create();
    let snapshot = sandbox.checkpoint().id;
    let call = start_call(&sandbox, "echo", WAIT, true);
    let before = vmm.usage();
    let snapshots = vmm.snapshots().len();
    let mut waiting: Vec<_> = ["checkpoint", "fork", "suspend", "verify"]
        .map(|action| sandbox.begin(action, json!({})))
        .into();
    for body in [json!({}), json!({"snapshot": snapshot})] {
        waiting.push(vmm.connect());
        waiting.last_mut().unwrap().send("POST", "/v1/sandboxes", Some(&body)).unwrap();
    }
    wait_until("both to queue", || vmm.sandboxes().len() == 3);
    drop(waiting);
    wait_for_usage(&vmm, before, |now| now.threads <= before.threads);
    drop(call);
    sandbox.run("echo");
    assert_eq!((vmm.sandboxes().len(), vmm.snapshots().len()), (1, snapshots));
}
