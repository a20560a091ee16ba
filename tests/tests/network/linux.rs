//! Real guests, against the servers of an [`Internet`].

mod company;
mod secrets;

use std::sync::Barrier;
use std::{fs, thread};

use base64::prelude::*;

use crate::support::*;

/// The size of the Linux suite's guests, so that one golden snapshot serves both.
const MEMORY_MIB: u64 = 256;

fn monitor() -> Builder {
    Vmm::linux().flag("--audit-log", "audit.jsonl")
}

fn sandbox(vmm: &Vmm, network: Value) -> Sandbox<'_> {
    vmm.create_with(json!({"memory_mib": MEMORY_MIB, "network": network, "name": "box"}))
}

fn fetch(sandbox: &Sandbox, host: &str) -> String {
    let call = json!({"argv": ["bash", "-c", FETCH, host], "timeout_ms": scaled_ms(10_000)});
    let Output { stdout, stderr, .. } = sandbox.exec(call);
    fetched(&stdout, &stderr)
}

fn address_of(sandbox: &Sandbox, name: &str) -> String {
    sandbox.run(&format!("getent ahostsv4 {name}")).split(' ').next().unwrap().into()
}

/// Leaves a process that is connected to the echo and only waits to read, until `/run/NAME` says why.
fn hold(sandbox: &Sandbox, name: &str, host: &str) {
    let wait = format!("cat <&3 >/dev/null 2>/run/{name} &");
    sandbox.run(&format!("exec 3<>/dev/tcp/{host}/7 && echo >&3 && read -r -u 3 || exit; {wait}"));
}

#[track_caller]
fn await_reset(sandbox: &Sandbox, name: &str) {
    wait_until("the reset", || sandbox.run(&format!("cat /run/{name}")).contains("reset by peer"));
}

#[test]
#[ignore = "takes minutes in the lab"]
fn pip_installs_in_two_forks_at_once_and_an_unlisted_server_is_unreachable() {
    with_internet(|internet| {
        let vmm = monitor().start();
        let parent = sandbox(&vmm, json!(["index.test:8080"]));
        let wheel = BASE64_STANDARD.decode(parent.run(MAKE_WHEEL)).unwrap();
        // Neither gets the wheel until both have asked for it.
        let both = Barrier::new(2);
        serve_pages(8080, move |_, path| match path {
            "/simple/leaf/" => WHEEL_INDEX.into(),
            _ => (both.wait(), wheel.clone()).1,
        });
        let forks = parent.fork(2);
        thread::scope(|scope| {
            for fork in &forks {
                scope.spawn(|| assert_eq!(fork.run(INSTALL_WHEEL), "42"));
            }
        });

        let hosts = ["unlisted.test", UNLISTED, "twin.test", PUBLIC, "index.test"];
        assert_eq!(
            hosts.map(|host| fetch(&forks[0], host)),
            [UNKNOWN, REFUSED, UNKNOWN, REFUSED, REFUSED]
        );
        assert_eq!(internet.reached(), [""; 0]);
        assert!(internet.asked().iter().all(|name| name == "index.test"), "{:?}", internet.asked());
        forks[0].rollback();
        forks[0].delete();
        let expected = [
            "dns unlisted.test",
            "network 203.0.113.2:80",
            "dns twin.test",
            "network 203.0.113.1:80",
            "network index.test:80",
        ];
        assert_eq!(denials(&forks[0]), expected);
        assert_eq!(denials(&forks[1]), [""; 0]);
    });
}

