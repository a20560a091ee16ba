//! Connections to a guest's ports.

use std::io::Write;

use coppice_client::Stream;
use coppice_tests::{Rng, Sandbox, Vmm, assert_refused, folders, json, scaled, wait_until};

use crate::streams::{drain, expect};
use crate::support::{monitor, sandbox, sandbox_with};

/// Echoes on `::1` until its client has finished. It keeps the open connections, and the last that it heard.
const SERVER: &str = "
import socket, threading
server, clients = socket.create_server(('::1', 8000), family=socket.AF_INET6), set()
def echo(client):
    global heard
    with client:
        clients.add(client)
        try:
            while data := client.recv(65536):
                heard = data
                client.sendall(data)
            client.sendall(b'bye')
        finally:
            clients.remove(client)
def serve():
    while True:
        threading.Thread(target=echo, args=server.accept()[:1]).start()
threading.Thread(target=serve).start()
";

fn greet(sandbox: &Sandbox) -> Stream {
    let mut connection = sandbox.stream("ports/8000", json!({}));
    connection.input().write_all(b"hello").unwrap();
    expect(&mut connection, "hello");
    connection
}

#[test]
fn a_connection_wakes_the_sandbox_holds_up_nothing_and_ends_with_its_timeline() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    let cell = |code| sandbox.post("code", json!({"code": code}))["value"].clone();
    let refused = sandbox.stream("ports/8000", json!({})).receive();
    assert_refused(refused, "not_found", "listens on port 8000");
    assert_refused(sandbox.try_post("ports/8000", json!({})), "bad_request", "Upgrade");
    cell(SERVER);
    sandbox.suspend();

    let mut connection = greet(&sandbox);
    let mut rng = Rng(1);
    assert_eq!(sandbox.atomic("true").exit_code, 0);
    let bytes: Vec<_> = (0..1 << 20).map(|_| rng.below(256) as u8).collect();
    let mut input = connection.input();
    std::thread::scope(|scope| {
        scope.spawn(|| input.write_all(&bytes).and_then(|()| input.close()).unwrap());
        assert!(drain(&mut connection).1 == [&bytes[..], b"bye"].concat());
    });

    let mut connection = greet(&sandbox);
    assert_eq!(vmm.get(&format!("{}/processes", sandbox.path()))["processes"], json!([]));
    sandbox.checkpoint();
    assert_eq!(cell("len(clients)"), "1");
    sandbox.rollback();
    assert_refused(connection.receive(), "interrupted_by_rollback", "");
    wait_until("the guest's end to close", || cell("len(clients)") == "0");
    greet(&sandbox);
}

#[test]
fn what_is_answered_on_a_connection_that_stays_open_is_written_behind() {
    let store = tempfile::tempdir_in(folders::home().unwrap()).unwrap();
    let time_scale = scaled(1.0).as_secs().min(3);
    let vmm = Vmm::linux().path_flag("--store", store.path()).flag("--time-scale", time_scale);
    let vmm = vmm.start();
    let record =
        |sandbox: &Sandbox| std::fs::read(store.path().join("sandboxes").join(&sandbox.id)).ok();
    let server = sandbox_with(&vmm, json!({"name": "server"}));
    server.post("code", json!({"code": SERVER}));
    let mut connection = greet(&server);
    // Once a later sandbox has been written, so has all of that.
    let later = sandbox_with(&vmm, json!({"suspended": true}));
    wait_until("another to be written", || record(&later).is_some() && record(&server).is_some());

    let before = record(&server);
    connection.input().write_all(b"again").unwrap();
    expect(&mut connection, "again");
    wait_until("the answer to be written", || record(&server) != before);
    let vmm = vmm.stop().start();
    let heard = || vmm.sandbox("server").try_post("code", json!({"code": "heard"}));
    assert_refused(heard(), "state_lost", "");
    assert_eq!(heard().unwrap()["value"], "b'again'");
}
