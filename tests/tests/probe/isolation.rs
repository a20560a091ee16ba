//! One guest or client cannot hold up another.

use std::io::Write;
use std::os::unix::net::UnixStream;

use crate::support::*;

/// Uses every main operation, and checks its result.
fn exercise(sandbox: &Sandbox) {
    sandbox.run("dirty 50 1 1");
    sandbox.checkpoint();
    sandbox.run("dirty 50 1 2");
    sandbox.rollback();
    assert_eq!(ask(&sandbox.fork(1)[0], "state"), 1);
    sandbox.verify();
}

#[test]
fn a_crash_or_a_bad_virtqueue_ends_that_sandbox_alone() {
    let vmm = Vmm::probe().start();
    let bystander = vmm.create();
    let culprit = vmm.create();
    for fault in ["crash", "break index", "break loop", "break outside"] {
        let output = culprit.exec(json!({"command": format!("{fault}; {WAIT}")}));
        assert!(output.guest_failure.is_some(), "{fault}: {output:?}");
        assert_eq!(culprit.state(), "stopped");
        exercise(&bystander);
        culprit.rollback();
        assert_ne!(culprit.run("random"), culprit.run("random"));
    }
}

#[test]
fn a_guest_that_spins_for_ever_holds_up_no_other_and_can_be_deleted() {
    let vmm = Vmm::probe().start();
    let bystander = vmm.create();
    let spinner = vmm.create();
    let _call = start_call(&spinner, "echo", "spin", false);
    exercise(&bystander);
    spinner.delete();
    assert!(vmm.sandboxes().iter().all(|sandbox| sandbox["id"] != spinner.id));
}

#[test]
fn slow_calls_hold_up_no_other_sandbox() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let children = sandbox.fork(20);
    let hold = |(index, child)| start_call(child, "echo", WAIT, index % 2 == 0);
    let _calls: Vec<_> = children.iter().enumerate().map(hold).collect();
    exercise(&sandbox);
}

#[test]
fn clients_that_stall_or_never_read_hold_up_no_other() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let stall = |start: &str| {
        let mut stream = UnixStream::connect(vmm.socket()).unwrap();
        stream.write_all(start.as_bytes()).unwrap();
        stream
    };
    let half_a_body =
        format!("POST {}/exec HTTP/1.1\r\nContent-Length: 99\r\n\r\n{{", sandbox.path());
    let starts = ["", "GET /v1/sand", &half_a_body];
    let _stalled: Vec<_> = starts.into_iter().cycle().take(30).map(stall).collect();
    // Far more than a socket's buffer holds.
    let mut deaf = start_call(&sandbox, "echo", "print 2000000", true);
    exercise(&sandbox);
    assert!(Output::from(deaf.receive().unwrap()).stdout.len() > 2_000_000);
}
