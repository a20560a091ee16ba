//! A process for each VM, and what is left when one of the monitor's processes ends.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::debugger::status;
use crate::support::*;

const SPAWNER: &str = "coppice-spawner";

fn try_state(sandbox: &Sandbox) -> Result<Value, Error> {
    sandbox.try_post("exec", json!({"command": "state"}))
}

#[test]
fn each_sandbox_has_its_own_worker_but_for_firecrackers_and_with_no_workers() {
    let vmm = Vmm::probe().start();
    let booted = boot_default(&vmm);
    let children = booted.fork(2);
    assert_eq!(booted.info()["pid"], Value::Null);
    let pids = [children[0].pid(), children[1].pid()];
    assert!(pids[0] != pids[1] && pids.iter().all(|pid| vmm.workers().contains(pid)));
    children[0].suspend();
    assert_eq!(children[0].info()["pid"], Value::Null);
    wait_until("its worker to end", || !is_alive(pids[0]));

    let vmm = Vmm::probe().switch("--no-workers").start();
    assert_eq!(vmm.create().info()["pid"], Value::Null);
    assert!(vmm.workers().is_empty());
}

#[test]
fn the_kernel_ends_a_worker_before_the_monitor_when_memory_runs_out() {
    let vmm = Vmm::probe().start();
    let score = |pid: u32| std::fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap();
    assert_eq!(score(vmm.create().pid()), "500\n");
    assert_eq!(score(vmm.pid()), score(std::process::id()));
}

#[test]
fn a_workers_death_takes_its_sandbox_to_its_last_capture_and_is_told_once() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    let sibling = sandbox.fork(1).remove(0);
    sibling.run("dirty 50 1 9; write 0 9");
    sandbox.run("dirty 50 1 1; write 0 1");
    sandbox.checkpoint();
    let mut call = start_call(&sandbox, "dirty 50 1 2; write 0 2", WAIT, false);

    kill(sandbox.pid());
    let output = Output::from(call.receive().unwrap());
    assert_eq!(output.guest_failure.unwrap(), "its worker process ended");
    assert_eq!(sandbox.state(), "suspended");
    assert_refused(sandbox.try_post("checkpoint", json!({})), "state_lost", "is as it was at 20");
    assert_eq!((ask(&sandbox, "state"), ask(&sandbox, "read 0")), (1, 1));
    assert_eq!((ask(&sibling, "state"), ask(&sibling, "read 0")), (9, 9));
    sandbox.verify();
}

#[test]
fn an_atomic_call_whose_worker_dies_is_rolled_back_and_nothing_else_is_lost() {
    let vmm = with_drive().start();
    let sandbox = vmm.create();
    sandbox.run("dirty 50 1 1; write 0 1");
    let mut call = start_call(&sandbox, "dirty 50 1 2; write 0 2", WAIT, true);
    kill(sandbox.pid());
    let output = Output::from(call.receive().unwrap());
    assert!(output.rolled_back && output.guest_failure.is_some(), "{output:?}");
    assert_eq!((ask(&sandbox, "state"), ask(&sandbox, "read 0")), (1, 1));
}

#[test]
fn a_rollback_whose_restore_fails_after_its_answer_holds_in_a_new_worker() {
    // The filter would take an injected fault for a forbidden call.
    let vmm = Vmm::probe().switch("--no-seccomp").start();
    let sandbox = vmm.create();
    sandbox.run("dirty 50 1 1");
    sandbox.checkpoint();
    sandbox.run("dirty 50 1 2");
    let pid = sandbox.pid();
    // The last step of a restore draws the guest's new generation id.
    let flags = ["--output=/dev/null", "--inject=getrandom:error=EIO", &format!("--attach={pid}")];
    let mut tracer = Command::new("strace").args(flags).spawn().unwrap();
    wait_until("the tracer", || status(pid.cast_signed(), "TracerPid") == Some(tracer.id()));
    // Once this is answered, its system calls are being traced.
    sandbox.verify();

    sandbox.rollback();
    tracer.wait().unwrap();
    wait_until("it to have no worker", || sandbox.state() == "suspended");
    assert_refused(try_state(&sandbox), "state_lost", "os error 5");
    assert_eq!(ask(&sandbox, "state"), 1);
    assert_ne!(sandbox.pid(), pid);
}

