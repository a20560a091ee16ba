//! The gateway's end, and the `coppice` command through it.

use std::net::TcpStream;

use coppice_client::Lease;
use rustix::process::Signal;

use crate::support::*;

#[test]
fn killing_the_gateway_loses_no_sandbox_even_under_a_lease() {
    let mut gateway = Gateway::start();
    let key = gateway.key("acme");
    let lease = Lease::take(gateway.endpoint(&key)).unwrap();
    let mut client = gateway.client(&key);
    for (name, lease) in [("free", None), ("leased", Some(lease.id()))] {
        create(&mut client, json!({"name": name, "lease": lease}));
        run(&mut client, name, "dirty 1 1 7");
    }
    let call =
        json!({"command": format!("dirty 1 1 8; echo a; sleep {}", 1_u64 << 50), "atomic": true});
    let mut atomic = gateway.client(&key).stream("/v1/sandboxes/free/exec", &call).unwrap();
    atomic.receive().unwrap();

    gateway.crash();
    let mut client = gateway.client(&key);
    for name in ["free", "leased"] {
        assert!(run(&mut client, name, "state").starts_with("7 "), "{name}");
    }
    wait_until("the lease's own connection", || gateway.scrape().contains("gateway_connections 2"));
    assert_eq!(client.get("/v1/sandboxes/leased").unwrap()["leased"], true);
    drop(lease);
    wait_until("it to be let go", || {
        gateway.scrape().contains(r#"route="/v1/leases",status="101"} 1"#)
    });
}

#[test]
fn sigterm_lets_calls_finish_and_takes_no_more() {
    let mut gateway = Gateway::start();
    let key = gateway.key("default");
    let mut idle = gateway.client(&key);
    let id = create(&mut idle, json!({}));
    let mut call = occupy(&gateway, &key, &id);

    signal(gateway.process.id(), Signal::TERM);
    wait_until("it to stop listening", || TcpStream::connect(&gateway.address).is_err());
    wait_until("the idle connection to close", || idle.is_closed());
    gateway.user.run(&format!("rollback {id}"));
    assert_refused(call.receive(), "interrupted_by_rollback", "rollback");
    drop(call);
    assert!(gateway.process.wait().unwrap().success());
}

#[test]
fn the_command_needs_only_a_url_and_a_key() {
    let gateway = Gateway::start();
    let url = format!("http://{}", gateway.address);
    let remote =
        User::new("laptop").with("COPPICE_URL", &url).with("COPPICE_API_KEY", gateway.key("acme"));
    remote.run("up --name box");
    remote.run("exec box -- poke 0x400000 1");
    remote.run("checkpoint box --name one");
    remote.run("exec box -- poke 0x400000 2");
    remote.run("rollback box one");
    let fork = remote.run("fork box");
    assert_eq!(remote.run(&format!("exec {fork} -- peek 0x400000")), "1");
    assert_eq!(remote.run("run -- echo throwaway"), "throwaway");
    assert_eq!(remote.json("ls")["sandboxes"].as_array().unwrap().len(), 2);
    assert!(remote.run("doctor").contains(&url));
    remote.try_run("down").ends(1, "run it on the host");
    remote.try_run("image rm other").ends(1, "its own host");
    assert_eq!(std::fs::read_dir(&remote.home).unwrap().count(), 0);

    User::new("keyless").with("COPPICE_URL", &url).try_run("ls").ends(1, "COPPICE_API_KEY");
}
