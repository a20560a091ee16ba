//! A step that hangs holds up nobody else, and one that fails is heard of.

use std::thread;

use coppice_vmm::{BootSource, Call, MachineConfig, Options, Status, Tags};

use crate::faults::{INJECTED, Step};
use crate::host::{Host, create, eventually, metric, read, run};

#[test]
fn a_failed_rollback_in_place_is_counted_and_finished_in_a_new_vm() {
    let host = Host::new();
    let tenant = host.open();
    let sandbox = create(&tenant).unwrap();
    run(&sandbox, "write 0 1");
    host.hypervisor.faults.fail(&[Step::Revert]);
    assert!(sandbox.exec(&Call::shell("write 0 2; fail").atomic()).unwrap().rolled_back);
    assert_eq!(read(&sandbox)[0], 1);
    assert_eq!(metric(&tenant, "coppice_failed_reverts_total"), 1);

    host.hypervisor.faults.fail(&[Step::Revert, Step::Resume]);
    let error = sandbox.rollback(None).unwrap_err().to_string();
    assert!(error.contains("rolled back, but suspended") && error.contains(INJECTED), "{error}");
    assert_eq!(metric(&tenant, "coppice_failed_reverts_total"), 2);
    assert_eq!(metric(&tenant, r#"coppice_operation_failures_total{operation="rollback"}"#), 1);
    assert_eq!(read(&sandbox)[0], 0);
}

#[test]
fn an_undo_that_fails_after_its_reply_leaves_the_sandbox_running() {
    let host = Host::new();
    let tenant = host.open();
    let sandbox = create(&tenant).unwrap();
    run(&sandbox, "write 0 1");
    host.hypervisor.faults.fail(&[Step::Revert]);
    let mut call = Call::shell("write 0 2; fail").atomic();
    call.count_pages = false;
    assert!(sandbox.exec(&call).unwrap().rolled_back);
    eventually(|| {
        let seen = (metric(&tenant, "coppice_failed_reverts_total"), sandbox.info().unwrap().state);
        if seen == (1, Status::Running) { Ok(()) } else { Err(seen) }
    });
    assert_eq!(read(&sandbox)[0], 1);
}

#[test]
fn a_checkpoint_that_hangs_holds_up_no_listing_metric_or_budget() {
    let mut host = Host::new();
    host.config.limits.max_memory_bytes = 64 << 20;
    let tenant = host.open();
    let stalled = create(&tenant).unwrap();
    let greedy = create(&tenant).unwrap();
    thread::scope(|scope| {
        let checkpoint = || scope.spawn(|| stalled.checkpoint(Tags::default()));
        let (hung, checkpoint) = host.hypervisor.faults.hang(Step::Capture, checkpoint);
        assert_eq!(stalled.info().unwrap().state, Status::Running);
        assert_eq!(metric(&tenant, r#"coppice_sandboxes{state="running"}"#), 2);

        run(&greedy, "eat 65");
        let reason = eventually(|| greedy.info().unwrap().stop_reason.ok_or("it runs on"));
        assert!(reason.contains("memory budget"), "{reason}");
        drop(hung);
        checkpoint.join().unwrap().unwrap();
    });
}

#[test]
fn a_load_that_hangs_holds_up_no_other_use_of_the_store() {
    let host = Host::new();
    let tenant = host.open();
    for name in ["slow", "other"] {
        let machine = MachineConfig::default();
        let sandbox = tenant.boot(machine, &BootSource::default(), Options::default()).unwrap();
        run(&sandbox, "write 0 7");
        sandbox.checkpoint(Tags::named(name)).unwrap();
        sandbox.delete().unwrap();
    }
    tenant.shut_down().unwrap();
    drop(tenant);

    let tenant = host.open();
    thread::scope(|scope| {
        let load = || scope.spawn(|| tenant.create_at("slow", Options::default()));
        let (hung, slow) = host.hypervisor.faults.hang(Step::CheckCpu, load);
        let other = tenant.create_at("other", Options::default()).unwrap();
        assert_eq!(read(&other)[0], 7);
        other.suspend().unwrap();
        assert_eq!(tenant.snapshots().len(), 2);
        drop(hung);
        assert_eq!(read(&slow.join().unwrap().unwrap())[0], 7);
    });
}
