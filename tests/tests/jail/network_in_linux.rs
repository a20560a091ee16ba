//! Egress and the audit log, for a monitor that is jailed and filtered.

use std::fs;

use crate::linux::host_with_linux;
use crate::support::internet::*;
use crate::support::*;

#[test]
fn a_jailed_monitor_has_a_network_of_the_tenants_own_and_audits_its_denials() {
    with_internet(|internet| {
        let (host, golden) = host_with_linux();
        let _files = host.stop();
        let images = folders::home().unwrap().join("images");
        let jail = Jail::of(FIRST).switch("--new-pid-ns").switch("--daemonize");
        let jail = jail.flag("--images", images).flag("--golden", golden).start();
        assert_eq!(jail.proc_line("status", "Seccomp:"), "2");

        let sandbox = jail.create(json!({"network": ["index.test", "pinned.test:80"]}));
        let curl = "for host in index.test pinned.test unlisted.test 203.0.113.2; do curl -s $host; echo \" $?\"; done";
        assert_eq!(jail.run(&sandbox, curl), format!("{PUBLIC} 0\n127.0.0.1 0\n 6\n 7"));
        assert_eq!(internet.reached(), [PUBLIC, "127.0.0.1"]);
        let entries = jail.request("GET", &format!("/v1/audit?sandbox={sandbox}"), Value::Null);
        let entries = entries["entries"].as_array().unwrap();
        let [first, last] = [&entries[0], &entries[entries.len() - 1]];
        assert_eq!([&first["denied"], &first["target"]], ["dns", "unlisted.test"]);
        assert_eq!([&last["denied"], &last["target"]], ["network", "203.0.113.2:80"]);

        let helper = descendants_named(jail.pid(), "coppice-net")[0];
        let processes = [helper, children_of(helper)[0]].map(|pid| format!("/proc/{pid}"));
        for process in &processes {
            let status = fs::read_to_string(format!("{process}/status")).unwrap();
            assert!(status.contains("Uid:\t61001\t61001") && status.contains("Seccomp:\t2"));
            let mounts = fs::read_link(format!("{process}/ns/mnt")).unwrap();
            assert_eq!(mounts, fs::read_link(jail.proc("ns/mnt")).unwrap());
        }
        assert!(jail.clean_up().status.success());
        wait_until("the helper to end", || !processes.iter().any(|path| fs::exists(path).unwrap()));
    });
}
