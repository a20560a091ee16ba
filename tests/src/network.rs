//! TAPs, in a network namespace of a test's own.

use std::env;
use std::process::Command;

/// The host's address on every TAP. Those of this network are for documentation, and lead nowhere.
pub const HOST_ADDRESS: &str = "192.0.2.1";
const INSIDE: &str = "COPPICE_TEST_NAMESPACE";

/// Runs `test`, a closure written directly in a test function, in a copy of this program that has
/// a new network namespace with these TAPs. They all have one address, as a fork's would.
pub fn with_taps<T: FnOnce()>(taps: &[&str], test: T) {
    if is_inside::<T>() {
        for tap in taps {
            ip(&format!("tuntap add {tap} mode tap"));
            ip(&format!("link set {tap} address 06:00:00:00:00:01 addrgenmode none"));
            ip(&format!("address add {HOST_ADDRESS}/24 broadcast + dev {tap}"));
            ip(&format!("link set {tap} up"));
        }
        test();
    }
}

/// If this is not the copy with its own network and mounts, runs the closure's test in one.
pub(crate) fn is_inside<T>() -> bool {
    if env::var_os(INSIDE).is_some() {
        return true;
    }
    let name = std::any::type_name::<T>().trim_end_matches("::{{closure}}");
    let is_root = rustix::process::geteuid().is_root();
    let output = Command::new("unshare")
        .args(if is_root { &[][..] } else { &["--map-root-user", "--map-auto"] })
        .args(["--net", "--mount"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", "--include-ignored", name.split_once("::").unwrap().1])
        .env(INSIDE, "1")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
    false
}

/// Runs iproute2's `ip` inside a test's own namespace, and returns its output.
#[track_caller]
pub fn ip(arguments: &str) -> String {
    assert!(env::var_os(INSIDE).is_some(), "the host's own network is not for tests");
    let output = Command::new("/sbin/ip").args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "ip {arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}
