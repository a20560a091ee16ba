//! Init goes on serving, whatever calls do.

use coppice_tests::{assert_refused, json, scaled_ms, wait_until};

use crate::support::{Guest, monitor, sandbox, sleep};

#[test]
fn a_call_that_takes_all_memory_ends_with_the_cause() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let output = sandbox.exec(json!({"argv": ["tail", "/dev/zero"]}));
    assert_eq!((output.exit_code, output.out_of_memory), (137, true), "{output:?}");
    let next = sandbox.attempt("true");
    assert_eq!((next.exit_code, next.out_of_memory), (0, false));
}

#[test]
fn a_call_that_takes_all_the_cpu_still_times_out() {
    let vmm = monitor();
    let command = "for i in {1..30}; do while :; do :; done & done; wait";
    let output = sandbox(&vmm).exec(json!({"command": command, "timeout_ms": scaled_ms(700)}));
    assert!(output.timed_out && output.guest_failure.is_none(), "{output:?}");
}

#[test]
fn a_call_that_forks_without_end_is_killed_with_the_cause() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.install("swarm", include_str!("guest/swarm.c"));
    let output = sandbox.attempt("swarm; sleep 9999");
    assert_eq!((output.exit_code, output.exceeded.as_deref()), (137, Some("processes")));
    wait_until("init to reap them all", || sandbox.attempt("pgrep -x swarm").exit_code == 1);
}

#[test]
fn cgroups_go_when_their_last_process_does() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let count =
        || sandbox.run("find /sys/fs/cgroup/calls -mindepth 1 -type d ! -name service-* | wc -l");
    sandbox.run("cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); mkdir -p a/b c; sleep 9999 & echo $! >a/b/cgroup.procs");
    assert_eq!(count(), "5");
    sandbox.run("pkill -x sleep");
    wait_until("only the counting call's cgroup to be left", || count() == "1");
}

#[test]
fn an_idle_init_never_wakes() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    // In the background, since the monitor pings init during a call.
    let switches = "grep ctxt_switches /proc/1/status";
    let settle = sleep(0.1);
    let idle = sleep(0.3);
    sandbox.run(&format!(
        "({settle}; {switches} >/run/a; {idle}; {switches} >/run/b; echo measured >/dev/ttyS0) &"
    ));
    wait_until("the measurement", || sandbox.console().contains("measured"));
    sandbox.run("diff /run/a /run/b");
}

#[test]
fn calls_go_on_after_the_system_is_deleted() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.attempt("rm -rf /etc /root /dev /run /bin /usr/bin /lib64");
    sandbox.checkpoint();
    sandbox.rollback();
    assert_eq!(sandbox.attempt("true").exit_code, 127);
    let hash = sandbox.exec(json!({"argv": ["/proc/1/exe", "files", "hash"], "stdin": "/sbin\0"}));
    assert!(hash.success().ends_with(" /sbin\0"));
}

#[test]
fn a_fifo_in_place_of_the_password_file_hangs_nothing() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run("rm /etc/passwd; mkfifo /etc/passwd");
    assert_eq!(sandbox.exec(json!({"argv": ["printenv", "USER"]})).success(), "root");
    assert_refused(
        sandbox.try_post("exec", json!({"argv": ["true"], "user": "user"})),
        "bad_request",
        "user",
    );
}

#[test]
fn an_image_without_bash_runs_commands_in_sh() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run("rm /usr/bin/bash");
    assert_eq!(sandbox.run("echo $0"), "sh");
}

#[test]
fn calls_can_make_containers() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let pivot = "import ctypes, os; c = ctypes.CDLL(None); recursive_bind = 0x5000
print(c.mount(b'/', b'/mnt', None, recursive_bind, None), c.pivot_root(b'/mnt', b'/mnt/tmp'))
print(os.getpid(), os.getuid())";
    let argv = [
        "unshare",
        "--map-root-user",
        "--mount",
        "--pid",
        "--net",
        "--fork",
        "python3",
        "-c",
        pivot,
    ];
    assert_eq!(sandbox.exec(json!({"argv": argv, "user": "user"})).success(), "0 0\n1 0");
}

#[test]
fn a_tool_that_writes_to_the_call_channel_harms_only_its_own_sandbox() {
    let vmm = monitor();
    let victim = sandbox(&vmm);
    let other = sandbox(&vmm);
    let write = |frames: &str| {
        let script = format!(
            "import ctypes, os
fd = next(int(n) for n in os.listdir('/proc/1/fd') if 'socket' in os.readlink('/proc/1/fd/' + n))
pidfd_getfd = 438
os.write(ctypes.CDLL(None).syscall(pidfd_getfd, os.pidfd_open(1), fd, 0), {frames})
print('wrote')"
        );
        victim.exec(json!({"argv": ["python3", "-Sc", script], "atomic": true}))
    };
    // An exit with status 7 for each of these calls, but from another timeline.
    let forged = "b''.join(bytes([7, 0, 0, 0, 1, call, 3, 14, 0, 0, 0]) for call in range(99))";
    assert_eq!(write(forged).success(), "wrote");
    for (frames, cause) in
        [(r"b'\xff' * 4", "over the limit"), (r"b'\3\0\0\0\1\1\x63'", "malformed")]
    {
        let output = write(frames);
        assert!(
            output.rolled_back && output.guest_failure.as_ref().unwrap().contains(cause),
            "{output:?}"
        );
    }
    assert_eq!([victim.run("echo fine"), other.run("echo fine")], ["fine"; 2]);
}