#[test]
fn with_no_network_all_fails_at_once_and_a_quiet_guest_costs_nothing() {
    with_internet(|internet| {
        let vmm = monitor().start();
        let sandbox = sandbox(&vmm, Value::Null);
        assert_eq!(
            ["index.test", PUBLIC, PRIVATE_V6].map(|host| fetch(&sandbox, host)),
            [UNKNOWN, REFUSED, REFUSED]
        );
        assert_eq!(
            denials(&sandbox),
            ["dns index.test", "network 203.0.113.1:80", "network [fd00::1]:80"]
        );
        assert!(internet.asked().is_empty() && internet.reached().is_empty());

        sandbox
            .run("for port in {1..400}; do : 2>/dev/null <>/dev/tcp/192.0.0.1/$port; done; true");
        let last = eventually(|| {
            fetch(&sandbox, UNLISTED);
            let last = audit(&vmm, "limit=1").remove(0);
            if last["target"] == "203.0.113.2:80" { Ok(last) } else { Err(last.to_string()) }
        });
        let all = audit(&vmm, "");
        let skipped: u64 = all.iter().filter_map(|entry| entry["skipped"].as_u64()).sum();
        assert!(all.len() < 400 && all.len() as u64 + skipped > 403, "{} and {skipped}", all.len());
        assert_eq!([&last["reason"], &last["sandbox_name"]], ["the sandbox has no network", "box"]);

        set_network(&sandbox, json!("open"));
        let sent = || sandbox.run("cat /sys/class/net/eth0/statistics/tx_packets");
        sandbox.rollback();
        assert_eq!(sent(), "0");
        assert!(children_of(helper_of(&vmm)).is_empty());
        assert_eq!(["index.test", UNLISTED].map(|host| fetch(&sandbox, host)), [PUBLIC, UNLISTED]);
        assert_eq!(address_of(&sandbox, "index.test"), PUBLIC);
        sandbox.verify();
        sandbox.suspend();
        wait_until("its worker to end", || children_of(helper_of(&vmm)).is_empty());
    });
}

#[test]
fn what_is_private_local_or_the_hosts_own_is_closed_until_it_is_listed() {
    with_internet(|internet| {
        let vmm = monitor().start();
        let sandbox = sandbox(&vmm, json!(["*", "*.wild.test"]));
        let names =
            ["private", "own", "link", "loopback", "zero"].map(|name| format!("{name}.wild.test"));
        for name in names.iter().map(String::as_str).chain(["pinned.test", "host.coppice.internal"])
        {
            assert_eq!(fetch(&sandbox, name), UNKNOWN, "{name}");
        }
        let addresses = [PRIVATE, OWN, LINK_LOCAL, PRIVATE_V6, "192.0.0.1"];
        assert_eq!(addresses.map(|address| fetch(&sandbox, address)), [REFUSED; 5]);
        assert_eq!(internet.reached(), [""; 0]);
        assert!(text(&audit(&vmm, "")[0]["reason"]).starts_with("10.9.0.1 is private"));

        set_network(&sandbox, json!([&names[..], &["pinned.test".into()]].concat()));
        assert_eq!(
            names.each_ref().map(|name| fetch(&sandbox, name)),
            [PRIVATE, OWN, UNKNOWN, UNKNOWN, UNKNOWN]
        );
        assert_eq!(fetch(&sandbox, "pinned.test"), "127.0.0.1");

        set_network(
            &sandbox,
            json!(["*.wild.test", "10.9.0.0/16", "[fd00::1]:80", "localhost:80"]),
        );
        let hosts =
            ["public.wild.test", &names[0], PRIVATE, PRIVATE_V6, "host.coppice.internal", OWN];
        assert_eq!(
            hosts.map(|host| fetch(&sandbox, host)),
            [PUBLIC, PRIVATE, PRIVATE, PRIVATE_V6, "127.0.0.1", REFUSED]
        );

        // The address that the guest has stands for the name, which now leads elsewhere.
        let cached = address_of(&sandbox, "public.wild.test");
        fs::write("/etc/hosts.new", format!("{LINK_LOCAL} public.wild.test\n")).unwrap();
        fs::rename("/etc/hosts.new", "/etc/hosts").unwrap();
        wait_until("the name to be looked up again", || fetch(&sandbox, &cached) == REFUSED);
        assert!(!internet.reached().contains(&LINK_LOCAL.into()));
    });
}

