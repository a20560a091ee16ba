//! A call as a transaction.

use std::thread;
use std::time::Duration;

use coppice_tests::{Output, Sandbox, json, scaled, scaled_ms};

use crate::support::{Guest, finish, monitor, sandbox, sleep};

/// Makes an atomic call that does damage, prints, and then goes on to `ending`.
#[track_caller]
fn assert_undone(ending: &str, timeout_ms: Option<u64>) -> Output {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run("echo kept >/root/file");
    let command = format!("echo lost >/root/file; echo so far; {ending}");
    let output =
        sandbox.exec(json!({"command": command, "atomic": true, "timeout_ms": timeout_ms}));
    assert!(output.rolled_back && output.stdout == "so far\n", "{output:?}");
    assert_eq!(sandbox.run("cat /root/file"), "kept");
    sandbox.assert_quiet_kernel();
    output
}

#[test]
fn a_successful_call_stays_and_leaves_no_snapshot() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let snapshots = vmm.snapshots().len();
    let output = sandbox.atomic("echo new >/root/file");
    assert_eq!((output.exit_code, output.rolled_back), (0, false));
    assert!(sandbox.atomic("rm /root/file; false").rolled_back);
    assert_eq!(sandbox.run("cat /root/file"), "new");
    assert_eq!(vmm.snapshots().len(), snapshots);
}

#[test]
fn a_failed_call_brings_back_processes_and_system_files() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.start_server();
    sandbox.ask("(data := list(range(1000))) and None");
    let output =
        sandbox.atomic("pkill -KILL -x python3 && rm -r /usr/lib/x86_64-linux-gnu && exit 7");
    assert_eq!((output.exit_code, output.rolled_back), (7, true));
    assert_eq!(sandbox.ask("sum(data)"), "499500");
    sandbox.ask("drop_caches()");
    sandbox.run("git --version");
    sandbox.verify();
}

#[test]
fn a_non_zero_exit_rolls_back() {
    assert_eq!(assert_undone("exit 5", None).exit_code, 5);
}

#[test]
fn a_timeout_rolls_back() {
    assert!(assert_undone("sleep 9999", Some(scaled_ms(500))).timed_out);
}

#[test]
fn running_out_of_memory_rolls_back_even_if_the_call_exits_with_zero() {
    let output = assert_undone("tail /dev/zero; true", None);
    assert!(output.out_of_memory && output.guest_failure.is_none(), "{output:?}");
}

#[test]
fn a_kernel_panic_rolls_back() {
    let output = assert_undone(&format!("{}; echo c >/proc/sysrq-trigger", sleep(0.1)), None);
    assert!(output.exit_code == 255 && output.guest_failure.is_some(), "{output:?}");
}

#[test]
fn a_guest_that_stops_answering_rolls_back() {
    let freeze_init =
        "cd /sys/fs/cgroup; mkdir ice; echo 1 >ice/cgroup.procs; echo 1 >ice/cgroup.freeze";
    let output = assert_undone(&format!("{}; {freeze_init}", sleep(0.1)), None);
    assert!(output.exit_code == 255 && output.guest_failure.is_some(), "{output:?}");
}

#[test]
fn a_guest_that_powered_off_rebooted_or_panicked_can_be_rolled_back() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run("echo kept >/root/file");
    sandbox.checkpoint();
    for key in ["o", "b", "c"] {
        let output =
            sandbox.attempt(&format!("rm /root/file; echo {key} >/proc/sysrq-trigger; sleep 9999"));
        assert!(output.guest_failure.is_some() && !output.rolled_back, "{key}: {output:?}");
        // The call can hear of the guest's end a moment before the sandbox does.
        coppice_tests::wait_until("it to be stopped", || sandbox.state() == "stopped");
        sandbox.rollback();
        assert_eq!(sandbox.run("cat /root/file"), "kept");
    }
}

#[test]
fn a_failing_atomic_call_never_undoes_another_calls_work() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let earlier = sandbox.start(&format!("{}; touch /root/earlier", sleep(0.2)), json!({}));
    let atomic = sandbox
        .start(&format!("touch /root/atomic; {}; false", sleep(0.2)), json!({"atomic": true}));
    sandbox.run("touch /root/later");
    finish(earlier).success();
    assert!(finish(atomic).rolled_back);
    assert_eq!(sandbox.run("ls /root"), "earlier\nlater");
}

