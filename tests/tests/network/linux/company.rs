//! What a company's network asks for: a proxy, other records than addresses, and `ping`.

use std::io::{BufRead, BufReader, Write};
use std::sync::{Arc, Mutex};

use super::{fetch, monitor, sandbox};
use crate::support::*;

/// Prints what comes of asking each name for its texts: over UDP the flags, and over TCP their letters too.
const ASK: &str = r#"
import socket, sys
stream = socket.create_connection(("192.0.0.1", 53)).makefile("rwb")
for name in sys.argv[1:]:
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    query = b"id\1\0\0\1\0\0\0\0\0\0" + labels + b"\0\0\x10\0\1"
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.sendto(query, ("192.0.0.1", 53))
    for byte in len(query).to_bytes(2) + query:
        stream.write(bytes([byte]))
        stream.flush()
    answer = stream.read(int.from_bytes(stream.read(2)))
    print(udp.recv(9999)[:4].hex(), answer[:4].hex(), answer[len(query) + 13::213])
"#;

/// Prints whether each host echoes.
const PING: &str = r#"
import socket, sys
for host in sys.argv[1:]:
    is_v6 = ":" in host
    raw = socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET, socket.SOCK_RAW, 58 if is_v6 else 1)
    raw.sendto(bytes([128 if is_v6 else 8, 0, 0, 0]) + b"id\0\1hello", (host, 0))
    reply = raw.recv(999)[0 if is_v6 else 20:]
    print(reply[0] in (0, 129) and reply[4:] == b"id\0\1hello")
"#;

fn python(sandbox: &Sandbox, script: &str, arguments: &[&str]) -> Vec<String> {
    let argv = [&["python3", "-c", script], arguments].concat();
    let output = sandbox.exec(json!({"argv": argv, "timeout_ms": scaled_ms(20_000)}));
    assert_eq!(output.stderr, "");
    output.stdout.lines().map(String::from).collect()
}

#[test]
fn texts_come_over_tcp_and_pings_echo_but_only_for_what_is_allowed() {
    with_internet(|internet| {
        let vmm = monitor().start();
        let sandbox = sandbox(&vmm, json!(["index.test:80", PRIVATE_V6]));
        let texts = "69648380 69648180 b'abcd'";
        let nothing = "69648183 69648183 b''";
        assert_eq!(python(&sandbox, ASK, &["Index.Test", "twin.test"]), [texts, nothing]);
        assert!(internet.asked().iter().all(|name| name == "index.test"));
        let echoes = python(&sandbox, PING, &["index.test", PRIVATE_V6, UNLISTED]);
        assert_eq!(echoes, ["True", "True", "False"]);
        assert_eq!(denials(&sandbox), ["dns twin.test", "network 203.0.113.2"]);

        set_network(&sandbox, json!("open"));
        assert_eq!(python(&sandbox, ASK, &["twin.test", "private.wild.test"]), [texts, nothing]);
        assert_eq!(python(&sandbox, PING, &[UNLISTED, PRIVATE]), ["True", "False"]);
    });
}

#[test]
fn public_hosts_are_reached_through_a_proxy_which_is_asked_only_for_what_is_allowed() {
    with_internet(|internet| {
        let asked = Arc::new(Mutex::new(Vec::new()));
        let log = asked.clone();
        serve(3128, move |stream| {
            let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
            let to = head[0].split(' ').nth(1).unwrap();
            log.lock().unwrap().push(to.to_owned());
            if to.starts_with("banned") || head[2] != "Proxy-Authorization: Basic bWU6cEBzcw==" {
                return (&stream).write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n");
            }
            // The server speaks first, as SSH's does.
            (&stream).write_all(b"HTTP/1.1 200 OK\r\n\r\nby ")?;
            lines.next();
            (&stream).write_all(b"proxy")
        });
        let vmm = monitor().flag("--proxy", "http://me:p%40ss@pinned.test:3128");
        let vmm = vmm.flag("--no-proxy", "example.com, Twin.test").start();
        let list = ["index.test", "twin.test", "*.far.test", "*.wild.test", PRIVATE];
        let sandbox = sandbox(&vmm, json!(list));
        for (host, outcome) in [
            ("index.test", "by proxy"),
            ("unknown-here.far.test", "by proxy"),
            ("banned.far.test", REFUSED),
            ("twin.test", PUBLIC),
            (PRIVATE, PRIVATE),
            ("link.wild.test", UNKNOWN),
            (UNLISTED, REFUSED),
        ] {
            assert_eq!(fetch(&sandbox, host), outcome, "{host}");
        }
        assert!(audit(&vmm, "").iter().any(|entry| text(&entry["reason"]).ends_with("403")));

        set_network(&sandbox, json!(["*:80"]));
        let hosts = ["unlisted.test", "other.far.test", LINK_LOCAL];
        assert_eq!(hosts.map(|host| fetch(&sandbox, host)), ["by proxy", UNKNOWN, REFUSED]);
        let expected =
            ["index.test:80", "unknown-here.far.test:80", "banned.far.test:80", "203.0.113.2:80"];
        assert_eq!(*asked.lock().unwrap(), expected);
        assert_eq!(internet.reached(), [PUBLIC, PRIVATE]);
    });
}
