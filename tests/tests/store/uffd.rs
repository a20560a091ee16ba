//! Firecracker's `Uffd` memory backend, with a handler of the test's own.

use crate::support::*;

/// A monitor whose `default` is served by a handler, and that guest's `sum`.
fn served() -> (Vmm, Handler, String) {
    let source = Vmm::probe().start();
    let vmm = Vmm::probe().start();
    let sandbox = boot_default(&source);
    sandbox.run("fill");
    let memory = vmm.folder().join("memory");
    let socket = vmm.folder().join("uffd.sock");
    save_default(&source, "Full", &memory);
    assert_names(load_default(&vmm, "Uffd", &socket), "uffd.sock");
    let handler = Handler::start(&socket, &memory);
    load_default(&vmm, "Uffd", &socket).unwrap().run("echo");
    (vmm, handler, sandbox.run("sum"))
}

/// The end of `default` is the end of the process, as it is Firecracker's.
#[track_caller]
fn assert_stops_for_the_handler(vmm: &Vmm, mut call: Client) {
    if let Ok(reply) = call.receive() {
        assert!(reply["stdout"] == "" && reply["guest_failure"].is_string(), "{reply}");
    }
    eventually(|| {
        let info = Client::connect(vmm.socket()).and_then(|mut it| it.get("/v1/sandboxes/default"));
        let said = info.map_or_else(|_| vmm.log(), |info| info["stop_reason"].to_string());
        said.contains("handler").then_some(()).ok_or(said)
    });
}

#[test]
fn a_handler_serves_only_the_pages_that_are_touched_and_the_tree_works_over_it() {
    let (vmm, handler, sum) = served();
    let sandbox = vmm.sandbox("default");
    assert!((1..1000).contains(&handler.served()));
    assert!(sandbox.atomic("dirty 500 1 1; exit 1").rolled_back);
    let fork = sandbox.fork(1).remove(0);
    assert_eq!((fork.run("sum"), sandbox.run("sum")), (sum.clone(), sum));
    assert!(handler.served() >= 7680);
    sandbox.verify();
}

#[test]
fn a_full_snapshot_has_the_pages_that_the_handler_never_served() {
    let (vmm, _handler, sum) = served();
    let other = Vmm::probe().start();
    let copy = vmm.folder().join("copy");
    save_default(&vmm, "Full", &copy);
    assert_eq!(load_default(&other, "File", &copy).unwrap().run("sum"), sum);
}

#[test]
fn a_guest_whose_handler_dies_stops_with_the_cause_and_never_reads_zeros() {
    let (vmm, handler, _) = served();
    drop(handler);
    let call = vmm.sandbox("default").begin("exec", json!({"command": "sum"}));
    assert_stops_for_the_handler(&vmm, call);
}

/// Starts a `sum`, and returns once its vCPU is blocked in a fault.
fn block(vmm: &Vmm, handler: &Handler) -> Client {
    let call = vmm.sandbox("default").begin("exec", json!({"command": "sum"}));
    handler.stall(true);
    wait_until("a fault", || handler.is_blocking());
    call
}

#[test]
fn a_pause_during_a_slow_fault_ends_and_the_guest_goes_on() {
    let (vmm, handler, sum) = served();
    let mut call = block(&vmm, &handler);
    let mut pause = vmm.connect();
    pause.send("PATCH", "/vm", Some(&json!({"state": "Paused"}))).unwrap();
    std::thread::sleep(scaled(0.3));
    handler.stall(false);
    pause.receive().unwrap();
    vmm.request("PATCH", "/vm", json!({"state": "Resumed"}));
    assert_eq!(Output::from(call.receive().unwrap()).success(), sum);
}

#[test]
fn a_pause_during_a_fault_that_is_never_served_ends_and_the_guest_stops_with_the_cause() {
    let (vmm, handler, _) = served();
    let call = block(&vmm, &handler);
    let paused = vmm.try_request("PATCH", "/vm", json!({"state": "Paused"}));
    let timed_out = |cause: &std::io::Error| cause.kind() == std::io::ErrorKind::TimedOut;
    assert!(!matches!(&paused, Err(Error::Transport { cause, .. }) if timed_out(cause)));
    if paused.is_ok() {
        // It may have stopped already.
        let _ = vmm.try_request("PATCH", "/vm", json!({"state": "Resumed"}));
    }
    assert_stops_for_the_handler(&vmm, call);
}
