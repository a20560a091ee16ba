//! A call that takes too much ends with the cause, and the next one works.

use coppice_tests::{Output, Sandbox, Value, json, wait_until};

use crate::support::{Guest, monitor, sandbox};

#[track_caller]
fn assert_exceeds(sandbox: &Sandbox, command: &str, limits: Value, resource: &str) -> Output {
    let output = sandbox.exec(json!({"command": command, "limits": limits}));
    let code = output.exit_code;
    let exceeded = output.exceeded.as_deref();
    assert!(
        code != 0 && exceeded == Some(resource),
        "{code}, {exceeded:?}: {:.999}",
        output.stderr
    );
    assert_eq!(sandbox.attempt("exit 1").exceeded, None);
    output
}

#[test]
fn a_limit_on_memory_ends_the_whole_call_and_no_other() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run("sleep 9999 &");
    let hog = "head -c 20M /dev/zero | tail; sleep 9999";
    assert!(assert_exceeds(&sandbox, hog, json!({"memory_mib": 8}), "memory").out_of_memory);
    assert_eq!(sandbox.run("pgrep -cx sleep"), "1");
}

#[test]
fn a_fork_bomb_is_killed_even_after_its_call_has_returned() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let bomb = "b() { b | b & }; b";
    let limits = json!({"processes": 30});
    assert_exceeds(&sandbox, &format!("{bomb}; sleep 9999"), limits.clone(), "processes");
    sandbox
        .exec(json!({"command": format!("(sleep 0.1; {bomb}; sleep 9999) &"), "limits": limits}));
    let route = format!("{}/processes", sandbox.path());
    wait_until("the bomb to die", || vmm.get(&route) == json!({"processes": []}));
}

#[test]
fn a_limit_on_cpu_throttles_the_call() {
    let vmm = monitor();
    let command = "cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat cpu.max
        until [[ $(<cpu.stat) =~ nr_throttled\\ [1-9] ]]; do :; done";
    let output = sandbox(&vmm).exec(json!({"command": command, "limits": {"cpus": 0.5}}));
    assert_eq!(output.success(), "50000 100000");
}

#[test]
fn a_limit_on_output_ends_the_call_at_that_byte() {
    let vmm = monitor();
    let output = assert_exceeds(&sandbox(&vmm), "yes", json!({"output_bytes": 100_001}), "output");
    assert_eq!((output.stdout.len(), output.truncated), (100_001, true));
}

#[test]
fn a_full_disk_is_named_and_an_atomic_call_gives_the_space_back() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let output = sandbox.atomic("fallocate -l 100G /fill; cat /dev/zero >/more");
    assert_eq!(
        (output.exceeded.as_deref(), output.rolled_back),
        (Some("disk"), true),
        "{output:?}"
    );
    sandbox.run("head -c 2M /dev/zero >/more");
}

#[test]
#[ignore = "writes 256 MiB"]
fn a_fork_bomb_and_endless_output_end_with_no_limit_given() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    assert_exceeds(&sandbox, "b() { b | b & }; b; sleep 9999", Value::Null, "processes");
    assert_exceeds(&sandbox, "yes", Value::Null, "output");
    assert_eq!(sandbox.run("echo fine"), "fine");
}
