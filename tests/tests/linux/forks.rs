//! Forks of a running Linux guest.

use std::collections::HashSet;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use coppice_tests::{Vmm, binary, json, rounds, scaled, scaled_ms, wait_until};

use crate::support::{Guest, monitor, sandbox, sandbox_with};

#[test]
fn forks_share_a_past_and_nothing_after_it() {
    let vmm = monitor();
    let parent = sandbox(&vmm);
    parent.start_server();
    parent.ask("len(data := bytearray([1]) * (8 * MIB))");
    let children = parent.fork(rounds(8, 2));
    let family: Vec<_> = children.iter().chain([&parent]).collect();

    for (index, member) in family.iter().enumerate() {
        member.ask(&format!("data.__setitem__(slice(0, None, 4096), [{}] * 2048)", index + 2));
        member.run(&format!("echo {index} >/root/{index}; sync"));
    }
    let assert_own = |index: usize| {
        let member = family[index];
        assert_eq!(
            member.ask("set(data[::4096]), set(data[1::4096])"),
            format!("({{{}}}, {{1}})", index + 2)
        );
        assert_eq!(member.run("dd iflag=direct status=none if=$(echo /root/*)"), index.to_string());
    };
    (0..family.len()).for_each(assert_own);

    let identity =
        "hostname; cat /etc/machine-id; od -An -tx8 -N16 /dev/urandom; getent hosts $HOSTNAME >&2";
    let identities: String = family.iter().map(|member| member.run(identity) + "\n").collect();
    assert_eq!(identities.lines().collect::<HashSet<_>>().len(), 3 * family.len(), "{identities}");

    parent.delete();
    let last = children.len() - 1;
    children[..last].iter().for_each(|child| child.delete());
    assert_own(last);
    assert!(children[last].atomic("rm /root/*; pkill -x python3; false").rolled_back);
    assert_own(last);
    children[last].verify();
}

#[test]
fn forks_and_rollbacks_catch_two_busy_vcpus_at_one_instant() {
    let vmm = monitor();
    let parent = sandbox_with(&vmm, json!({"vcpus": 2}));
    parent.install("relay", include_str!("guest/relay.c"));
    parent.run("relay start");
    for _ in 0..rounds(10, 1) {
        parent.checkpoint();
        let child = parent.fork(1).remove(0);
        for member in [&child, &parent] {
            assert_eq!(member.run("relay check"), "in step");
            member.rollback();
            assert_eq!(member.run("relay check"), "in step");
            member.verify();
        }
        child.assert_quiet_kernel();
        child.delete();
    }
}

#[test]
fn six_branches_with_servers_all_answer_in_turn_under_a_cap_of_four() {
    branches_answer_in_turn(6);
}

#[test]
#[ignore = "takes minutes in the lab"]
fn fifty_branches_with_servers_all_answer_in_turn_under_a_cap_of_four() {
    branches_answer_in_turn(50);
}

fn branches_answer_in_turn(count: usize) {
    let vmm = Vmm::linux().flag("--max-running", 4).start();
    let parent = sandbox(&vmm);
    parent.start_server();
    let branches = parent.fork(count);
    for (index, branch) in branches.iter().enumerate() {
        branch.ask(&format!("(mine := {index})"));
    }
    for (index, branch) in branches.iter().enumerate() {
        assert_eq!(branch.ask("mine"), index.to_string());
        let running =
            vmm.sandboxes().iter().filter(|sandbox| sandbox["state"] == "running").count();
        assert!(running <= 4, "{running} are running");
    }
}

/// The resident KiB of guests' memory, and how many of them another mapping has too.
fn guest_memory(vmm: &Vmm) -> (u64, u64) {
    let mut resident = 0;
    let mut shared = 0;
    let mut is_guest = false;
    let smaps =
        vmm.workers().into_iter().map(|pid| fs::read_to_string(format!("/proc/{pid}/smaps")));
    for line in smaps.flatten().collect::<String>().lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        match fields[..] {
            ["Rss:", kib, _] if is_guest => resident += kib.parse::<u64>().unwrap(),
            ["Shared_Clean:" | "Shared_Dirty:", kib, _] if is_guest => {
                shared += kib.parse::<u64>().unwrap()
            }
            // That is private mappings of the golden snapshot and of the tree's memfds, and its image.
            [range, access, ..] if !range.ends_with(':') => {
                let is_ram = line.contains("/golden/") || line.contains("/memfd:");
                is_guest = access == "rw-p" && is_ram || line.ends_with("root.ext4");
            }
            _ => {}
        }
    }
    (resident, shared)
}

#[test]
fn twenty_forks_share_nine_tenths_of_their_memory_and_most_of_it_after_real_work() {
    let vmm = Vmm::linux().flag("--idle-suspend-ms", 0).start();
    let parent = sandbox(&vmm);
    let forks = parent.fork(20);
    parent.delete();
    let shared_percent = |what: &str| {
        assert!(vmm.sandboxes().iter().all(|sandbox| sandbox["state"] == "running"));
        let (resident, shared) = guest_memory(&vmm);
        let percent = 100.0 * shared as f64 / resident as f64;
        println!("20 forks {what}: {shared} of {resident} resident KiB are shared ({percent:.1}%)");
        percent
    };
    // Long enough for each to have reseeded and taken its own name, and to count as idle.
    thread::sleep(scaled(0.5) + Duration::from_secs(11));
    let idle = shared_percent("that idle");
    for fork in &forks {
        fork.run("python3 -c 'import numpy'");
    }
    thread::sleep(scaled(0.2));
    let worked = shared_percent("after importing numpy in a new Python");
    assert!(idle >= 90.0 && worked >= 85.0);
}

#[test]
#[ignore = "takes minutes in the lab"]
fn the_embedding_example_keeps_the_best_of_three_fixes() {
    let output = Command::new(binary("examples/best_of_n")).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert_eq!(printed, "scores [1, 3, 2], kept: def add(a, b): return a + b\n", "{output:?}");
}

#[test]
fn a_sandbox_with_background_processes_suspends_when_idle_only_if_it_opted_in() {
    let vmm = Vmm::linux().flag("--idle-suspend-ms", scaled_ms(200)).start();
    let busy = sandbox(&vmm);
    busy.run("sleep 9999 &");
    let willing = sandbox_with(&vmm, json!({"suspend_when_busy": true}));
    willing.run("sleep 9999 &");
    let plain = sandbox(&vmm);
    plain.run("true");

    wait_until("two to suspend", || plain.state() == "suspended" && willing.state() == "suspended");
    thread::sleep(scaled(0.4));
    assert_eq!(busy.state(), "running");
    willing.run("pgrep -x sleep");
    busy.run("pkill -x sleep");
    wait_until("the last to suspend", || busy.state() == "suspended");
}
