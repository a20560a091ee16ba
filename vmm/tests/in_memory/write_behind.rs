//! What reaches the store unasked, and when. Dropping a tenant without a shutdown is a crash.

use std::thread;
use std::time::{Duration, Instant};

use coppice_vmm::{Call, CancelToken, ErrorKind, Sandbox};

use crate::faults::Step;
use crate::host::{Host, create, eventually, read, run};

fn await_record(host: &Host, sandbox: &Sandbox) {
    let is_stored = || host.stored("sandboxes").contains(&sandbox.id().to_string());
    eventually(|| is_stored().then_some(()).ok_or("it has no record"));
}

#[test]
fn nothing_of_an_atomic_call_is_written_before_it_ends() {
    let host = Host::new();
    let tenant = host.open();
    let sandbox = create(&tenant).unwrap();
    run(&sandbox, "write 0 1");
    let cancel = CancelToken::default();
    thread::scope(|scope| {
        let call = Call::shell("write 0 2; hang").atomic();
        let caller = sandbox.with_cancel(&cancel);
        scope.spawn(move || caller.exec(&call).unwrap_err());
        await_record(&host, &sandbox);
        cancel.cancel();
    });
    let id = sandbox.id().to_string();
    drop((sandbox, tenant));

    let sandbox = host.open().sandbox(&id).unwrap();
    assert_eq!(sandbox.exec(&Call::shell("read")).unwrap_err().kind(), ErrorKind::StateLost);
    assert_eq!(read(&sandbox)[0], 1);
}

#[test]
fn calls_wait_once_the_store_is_five_seconds_behind() {
    let host = Host::new();
    let tenant = host.open();
    let other = create(&tenant).unwrap();
    thread::sleep(Duration::from_secs(1));
    let sandbox = create(&tenant).unwrap();
    run(&sandbox, "write 0 1");
    let overdue = Instant::now() + Duration::from_secs(5);
    thread::scope(|scope| {
        // The other's capture hangs with the store's transaction open, as a slow disk would.
        let (hung, ()) = host.hypervisor.faults.hang(Step::Capture, || ());
        thread::sleep(overdue.saturating_duration_since(Instant::now()));
        run(&create(&tenant).unwrap(), "write 0 3");
        let caller = scope.spawn(|| run(&sandbox, "write 0 2"));
        thread::sleep(Duration::from_millis(300));
        assert!(!caller.is_finished());
        drop(hung);
        caller.join().unwrap();
        assert!(host.stored("sandboxes").contains(&sandbox.id().to_string()));
    });
    await_record(&host, &other);
}

#[test]
fn a_loss_is_reported_once_however_many_restarts_come_first() {
    let host = Host::new();
    let tenant = host.open();
    let sandbox = create(&tenant).unwrap();
    sandbox.suspend().unwrap();
    run(&sandbox, "write 0 1");
    let id = sandbox.id().to_string();
    drop((sandbox, tenant));
    host.open().shut_down().unwrap();

    let error = host.open().sandbox(&id).unwrap().fork(1).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::StateLost);
    assert_eq!(read(&host.open().sandbox(&id).unwrap())[0], 0);
}
