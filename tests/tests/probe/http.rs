//! HTTP as real clients send it, and as broken ones do.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use coppice_client::ResponseReader;

use crate::support::*;

struct Wire(UnixStream, ResponseReader);

impl Wire {
    fn open(vmm: &Vmm) -> Self {
        let stream = UnixStream::connect(vmm.socket()).unwrap();
        stream.set_read_timeout(Some(scaled(30.0))).unwrap();
        Self(stream, ResponseReader::default())
    }

    fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.write_all(bytes.as_ref()).unwrap();
        self
    }

    fn reply(&mut self) -> (u16, Value) {
        let response = self.1.read(&mut self.0).unwrap();
        (response.status, serde_json::from_slice(&response.body).unwrap_or_default())
    }
}

fn exec(sandbox: &Sandbox, body: impl AsRef<[u8]>) -> Vec<u8> {
    let path = sandbox.path();
    let body = body.as_ref();
    let head = format!("POST {path}/exec HTTP/1.1\r\ncontent-length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

fn echo(sandbox: &Sandbox, word: impl std::fmt::Display) -> Vec<u8> {
    exec(sandbox, json!({"command": format!("echo {word}")}).to_string())
}

#[test]
fn a_request_may_arrive_a_byte_at_a_time() {
    let vmm = Vmm::probe().start();
    let mut wire = Wire::open(&vmm);
    for byte in echo(&vmm.create(), "slowly") {
        wire.send([byte]);
        thread::sleep(Duration::from_micros(300));
    }
    assert_eq!(wire.reply().1["stdout"], "slowly\n");
}

#[test]
fn pipelined_requests_are_answered_in_order() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let mut wire = Wire::open(&vmm);
    wire.send((0..50).flat_map(|index| echo(&sandbox, index)).collect::<Vec<_>>());
    for index in 0..50 {
        assert_eq!(wire.reply().1["stdout"], format!("{index}\n"));
    }
}

#[test]
fn a_client_that_expects_100_continue_gets_it() {
    let vmm = Vmm::probe().start();
    let mut wire = Wire::open(&vmm);
    wire.send("POST /v1/sandboxes HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n");
    assert_eq!(wire.reply().0, 100);
    assert!(wire.send("{}").reply().1["id"].is_string());
}

#[test]
fn a_body_works_with_a_byte_order_mark_and_crlf() {
    let vmm = Vmm::probe().start();
    let request = exec(&vmm.create(), "\u{feff}{\r\n  \"command\": \"echo saved\"\r\n}\r\n");
    assert_eq!(Wire::open(&vmm).send(request).reply().1["stdout"], "saved\n");
}

#[test]
fn malformed_json_is_refused_and_the_connection_goes_on() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let mut wire = Wire::open(&vmm);
    let deep = r#"{"env":"#.repeat(100_000);
    let bodies: [&[u8]; 6] =
        [b"{", b"7", b"{} {}", b"{\"command\": \"\xff\"}", b"\0", deep.as_bytes()];
    for body in bodies {
        let (status, fault) = wire.send(exec(&sandbox, body)).reply();
        assert_eq!((status, &fault["code"]), (400, &json!("bad_request")), "{fault}");
    }
    assert_eq!(wire.send(echo(&sandbox, "alive")).reply().1["stdout"], "alive\n");
}

#[test]
fn malformed_http_gets_an_error_and_harms_no_other_connection() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let post = |headers: &str| format!("POST /v1/sandboxes HTTP/1.1\r\n{headers}\r\n\r\n");
    for request in [
        "\0\0\0 nonsense\r\n\r\n".into(),
        "GET / HTTP/9.9\r\n\r\n".into(),
        "GET /v1/sandboxes/%zz%ff HTTP/1.1\r\n\r\n".into(),
        post("no colon"),
        post("Content-Length: -1"),
        post("Content-Length: 99999999999999999999999"),
        post(&format!("Content-Length: {}", 33 * MIB)),
        post("Content-Length: 2\r\nContent-Length: 3") + "{} ",
        post("Transfer-Encoding: chunked") + "2\r\n{}\r\n0\r\n\r\n",
        post(&format!("X: {}", "x".repeat(MIB as usize))),
    ] {
        let mut wire = Wire::open(&vmm);
        // The monitor may answer and hang up before it has all of this.
        let _ = wire.0.write_all(request.as_bytes());
        let (status, fault) = wire.reply();
        assert!(
            (400..=505).contains(&status) && fault["fault_message"].is_string(),
            "{request:.80}"
        );
    }
    assert_eq!((vmm.sandboxes().len(), sandbox.run("echo alive")), (1, "alive".into()));
}

#[test]
fn requests_mangled_at_random_never_harm_the_monitor() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let mut rng = Rng(6);
    for _ in 0..rounds(500, 100) {
        let mut request = echo(&sandbox, "hello");
        for _ in 0..=rng.below(3) {
            let position = rng.below(request.len() as u64) as usize;
            request[position] = rng.below(256) as u8;
        }
        request.truncate(request.len() - rng.below(2) as usize * rng.below(60) as usize);
        let mut wire = Wire::open(&vmm);
        wire.send(request).0.shutdown(Shutdown::Write).unwrap();
        if let Err(error) = wire.1.read(&mut wire.0) {
            assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "the monitor hung");
        }
    }
    assert_eq!(sandbox.run("echo alive"), "alive");
}

#[test]
fn large_bodies_together_are_bounded_and_small_ones_still_get_through() {
    let vmm = Vmm::probe().flag("--bridge-sock", "bridge").start();
    let promise = || {
        let mut wire = Wire::open(&vmm);
        wire.send("POST /v1/sandboxes HTTP/1.1\r\nExpect: 100-continue\r\n");
        let reply = wire.send(format!("Content-Length: {}\r\n\r\n", 32 * MIB)).reply();
        (wire, reply)
    };
    let mut stalled: Vec<_> = (0..32).map(|_| promise()).collect();
    assert!(stalled.iter().all(|(_, (status, _))| *status == 100));
    let (status, fault) = promise().1;
    assert!(status == 429 && text(&fault["fault_message"]).contains("1 GiB"), "{fault}");
    let mut bridge = UnixStream::connect(vmm.folder().join("bridge")).unwrap();
    bridge.write_all(&(MIB as u32).to_le_bytes()).unwrap();
    bridge.set_read_timeout(Some(scaled(30.0))).unwrap();
    let reply: (u32, i32, String, String) = bincode::deserialize_from(bridge).unwrap();
    assert!(reply.1 == 125 && reply.3.contains("1 GiB"), "{reply:?}");
    assert_eq!(vmm.create().run("echo alive"), "alive");
    stalled.pop();
    wait_until("room for another", || promise().1.0 == 100);
}

#[test]
fn a_client_that_only_stops_sending_gets_one_reply_to_a_request_that_waits() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let mut wire = Wire::open(&vmm);
    let call = start_call(&sandbox, "echo", WAIT, true);
    wire.send(format!("POST {}/checkpoint HTTP/1.0\r\n\r\n", sandbox.path()));
    wire.0.shutdown(Shutdown::Write).unwrap();
    linger();
    drop(call);
    assert_eq!(wire.reply().0, 200);
}
