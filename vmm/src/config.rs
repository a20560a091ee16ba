//! A tenant's settings.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coppice_machine::arch::CpuBaseline;

use crate::network::NetworkHelper;

/// Where a tenant finds things, and what it may use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The folder of images, each `NAME.json`. By default `images` in `COPPICE_HOME`.
    pub images: PathBuf,
    /// The folder of their golden snapshots. By default `golden` in `COPPICE_CACHE`.
    pub golden: PathBuf,
    /// The folder in which snapshots and sandboxes outlive the process. By default there is none.
    pub store: Option<PathBuf>,
    /// Where denials go. It must be usable at the start. By default `audit.jsonl` in the store, or
    /// else in `COPPICE_HOME`.
    pub audit_log: Option<PathBuf>,
    /// Without one, which is the default, no sandbox can be given a network.
    pub network_helper: Option<NetworkHelper>,
    /// Read stored memory as guests touch it, if the host allows userfaultfd. On by default.
    pub lazy_loading: bool,
    /// The most that new guests see of the CPU. By default, all that hosts do not withdraw.
    pub cpu_baseline: CpuBaseline,
    /// Resume a snapshot whose guest saw a feature that this CPU lacks. It fails if it uses that.
    pub allow_missing_cpu_features: bool,
    /// Its budgets.
    pub limits: Limits,
    /// How many VMs to keep built for each machine shape in use.
    pub spares: usize,
    /// Multiplies the built-in limits on how long a guest may take, for slow hosts. By default
    /// `COPPICE_TIME_SCALE`, or 1.
    pub time_scale: u32,
}

/// A tenant's budgets. A request that would exceed one fails, and harms nothing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// How many sandboxes have a VM at once. Beyond it idle ones are suspended, and calls queue.
    pub max_running: usize,
    /// How many sandboxes there are.
    pub max_sandboxes: usize,
    /// How many snapshots the tree has.
    pub max_snapshots: usize,
    /// All memory beyond golden snapshots. By default 80% of the host's, or of our cgroup's limit.
    pub max_memory_bytes: u64,
    /// Blocks written to copy-on-write drives. Beyond it a guest's writes fail. It is at most, and
    /// by default, what fits in their part of the memory budget and half of the store's free disk.
    pub max_disk_bytes: u64,
    /// How long a sandbox goes without a call before it is suspended.
    pub idle_suspend: Option<Duration>,
}

impl Config {
    pub(crate) fn home() -> PathBuf {
        folder("COPPICE_HOME", "XDG_DATA_HOME", ".local/share")
    }
}

impl Default for Config {
    fn default() -> Self {
        let scale = env::var("COPPICE_TIME_SCALE").ok().and_then(|scale| scale.trim().parse().ok());
        Self {
            images: Self::home().join("images"),
            golden: folder("COPPICE_CACHE", "XDG_CACHE_HOME", ".cache").join("golden"),
            store: None,
            audit_log: None,
            network_helper: None,
            lazy_loading: true,
            cpu_baseline: CpuBaseline::default(),
            allow_missing_cpu_features: false,
            limits: Limits::default(),
            spares: 2,
            time_scale: scale.unwrap_or(1),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        let host = rustix::system::sysinfo();
        let host_bytes = (host.totalram * u64::from(host.mem_unit))
            .min(cgroup_memory_limit().unwrap_or(u64::MAX));
        Self {
            max_running: 64,
            max_sandboxes: 100_000,
            max_snapshots: 200_000,
            max_memory_bytes: host_bytes / 10 * 8,
            max_disk_bytes: u64::MAX,
            idle_suspend: Some(Duration::from_secs(300)),
        }
    }
}

fn folder(ours: &str, xdg: &str, under_home: &str) -> PathBuf {
    let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let standard =
        || path(xdg).unwrap_or_else(|| path("HOME").unwrap_or_default().join(under_home));
    path(ours).unwrap_or_else(|| standard().join("coppice"))
}

/// The lowest limit of our memory cgroup and those above it, in either version.
fn cgroup_memory_limit() -> Option<u64> {
    let memberships = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group| std::fs::read_to_string(Path::new(root).join(group).join(file)).ok();
        Path::new(group).ancestors().filter_map(|group| read(group)?.trim().parse().ok()).min()
    });
    limits.min()
}