#[test]
fn a_restore_resets_connections_on_both_sides_and_keeps_looked_up_addresses() {
    with_internet(|internet| {
        let vmm = monitor().flag("--store", "store").start();
        let parent = sandbox(&vmm, json!(["index.test"]));
        let cached = address_of(&parent, "index.test");
        hold(&parent, "first", &cached);
        parent.checkpoint();
        let child = parent.fork(1).remove(0);
        await_reset(&child, "first");
        assert_eq!((parent.run("cat /run/first"), internet.echoing()), (String::new(), 1));

        let restored = |sandbox: &Sandbox, name: &str| {
            wait_until("the outside end to close", || internet.echoing() == 0);
            await_reset(sandbox, name);
            assert_eq!(fetch(sandbox, &cached), PUBLIC);
        };
        parent.rollback();
        restored(&parent, "first");
        hold(&child, "second", &cached);
        child.suspend();
        restored(&child, "second");
        child.delete();

        hold(&parent, "third", &cached);
        parent.suspend();
        let vmm = vmm.stop().start();
        restored(&vmm.sandbox("box"), "third");
    });
}

#[test]
fn a_tighter_policy_ends_what_it_no_longer_allows_and_no_rollback_loosens_it() {
    with_internet(|internet| {
        let builder = monitor().flag("--policy", "policy.toml");
        let tool = |name| {
            let argv = json!(["bash", "-c", format!(": <>/dev/tcp/{name}.test/7")]);
            format!(
                "[tools.{name}]\ntier = 'process'\nfork = true\nnetwork = true\nargv = {argv}\n"
            )
        };
        fs::write(builder.folder().join("policy.toml"), tool("index") + &tool("twin")).unwrap();
        let vmm = builder.start();
        let sandbox = sandbox(&vmm, json!(["index.test", "twin.test"]));
        let cached = address_of(&sandbox, "twin.test");
        sandbox.checkpoint();
        hold(&sandbox, "kept", "index.test");
        hold(&sandbox, "ended", "twin.test");

        set_network(&sandbox, json!(["index.test"]));
        await_reset(&sandbox, "ended");
        wait_until("one outside end to close", || internet.echoing() == 1);
        assert_eq!(sandbox.run("cat /run/kept"), "");
        set_network(&sandbox, json!("none"));
        await_reset(&sandbox, "kept");
        wait_until("the other to close", || internet.echoing() == 0);

        set_network(&sandbox, json!(["index.test"]));
        sandbox.rollback();
        assert_eq!(
            ["twin.test", &cached, "index.test"].map(|host| fetch(&sandbox, host)),
            [UNKNOWN, REFUSED, PUBLIC]
        );
        let in_throwaway = |tool| sandbox.post(tool, json!({}))["exit_code"].clone();
        assert_eq!(["tools/index", "tools/twin"].map(in_throwaway), [0, 1]);
    });
}

#[test]
fn streams_and_datagrams_cross_whole_and_a_reader_may_be_slow() {
    with_internet(|_| {
        let vmm = monitor().start();
        let sandbox = sandbox(&vmm, json!(["index.test"]));
        let call = json!({"argv": ["python3", "-S", "-"], "stdin": include_str!("traffic.py")});
        assert_eq!(sandbox.exec(call).success(), "whole");
        assert_eq!(denials(&sandbox), ["network 203.0.113.2:7"]);
        sandbox.verify();
    });
}

#[test]
fn the_death_of_the_helper_or_of_its_worker_resets_connections_and_new_ones_work() {
    with_internet(|internet| {
        let vmm = monitor().start();
        let sandbox = sandbox(&vmm, json!("open"));
        let helper = helper_of(&vmm);
        hold(&sandbox, "first", PUBLIC);
        kill(children_of(helper)[0]);
        await_reset(&sandbox, "first");

        hold(&sandbox, "second", PUBLIC);
        kill(helper);
        await_reset(&sandbox, "second");
        wait_until("the outside ends to close", || internet.echoing() == 0);
        hold(&sandbox, "third", PUBLIC);
        assert_ne!(helper_of(&vmm), helper);
    });
}
