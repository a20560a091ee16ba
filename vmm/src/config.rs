//! A tenant's settings.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coppice_machine::arch::CpuBaseline;
use coppice_snapshot::format::Supplier;
use coppice_vm::{Spawner, WORKER_BYTES};

use crate::network::NetworkHelper;

/// So many sandboxes may run however little memory is left, and it is the most for one process: each
/// VM there makes every copy-on-write fault dearer, since the kernel notifies them all.
pub(crate) const ALWAYS_RUNNING: usize = 64;
/// Each worker costs the monitor five mappings, and a process gets 65,530.
const MOST_WORKERS: usize = 8192;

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
    /// With one, each running sandbox has a confined process of its own. Without, which is the
    /// default, they all run in this one.
    pub workers: Option<Spawner>,
    /// Its node's name, if it is part of a fleet.
    pub node: Option<String>,
    /// Fetches the pages of stored layers that are stubs, which only a fleet's nodes have.
    pub supplier: Option<Arc<dyn Supplier>>,
    /// How many bytes the program's heap has, which then counts against the memory budget.
    pub heap_bytes: Option<fn() -> u64>,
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
    /// How many sandboxes have a VM at once. Beyond it idle ones are suspended, and calls queue. So
    /// they are beyond 64, while half of the memory budget is used.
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
    /// The store's layers. By default 90% of their size and their disk's free space together.
    pub max_store_bytes: Option<u64>,
    /// How long after the start a lease from the store waits to be renewed.
    pub lease_grace: Duration,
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
            workers: None,
            node: None,
            supplier: None,
            heap_bytes: None,
            lazy_loading: true,
            cpu_baseline: CpuBaseline::default(),
            allow_missing_cpu_features: false,
            limits: Limits::default(),
            spares: 2,
            time_scale: scale.unwrap_or(1),
        }
    }
}

impl Limits {
    /// As many running sandboxes as the memory budget allows, if each has a worker and no more.
    pub fn most_workers(&self) -> usize {
        ((self.max_memory_bytes / 2 / WORKER_BYTES) as usize).clamp(ALWAYS_RUNNING, MOST_WORKERS)
    }
}

impl Default for Limits {
    fn default() -> Self {
        let host = rustix::system::sysinfo();
        let host_bytes = (host.totalram * u64::from(host.mem_unit))
            .min(coppice_confine::cgroup::memory_limit().unwrap_or(u64::MAX));
        Self {
            max_running: ALWAYS_RUNNING,
            max_sandboxes: 100_000,
            max_snapshots: 200_000,
            max_memory_bytes: host_bytes / 10 * 8,
            max_disk_bytes: u64::MAX,
            max_store_bytes: None,
            lease_grace: Duration::from_secs(600),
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
