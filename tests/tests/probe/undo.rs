//! The ends of an atomic call that are off its caller's clock. Nobody can tell.

use std::thread;

use crate::support::*;

const EXEC_PAGES: &str = "coppice_pages_moved_total{operation=\"exec\"}";

fn uncounted(sandbox: &Sandbox, command: &str) -> Output {
    sandbox.exec(json!({"command": command, "atomic": true, "count_pages": false}))
}

#[test]
fn whatever_follows_the_reply_finds_the_call_undone() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    sandbox.run("idle; write 0 1; dirty 300 1 1");
    let look = "state; sum 5000 2; read 0";
    let before = sandbox.run(look);
    let followers: [&dyn Fn() -> String; 5] = [
        &|| sandbox.run(look),
        &|| sandbox.atomic(look).success(),
        &|| sandbox.fork(1)[0].run(look),
        &|| vmm.create_with(json!({"snapshot": sandbox.checkpoint().id})).run(look),
        &|| {
            sandbox.suspend();
            sandbox.run(look)
        },
    ];
    for follow in followers.iter().cycle().take(rounds(50, 5)) {
        let output = uncounted(&sandbox, "write 0 2; exit 1 5000 2 2");
        assert!(output.rolled_back && output.pages == 0, "{output:?}");
        assert_eq!(follow(), before);
    }
    sandbox.verify();
}

#[test]
fn the_undo_comes_with_no_further_request_and_counts_in_the_metrics() {
    let vmm = Vmm::probe().start();
    uncounted(&vmm.create(), "exit 1 1000 1 1");
    wait_until("the undo", || vmm.metric(EXEC_PAGES) >= 1000.0);
}

#[test]
fn a_guest_that_crashed_is_never_seen_stopped() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    for _ in 0..rounds(20, 2) {
        assert!(uncounted(&sandbox, "crash").rolled_back);
        assert_eq!(sandbox.state(), "running");
    }
}

#[test]
fn a_kept_calls_pages_are_stored_while_the_sandbox_is_quiet_and_a_plain_calls_are_not_lost() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    sandbox.run("idle");
    sandbox.atomic("dirty 2000 1 1").success();
    let dirty_pages = || number(&sandbox.verify()["dirty_pages"]);
    wait_until("its next snapshot", || {
        thread::sleep(scaled(0.3));
        dirty_pages() < 100
    });
    let undone = sandbox.atomic("exit 1 10 2 2");
    assert!(undone.rolled_back && undone.pages < 100, "{undone:?}");
    assert_eq!(ask(&sandbox, "state"), 1);

    sandbox.run("dirty 10 3 3");
    assert!(sandbox.atomic("exit 1 10 4 4").rolled_back);
    assert_eq!(ask(&sandbox, "state"), 3);
}
