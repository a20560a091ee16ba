//! Calls that wait for each other, or for a guest that the host does not run.

use std::thread;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn what_needs_a_sandbox_to_itself_gives_up_on_an_open_stream_and_names_it() {
    let vmm = Vmm::probe().start();
    let requests = [("exec", json!({"command": "state", "atomic": true})), ("suspend", json!({}))];
    let waits = requests.map(|(action, body)| {
        let sandbox = vmm.create();
        let command = format!("echo begun; {WAIT}");
        let mut stream = sandbox.stream("exec", json!({"command": command, "interactive": true}));
        stream.receive().unwrap();
        let waiting = sandbox.begin(action, body);
        (sandbox, stream, waiting)
    });
    for (sandbox, stream, mut waiting) in waits {
        assert_refused(waiting.receive(), "wrong_state", WAIT);
        drop(stream);
        sandbox.atomic("state").success();
    }
}

#[test]
fn a_calls_time_limit_covers_its_wait_and_the_error_says_for_what() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let hasty = |atomic: bool| {
        let body = json!({"command": "dirty 1 1 5", "atomic": atomic, "timeout_ms": 100});
        sandbox.try_post("exec", body)
    };
    let long = occupy(&sandbox);
    assert_refused(hasty(true), "wrong_state", WAIT);
    drop(long);
    let long = start_call(&sandbox, "echo", WAIT, true);
    assert_refused(hasty(false), "wrong_state", "the atomic call");
    drop(long);
    assert_eq!(ask(&sandbox, "state"), 0);
}

#[test]
fn a_calls_time_limit_covers_its_wait_for_a_place_to_run() {
    let vmm = Vmm::probe().flag("--max-running", 1).start();
    let busy = vmm.create();
    let _long = occupy(&busy);
    let other = vmm.create_with(json!({"suspended": true}));
    let hasty = other.try_post("exec", json!({"command": "state", "timeout_ms": 100}));
    assert_refused(hasty, "over_budget", "places to run");
}

#[test]
fn time_that_the_host_did_not_give_a_guest_is_not_its_silence() {
    let vmm = Vmm::probe().flag("--time-scale", 1).flag("--spares", 0).start();
    let sandbox = boot_default(&vmm);
    let mut call = start_call(&sandbox, "echo", "io port", false);
    // A stop takes every thread. Only a tracer can hold the vCPU's alone, as an overloaded host does.
    let vcpu = vcpu_thread(&vmm);
    let trace = |request| {
        // SAFETY: these requests take no address and no data.
        let result = unsafe { libc::ptrace(request, vcpu, 0_usize, 0_usize) };
        assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
    };
    trace(libc::PTRACE_SEIZE);
    trace(libc::PTRACE_INTERRUPT);
    thread::sleep(Duration::from_secs(7));
    trace(libc::PTRACE_DETACH);
    vmm.signal(Signal::STOP);
    thread::sleep(Duration::from_secs(6));
    vmm.signal(Signal::CONT);

    sandbox.run("state");
    Output::from(call.receive().unwrap()).success();
}

fn vcpu_thread(vmm: &Vmm) -> libc::pid_t {
    let threads = std::fs::read_dir(format!("/proc/{}/task", vmm.pid())).unwrap().flatten();
    let mut vcpus = threads.filter(|thread| {
        std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name.contains("vcpu"))
    });
    let vcpu = vcpus.next().unwrap().file_name();
    assert!(vcpus.next().is_none());
    vcpu.to_str().unwrap().parse().unwrap()
}
