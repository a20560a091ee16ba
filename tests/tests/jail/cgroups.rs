//! Limits, in the version of cgroups that has this host's controllers.

use std::fs;
use std::os::unix::process::ExitStatusExt;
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

#[test]
fn a_tenant_that_outgrows_its_memory_limit_is_killed_and_no_other() {
    let host = host();
    let parent = Parent::new("memory", "memory");
    let (limits, events) = match is_v2() {
        true => (["memory.max=40M", "memory.swap.max=0"], "memory.events"),
        false => (["memory.limit_in_bytes=40M", "memory.swappiness=0"], "memory.oom_control"),
    };
    let mut jail = parent.jail(&limits).sharing(&host).start();
    let bystander = Jail::of(SECOND).sharing(&host).start();
    let sandbox = jail.create(json!({}));
    jail.run(&sandbox, "dirty 1000 1 1");

    assert!(jail.try_act(&sandbox, "exec", json!({"command": "fill"})).is_err());
    assert_eq!(jail.child.take().unwrap().wait().unwrap().signal(), Some(libc::SIGKILL));
    assert!(parent.read(&jail, events, "oom_kill ") >= 1);
    bystander.run(&bystander.create(json!({})), "fill");
}

#[test]
fn a_fork_beyond_the_limit_on_threads_is_refused_and_the_tenant_goes_on() {
    let host = host();
    let parent = Parent::new("pids", "pids");
    let jail = parent.jail(&["pids.max=32"]).sharing(&host).switch("--new-pid-ns").start();
    let sandbox = jail.create(json!({}));
    let refusal = jail.try_act(&sandbox, "fork", json!({"count": 40})).unwrap_err();
    assert!(refusal.code().is_some(), "{refusal}");
    assert!(parent.read(&jail, "pids.events", "max ") >= 1);
    wait_until("its threads to end", || parent.read(&jail, "pids.current", "") < 24);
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
