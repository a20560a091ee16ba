//! What clients can make the monitor spend.

use std::fs;
use std::os::unix::net::UnixStream;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn no_number_of_connections_keeps_a_shutdown_from_saving_every_sandbox() {
    let mut setup = Vmm::probe().flag("--store", "store").descriptors(256);
    for value in [1, 2] {
        let vmm = setup.start();
        vmm.create_with(json!({"name": format!("box-{value}")})).run(&format!("dirty 9 1 {value}"));
        let lease = |_| {
            let mut owner = vmm.connect();
            owner.post("/v1/leases", &json!({})).ok().map(|_| owner)
        };
        let leases: Vec<_> = (0..100).filter_map(lease).collect();
        assert_eq!(leases.len(), 64);
        let _idle: Vec<_> = (0..300).map(|_| UnixStream::connect(vmm.socket()).unwrap()).collect();
        match value {
            1 => vmm.signal(Signal::TERM),
            _ => drop(User::of(&vmm).run("down")),
        }
        assert!(vmm.wait_for_exit().success());
        setup = vmm.stop();
    }
    let vmm = setup.start();
    assert_eq!(["box-1", "box-2"].map(|name| ask(&vmm.sandbox(name), "state")), [1, 2]);
}

#[test]
fn a_body_costs_little_more_than_its_size_and_its_error_is_short() {
    let vmm = Vmm::probe().start();
    let sandbox = vmm.create();
    let peak_kib = || {
        let status = fs::read_to_string(format!("/proc/{}/status", vmm.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let before = peak_kib();
    for (action, field, item) in [("fork", "taps", r#"{"a":"b"},"#), ("exec", "argv", r#""","#)] {
        let items = item.repeat((8 << 20) / item.len());
        let body = format!(r#"{{"{field}": [{}]}}"#, items.trim_end_matches(','));
        let route = format!("{}/{action}", sandbox.path());
        assert_400(vmm.connect().post_bytes(&route, body.as_bytes()), field);
    }
    assert!(peak_kib() - before < 32 << 10, "{} KiB", peak_kib() - before);

    let long = "n".repeat(1 << 20);
    for body in [json!({"snapshot": long}), json!({"image": long}), json!({&long: 1})] {
        let message = vmm.try_create(body).unwrap_err().to_string();
        assert!(message.len() < 2000, "{} bytes", message.len());
    }
}
