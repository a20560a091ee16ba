//! The policy as a function. No packet goes to any of these addresses.

use proptest::prelude::*;

use super::*;

const PUBLIC: &str = "203.0.113.7";
const PRIVATE: [&str; 8] = [
    "10.1.2.3",
    "172.31.0.1",
    "192.168.0.1",
    "100.64.0.1",
    "198.19.0.1",
    "fd12::1",
    "::ffff:10.1.2.3",
    "64:ff9b::10.1.2.3",
];
const LOCAL: [&str; 12] = [
    "127.0.0.1",
    "127.9.9.9",
    "::1",
    "::ffff:127.0.0.1",
    "64:ff9b::127.0.0.1",
    "64:ff9b:1::7f00:1",
    "2002:7f00:1::1",
    "169.254.169.254",
    "::ffff:169.254.169.254",
    "100.100.100.200",
    "168.63.129.16",
    "fd00:ec2::254",
];
const VOID: [&str; 10] = [
    "0.0.0.0",
    "0.1.2.3",
    "::",
    "::ffff:0.0.0.0",
    "::127.0.0.1",
    "224.0.0.1",
    "240.0.0.1",
    "255.255.255.255",
    "ff02::1",
    "fe80::1",
];

fn list(entries: &[&str]) -> Policy {
    Policy::list(entries).unwrap()
}

fn at(address: &str) -> Destination<'static> {
    Destination { address: address.parse().unwrap(), name: None, vouched: false, own: false }
}

fn named(name: &'static str, address: &str) -> Destination<'static> {
    Destination { name: Some(name), ..at(address) }
}

#[test]
fn nothing_wide_opens_a_range_that_is_closed_unless_listed() {
    for policy in
        [Policy::open(), list(&["*", "*.example.com", "0.0.0.0/0", "::/0", "128.0.0.0/1"])]
    {
        assert!(policy.allows(&at(PUBLIC), Some(1)) && policy.allows(&at("2001:db8::1"), Some(1)));
        assert!(policy.allows(&at("64:ff9b::203.0.113.7"), Some(1)));
        assert!(!policy.allows(&Destination { own: true, ..at(PUBLIC) }, None));
        assert!(!policy.resolves(HOST_NAME));
        for address in PRIVATE.iter().chain(&LOCAL).chain(&VOID) {
            let rebound = Destination { vouched: true, ..named("a.example.com", address) };
            assert!(!policy.allows(&at(address), None), "{address}");
            assert!(!policy.allows(&rebound, None), "{address}");
        }
    }
}

#[test]
fn an_exact_name_may_be_private_and_is_local_only_if_the_host_says_so() {
    let policy = list(&["Index.Example."]);
    let allows = |address, vouched| {
        policy.allows(&Destination { vouched, ..named("index.example", address) }, Some(80))
    };
    assert!(PRIVATE.iter().all(|address| allows(address, false)));
    assert!(LOCAL.iter().all(|address| !allows(address, false) && allows(address, true)));
    assert!(VOID.iter().all(|address| !allows(address, true)));
}

#[test]
fn a_name_opens_neither_its_address_nor_another_name() {
    let policy = list(&["example.com", "*.example.org:443"]);
    assert!(policy.allows(&named("example.com", PUBLIC), Some(22)));
    assert!(policy.allows(&named("a.b.example.org", PUBLIC), Some(443)));
    assert!(!policy.allows(&named("a.example.org", PUBLIC), Some(80)));
    assert!(!policy.allows(&at(PUBLIC), None));
    for name in
        ["a.example.com", "example.org", "badexample.org", "example.com.bad", ".example.org"]
    {
        assert!(!policy.resolves(name) && !policy.allows(&named(name, PUBLIC), None), "{name}");
    }
}

#[test]
fn a_listed_network_opens_its_addresses_in_every_spelling_and_no_lookup() {
    let policy = list(&["10.1.0.9/16", "100.64.0.0/10", "[fd12::1]:80", "::ffff:192.168.0.0/120"]);
    for address in ["10.1.2.3", "::ffff:10.1.2.3", "100.64.0.1", "fd12::1", "192.168.0.7"] {
        assert!(policy.allows(&Destination { own: true, ..at(address) }, Some(80)), "{address}");
    }
    for address in ["10.2.0.1", "100.100.100.200", "fd12::1", "192.168.1.7", PUBLIC] {
        assert!(!policy.allows(&at(address), Some(81)), "{address}");
    }
    assert!(!policy.resolves("example.com") && !policy.resolves(HOST_NAME));
}

#[test]
fn the_hosts_loopback_is_listed_by_name_or_by_address() {
    let host = Destination { vouched: true, own: true, ..named(HOST_NAME, "127.0.0.1") };
    for entry in ["localhost:80", "host.coppice.internal:80", "127.0.0.1:80", "127.0.0.0/8:80"] {
        let policy = list(&[entry]);
        assert!(policy.allows(&host, Some(80)) && !policy.allows(&host, Some(81)), "{entry}");
    }
    assert!(!list(&["*.internal"]).resolves(HOST_NAME));
}

#[test]
fn a_mistake_is_refused_with_its_entry_and_its_cause() {
    for (entry, cause) in [
        ("https://example.com", "URL"),
        ("example.com/simple", "not a host"),
        ("", "not a host"),
        ("127.1", "not a host"),
        ("0x7f000001", "not a host"),
        ("10.0.0.0/33", "not a host"),
        ("example.com:0", "port"),
        ("example.com:65536", "port"),
        ("[::1]80", "IPv6"),
        ("a*.example.com", "wildcard"),
        ("bücher.example", "xn--"),
        ("open", "alone"),
        ("0.0.0.0", "cannot be reached"),
    ] {
        let error = Policy::list(&[entry]).unwrap_err().to_string();
        assert!(error.contains(&format!("{entry:?}")) && error.contains(cause), "{error}");
    }
    assert!(Policy::list(&["a"; MAX_RULES + 1]).is_err());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_entry_is_refused_or_survives_being_stored(
        entry in r"[\[*]?[.:]?([0-9a-fA-Fxé]{0,4}[.:/\]]{0,2}){0,8}",
    ) {
        if let Ok(policy) = Policy::list(&[entry]) {
            let stored = serde_json::to_string(&policy)?;
            prop_assert_eq!(serde_json::from_str::<Policy>(&stored)?, policy);
        }
    }
}