#[test]
fn a_guest_that_had_stopped_stays_so_when_its_worker_dies() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    sandbox.exec(json!({"command": "poweroff"}));
    kill(sandbox.pid());
    wait_until("it to have no worker", || sandbox.info()["pid"].is_null());
    assert_refused(try_state(&sandbox), "wrong_state", "powered off");
}

#[test]
fn spare_workers_and_the_spawner_can_die_unnoticed() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    sandbox.run("dirty 1 1 7");
    let own = sandbox.pid();
    wait_until("two spares", || vmm.metric("coppice_spare_vms") == 2.0);
    for spare in vmm.workers().into_iter().filter(|&pid| pid != own) {
        signal(spare, Signal::KILL);
    }
    assert_eq!(ask(&sandbox.fork(1)[0], "state"), 7);

    let [spawner, standby] = descendants_named(vmm.pid(), SPAWNER)[..2] else { panic!() };
    kill(spawner);
    assert_eq!(ask(&sandbox.fork(4)[3], "state"), 7);
    let find_standby = || descendants_named(standby, SPAWNER).first().copied();
    kill(eventually(|| find_standby().ok_or("no standby".into())));
    wait_until("another standby", || find_standby().is_some());
    assert_eq!((ask(&sandbox, "state"), sandbox.pid()), (7, own));
}

#[test]
fn a_worker_that_is_stopped_holds_up_nobody_and_still_ends_with_its_sandbox_or_monitor() {
    let vmm = Vmm::probe().start();
    let [deleted, left, other] = [(); 3].map(|()| vmm.create());
    let pids = [deleted.pid(), left.pid()];
    assert!(pids.iter().all(|&pid| signal(pid, Signal::STOP)));
    assert_eq!(other.run("echo alive"), "alive");
    assert_eq!(vmm.metric(r#"coppice_sandboxes{state="running"}"#), 3.0);
    deleted.delete();
    wait_until("its worker to end", || !is_alive(pids[0]));

    let family = [vmm.workers(), descendants_named(vmm.pid(), SPAWNER)].concat();
    vmm.signal(Signal::KILL);
    wait_until("every process to end", || !family.iter().any(|&pid| is_alive(pid)));
}

#[test]
#[ignore = "waits half a minute"]
fn a_worker_that_hangs_is_killed_and_its_atomic_call_is_rolled_back() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    sandbox.run("dirty 1 1 1");
    let mut call = start_call(&sandbox, "dirty 1 1 2", WAIT, true);
    signal(sandbox.pid(), Signal::STOP);
    let output = Output::from(call.receive().unwrap());
    let failure = output.guest_failure.unwrap();
    assert!(failure.contains("stopped answering"), "{failure}");
    assert!(output.rolled_back);
    assert_eq!(ask(&sandbox, "state"), 1);
}

#[test]
fn workers_outlast_a_signal_to_all_of_the_monitors_processes_so_that_it_can_save_them() {
    let setup = Vmm::probe();
    let store = setup.folder().join("store");
    let vmm = setup.path_flag("--store", store).start();
    vmm.create_with(json!({"name": "box"})).run("dirty 1 1 7");
    for pid in [vmm.workers(), descendants_named(vmm.pid(), SPAWNER), vec![vmm.pid()]].concat() {
        signal(pid, Signal::TERM);
    }
    assert!(vmm.wait_for_exit().success());
    assert_eq!(ask(&vmm.stop().start().sandbox("box"), "state"), 7);
}

/// Its heap, its stacks, what it has written of the program's data, and the window.
fn own_bytes(pid: u32) -> u64 {
    let mut field = None;
    let mut kib = 0;
    for line in fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap().lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, value, "kB"] if Some(name) == field => kib += value.parse::<u64>().unwrap(),
            [name, ..] if name.ends_with(':') => {}
            _ if line.ends_with(".memory") => field = None,
            _ if line.contains("coppice-window") => field = Some("Rss:"),
            _ => field = Some("Anonymous:"),
        }
    }
    kib << 10
}

#[test]
fn a_workers_own_memory_is_under_a_mebibyte() {
    let vmm = with_drive().start();
    let sandbox = vmm.create_with(json!({"memory_mib": 512}));
    sandbox.run("dirty 1000 1 1; write 0 1");
    sandbox.checkpoint();
    assert!(sandbox.atomic("dirty 1000 1 2; write 0 2; exit 1").rolled_back);
    let bytes = own_bytes(sandbox.pid());
    println!("a worker has {} KiB of its own", bytes >> 10);
    assert!((256 << 10..MIB).contains(&bytes), "{bytes}");
}
