//! Many clients at once, and large bodies.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

const GIB: u64 = 1 << 30;
const MOST_RESIDENT_MIB: u64 = 256;

fn peak_mib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
}

#[test]
fn a_thousand_clients_of_which_some_stall_leave_the_rest_served_in_bounded_memory() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let gateway = Gateway::start();
    let key = gateway.key("default");
    let mut first = gateway.client(&key);
    let sandboxes: Vec<_> = (0..4).map(|_| create(&mut first, json!({}))).collect();
    let (stalling, working) = rounds((100, 700), (10, 70));

    let mut stalled = Vec::new();
    for _ in 0..stalling {
        stalled.push(gateway.begin("GET /v1/sandboxes", "Half-A-Header"));
        let half_a_body = format!("{}Content-Length: 1000000\r\n\r\n{{", bearer(&key));
        stalled.push(
            gateway.begin(&format!("POST /v1/sandboxes/{}/exec", sandboxes[0]), &half_a_body),
        );
        // It asks for far more than its socket holds, and reads none of it.
        let request = format!("GET /v1/metrics HTTP/1.1\r\n{}\r\n", bearer(&key));
        let mut deaf = gateway.begin("GET /v1/metrics", &format!("{}\r\n", bearer(&key)));
        rustix::net::sockopt::set_socket_recv_buffer_size(&deaf, 4096).unwrap();
        deaf.write_all(request.repeat(200).as_bytes()).unwrap();
        stalled.push(deaf);
    }
    let mut clients: Vec<_> = (0..working).map(|_| gateway.client(&key)).collect();
    thread::scope(|scope| {
        for (n, client) in clients.iter_mut().enumerate() {
            let sandbox = &sandboxes[n % sandboxes.len()];
            scope.spawn(move || {
                client.get(&format!("/v1/sandboxes/{sandbox}")).unwrap();
                for round in 0..2 {
                    assert_eq!(
                        run(client, sandbox, &format!("echo {n}-{round}")),
                        format!("{n}-{round}")
                    );
                }
            });
        }
    });
    let peak = peak_mib(gateway.process.id());
    println!("the gateway's peak: {peak} MiB");
    assert!(peak < MOST_RESIDENT_MIB, "{peak} MiB");
}

/// The probe has no files, and Linux is emulated here. So this stands in for the monitor: it takes
/// one upload, and gives as much back.
fn echo_sizes(connection: UnixStream) {
    let mut requests = BufReader::new(&connection);
    loop {
        let lines = (&mut requests).lines().map_while(Result::ok);
        let Some(head) = lines.take_while(|line| !line.is_empty()).reduce(|head, _| head) else {
            return;
        };
        let size = if head.starts_with("PUT") { GIB } else { 0 };
        assert_eq!(io::copy(&mut (&mut requests).take(size), &mut io::sink()).unwrap(), size);
        write!(&connection, "HTTP/1.1 200 \r\nContent-Length: {}\r\n\r\n", GIB - size).unwrap();
        io::copy(&mut io::repeat(7).take(GIB - size), &mut &connection).unwrap();
    }
}

#[test]
fn a_gibibyte_passes_each_way_in_constant_memory() {
    let gateway = Gateway::start();
    let key = bearer(&gateway.key("files"));
    let home = gateway.user.home.join("tenants/files");
    fs::create_dir_all(&home).unwrap();
    let listener = UnixListener::bind(home.join("api.sock")).unwrap();
    thread::spawn(move || listener.incoming().flatten().for_each(echo_sizes));

    let path = "/v1/sandboxes/box/files?path=large";
    let mut client =
        gateway.begin(&format!("PUT {path}"), &format!("{key}Content-Length: {GIB}\r\n\r\n"));
    io::copy(&mut io::repeat(7).take(GIB), &mut client).unwrap();
    write!(client, "GET {path} HTTP/1.1\r\n{key}Connection: close\r\n\r\n").unwrap();
    let received = io::copy(&mut client, &mut io::sink()).unwrap();
    fs::remove_dir_all(home).unwrap();
    assert!((GIB..GIB + 1024).contains(&received), "{received}");
    let peak = peak_mib(gateway.process.id());
    println!("the gateway's peak: {peak} MiB");
    assert!(peak < 32, "{peak} MiB");
}
