//! A tenant's settings.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

/// Where a tenant finds things, and what it may use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The folder of images, each `NAME.json`. By default `images` in `COPPICE_HOME`.
    pub images: PathBuf,
    /// The folder of their golden snapshots. By default `golden` in `COPPICE_CACHE`.
    pub golden: PathBuf,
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
    /// All memory beyond golden snapshots. By default 80% of the host's.
    pub max_memory_bytes: u64,
    /// The part of it that holds blocks written to copy-on-write drives. Beyond it a guest's writes
    /// fail. By default 40% of the host's memory.
    pub max_disk_bytes: u64,
    /// How long a sandbox goes without a call before it is suspended.
    pub idle_suspend: Option<Duration>,
}

impl Default for Config {
    fn default() -> Self {
        let scale = env::var("COPPICE_TIME_SCALE").ok().and_then(|scale| scale.trim().parse().ok());
        Self {
            images: folder("COPPICE_HOME", "XDG_DATA_HOME", ".local/share").join("images"),
            golden: folder("COPPICE_CACHE", "XDG_CACHE_HOME", ".cache").join("golden"),
            limits: Limits::default(),
            spares: 2,
            time_scale: scale.unwrap_or(1),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        let host = rustix::system::sysinfo();
        let host_bytes = host.totalram * u64::from(host.mem_unit);
        Self {
            max_running: 64,
            max_sandboxes: 100_000,
            max_snapshots: 200_000,
            max_memory_bytes: host_bytes / 10 * 8,
            max_disk_bytes: host_bytes / 10 * 4,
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
