//! Connections to a guest's ports.

use std::io::Write;

use coppice_client::Stream;
use coppice_tests::{Rng, Sandbox, assert_refused, json, wait_until};

use crate::streams::{drain, expect};
use crate::support::{monitor, sandbox};

/// Echoes on `::1` until its client has finished, and counts the connections that are open.
const SERVER: &str = "
import socket, threading
server, clients = socket.create_server(('::1', 8000), family=socket.AF_INET6), set()
def echo(client):
    with client:
        clients.add(client)
        try:
            while data := client.recv(65536):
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