#[test]
fn a_client_that_hangs_up_has_its_call_rolled_back() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let call = sandbox
        .start("touch /root/half; echo halfway >/dev/ttyS0; sleep 9999", json!({"atomic": true}));
    coppice_tests::wait_until("the call to do half its work", || {
        sandbox.console().contains("halfway")
    });
    drop(call);
    assert_eq!(sandbox.run("ls /root; ! pgrep -x sleep"), "");
}

/// The time in the mark shows whether it was undone and made again.
const MARK_LATER: &str = "sleep 3; date +%s%N >/dev/shm/mark";

#[track_caller]
fn assert_an_undo_keeps_the_mark(sandboxes: &[Sandbox]) {
    thread::sleep(Duration::from_secs(3) + scaled(1.0));
    for (index, sandbox) in sandboxes.iter().enumerate() {
        let undone = sandbox.atomic("cat /dev/shm/mark; false");
        assert!(undone.rolled_back && undone.stderr.is_empty(), "{index}: {undone:?}");
        assert_eq!(sandbox.run("cat /dev/shm/mark"), undone.stdout.trim(), "{index}");
    }
}

#[test]
fn an_undo_keeps_the_earlier_work_of_a_process_that_has_left_its_cgroup() {
    let vmm = monitor();
    let start_in = |cgroup| {
        let sandbox = sandbox(&vmm);
        let leave = format!("mkdir -p {cgroup} && echo $$ >{cgroup}/cgroup.procs || exit");
        sandbox.run(&format!("{leave}; ({MARK_LATER}) >/dev/null 2>&1 &"));
        sandbox.checkpoint();
        sandbox
    };
    let cgroups = ["/sys/fs/cgroup", "/sys/fs/cgroup/own", "/sys/fs/cgroup/calls/own"];
    assert_an_undo_keeps_the_mark(&cgroups.map(start_in));
}

#[test]
fn a_containers_cgroup_is_frozen_across_a_snapshot_and_one_that_its_user_froze_stays_so() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run(
        "cd /sys/fs/cgroup; mkdir docker paused; echo 1 >paused/cgroup.freeze
        sleep 9999 >/dev/null 2>&1 & echo $! >docker/cgroup.procs",
    );
    let snapshot = sandbox.checkpoint().id;
    let states = "cd /sys/fs/cgroup; cat docker/cgroup.freeze paused/cgroup.freeze";
    assert_eq!(vmm.create_with(json!({"snapshot": snapshot, "frozen": true})).run(states), "1\n1");
    assert_eq!(vmm.create_with(json!({"snapshot": snapshot})).run(states), "0\n1");
    assert_eq!(sandbox.run(states), "0\n1");
}

#[test]
fn an_undo_keeps_the_work_of_a_call_that_a_snapshot_caught_unfrozen() {
    let vmm = monitor();
    let start = sandbox(&vmm).checkpoint_with(json!({"name": "start"})).id;
    let frozen = vmm.create_with(json!({"snapshot": start, "frozen": true}));
    let copy = thread::scope(|scope| {
        scope.spawn(|| frozen.run(&format!("touch /dev/shm/begun; {MARK_LATER}")));
        frozen.run("until [ -e /dev/shm/begun ]; do sleep 0.1; done");
        vmm.create_with(json!({"snapshot": frozen.checkpoint().id}))
    });
    assert_an_undo_keeps_the_mark(&[copy]);
}

#[test]
fn an_exit_code_that_the_call_names_is_no_failure() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    for (code, is_kept) in [(0, true), (1, true), (2, false)] {
        let command = format!("touch {code}; exit {code}");
        let call = json!({"command": command, "atomic": true, "ok_exit_codes": [1]});
        let reply = sandbox.post("exec", call);
        assert!(reply["exit_code"] == code && reply["ok"] == is_kept, "{reply}");
    }
    let late = json!({"argv": ["sleep", "999"], "atomic": true, "ok_exit_codes": [124], "timeout_ms": 200});
    assert!(sandbox.exec(late).rolled_back);
    assert_eq!(sandbox.run("ls"), "0\n1");
}
