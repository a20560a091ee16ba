//! Limits, in the version of cgroups that has this host's controllers.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

const MOUNT: &str = "/sys/fs/cgroup";

fn is_v2() -> bool {
    Path::new(MOUNT).join("cgroup.controllers").exists()
}

/// A parent cgroup that is the test's own, and is removed on drop. Declare it before its jail.
struct Parent {
    hierarchy: PathBuf,
    path: PathBuf,
}

impl Parent {
    fn new(controller: &str, test: &str) -> Self {
        let name = format!("coppice-test-{}-{test}", std::process::id());
        if is_v2() {
            return Self { hierarchy: MOUNT.into(), path: name.into() };
        }
        // Below the cgroup that we are in, so that whatever limits the tests still does.
        let ours = fs::read_to_string("/proc/self/cgroup").unwrap();
        let ours = ours.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|listed| listed == controller).then_some(path)
        });
        let path = Path::new(ours.expect(controller)).join(name);
        Self { hierarchy: Path::new(MOUNT).join(controller), path }
    }

    fn jail(&self, limits: &[&str]) -> Jail {
        let jail = Jail::of(FIRST).flag("--cgroup-version", if is_v2() { "2" } else { "1" });
        let jail = jail.flag("--parent-cgroup", &self.path);
        limits.iter().fold(jail, |jail, limit| jail.flag("--cgroup", limit))
    }

    fn cgroup(&self, jail: &Jail) -> PathBuf {
        self.hierarchy.join(&self.path).join(&jail.id)
    }

    /// The number that follows `label` in one of the files of the jail's cgroup.
    fn read(&self, jail: &Jail, file: &str, label: &str) -> u64 {
        let text = fs::read_to_string(self.cgroup(jail).join(file)).unwrap();
        text.lines().find_map(|line| line.strip_prefix(label)).unwrap().parse().unwrap()
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        let removed = fs::remove_dir(self.hierarchy.join(&self.path));
        assert!(removed.is_ok() || std::thread::panicking(), "{:?}: {removed:?}", self.path);
    }
}

fn memory_limits(mib: u64) -> [String; 2] {
    match is_v2() {
        true => [format!("memory.max={mib}M"), "memory.swap.max=0".into()],
        false => [format!("memory.limit_in_bytes={mib}M"), "memory.swappiness=0".into()],
    }
}

#[test]
fn a_tenants_memory_budget_follows_its_limit_so_that_a_request_is_refused_and_nothing_is_killed() {
    let host = host_with(json!([["fill"]]));
    let parent = Parent::new("memory", "budget");
    let limits = memory_limits(200);
    let jail = parent.jail(&limits.each_ref().map(String::as_str)).sharing(&host).start();
    let sandbox = jail.create(json!({}));
    let keep_more = |round| {
        jail.run(&sandbox, &format!("dirty 2560 1 {round}"));
        jail.try_act(&sandbox, "checkpoint", json!({}))
    };
    assert_refused(
        (1..=20).try_for_each(|round| keep_more(round).map(drop)),
        "over_budget",
        "budget",
    );
    assert_eq!(jail.run(&sandbox, "echo alive"), "alive");
}

/// The kernel chooses between its worker and its monitor.
#[test]
fn a_tenant_that_outgrows_its_memory_limit_all_the_same_costs_no_other_anything() {
    let host = host();
    let parent = Parent::new("memory", "memory");
    let limits = memory_limits(40);
    let mut jail = parent.jail(&limits.each_ref().map(String::as_str)).sharing(&host);
    jail.monitor_flags.push("--max-memory-mib=1024".into());
    let jail = jail.start();
    let bystander = Jail::of(SECOND).sharing(&host).start();
    let sandbox = jail.create(json!({}));

    let filled = jail.try_act(&sandbox, "exec", json!({"command": "fill"}));
    assert!(!filled.as_ref().is_ok_and(|reply| reply["guest_failure"].is_null()), "{filled:?}");
    let events = if is_v2() { "memory.events" } else { "memory.oom_control" };
    assert!(parent.read(&jail, events, "oom_kill ") >= 1);
    bystander.run(&bystander.create(json!({})), "fill");
}

#[test]
fn a_fork_beyond_the_limit_on_threads_is_refused_and_the_tenant_goes_on() {
    let host = host();
    let parent = Parent::new("pids", "pids");
    let jail = parent.jail(&["pids.max=100"]).sharing(&host).switch("--new-pid-ns").start();
    let sandbox = jail.create(json!({}));
    let refusal = jail.try_act(&sandbox, "fork", json!({"count": 40})).unwrap_err();
    assert!(refusal.code().is_some(), "{refusal}");
    assert!(parent.read(&jail, "pids.events", "max ") >= 1);
    // That leaves room for the monitor, the sandbox's worker and the spare ones.
    wait_until("its threads to end", || parent.read(&jail, "pids.current", "") < 70);
    assert_eq!(jail.run(&sandbox, "echo alive"), "alive");

    assert!(jail.clean_up().status.success());
    assert!(!parent.cgroup(&jail).exists());
}

#[test]
fn a_spinning_guest_is_held_to_its_share_of_the_cpu() {
    let host = host();
    let parent = Parent::new("cpu", "cpu");
    let limit = if is_v2() { "cpu.max=20000 100000" } else { "cpu.cfs_quota_us=20000" };
    let jail = parent.jail(&[limit]).sharing(&host).switch("--daemonize").start();
    let sandbox = jail.create(json!({}));
    let throttled = || parent.read(&jail, "cpu.stat", "nr_throttled ");
    let before = throttled();
    jail.run(&sandbox, "spin 1000000000");
    assert!(throttled() > before);
}

#[test]
fn a_cpuset_needs_only_its_cpus_and_a_bad_value_is_named() {
    let parent = Parent::new("cpuset", "cpuset");
    parent.jail(&["cpuset.cpus=many"]).assert_refused("cannot write 'many'");
    parent.jail(&["cpuset.unheard_of=1"]).assert_refused("there is no cgroup file");
    let jail = parent.jail(&["cpuset.cpus=0"]).start();
    assert_eq!(jail.proc_line("status", "Cpus_allowed_list:"), "0");
}
