//! A monitor that the command puts in the lab, against servers on the host.

use std::fs;

use base64::prelude::*;

use crate::support::*;

/// The lab's gateway, which leads to the host's loopback.
const GATEWAY: &str = "192.0.0.66";

fn user_with_sandbox(network: &str) -> User {
    let user = User::with_linux().with("COPPICE_LAB", "always");
    user.run(&format!("up --name box --network {network}"));
    user
}

fn fetch(user: &User, host: &str) -> String {
    let ran = Ran::from(user.command("exec box -- bash -c").args([FETCH, host]).output().unwrap());
    fetched(&ran.stdout, &ran.stderr)
}

#[test]
fn a_policy_means_in_the_lab_what_it_would_on_the_host() {
    with_internet(|internet| {
        let user = user_with_sandbox("*");
        let closed = [OWN, PRIVATE, LINK_LOCAL, GATEWAY];
        assert_eq!(closed.map(|address| fetch(&user, address)), [REFUSED; 4]);
        let closed = ["own.wild.test", "loopback.wild.test", "pinned.test"];
        assert_eq!(closed.map(|name| fetch(&user, name)), [UNKNOWN; 3]);
        assert_eq!(internet.reached(), [""; 0]);
        assert_eq!(["index.test", UNLISTED].map(|host| fetch(&user, host)), [PUBLIC, UNLISTED]);

        ip(&format!("address add {UNLISTED} dev lo"));
        wait_until("the host's new address to close", || fetch(&user, UNLISTED) == REFUSED);

        user.run("network box localhost:80,own.wild.test,late.test");
        let hosts = ["host.coppice.internal", "own.wild.test", "index.test"];
        assert_eq!(hosts.map(|host| fetch(&user, host)), ["127.0.0.1", OWN, UNKNOWN]);
        fs::write("/etc/hosts", format!("{PRIVATE} late.test\n")).unwrap();
        wait_until("the host's new name to resolve", || fetch(&user, "late.test") == PRIVATE);
    });
}

#[test]
#[ignore = "pip is slow to start under emulation"]
fn pip_installs_a_wheel_from_a_server_on_the_host() {
    with_internet(|_| {
        let user = user_with_sandbox("index.test:8080");
        let made = user.script("exec box", MAKE_WHEEL);
        let wheel = BASE64_STANDARD.decode(&made.ends(0, "").stdout).unwrap();
        serve_pages(8080, move |_, path| match path {
            "/simple/leaf/" => WHEEL_INDEX.into(),
            _ => wheel.clone(),
        });
        assert_eq!(user.script("exec box", INSTALL_WHEEL).ends(0, "").stdout, "42\n");
    });
}
