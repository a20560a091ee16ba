//! The command line: Firecracker's flags, and then ours.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use clap::builder::BoolishValueParser;
use coppice_vmm::{Config, CpuBaseline};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{heap, log};

/// Descriptors set aside for the process itself, its spare VMs and its clients.
const RESERVED_DESCRIPTORS: u64 = 128;
/// What a running sandbox typically needs: its worker or its VM, its sockets, and a client.
const DESCRIPTORS_PER_SANDBOX: u64 = 8;
/// Its worker's threads and KVM's, and the monitor's for it and its client.
const THREADS_PER_SANDBOX: u64 = 8;
const MAX_ID: usize = 64;

/// A KVM monitor that checkpoints, rolls back and forks Linux VMs
#[derive(Parser)]
#[command(name = "coppice-vmm")]
pub struct Flags {
    /// The control socket to create
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    pub api_sock: PathBuf,
    /// The id that `GET /` and the log report
    #[arg(long, default_value = "anonymous-instance", value_parser = instance_id)]
    pub id: String,
    /// Make every writable drive copy-on-write, so that the VM can be checkpointed.
    #[arg(long)]
    pub cow_drives: bool,
    /// Boot the machine that this JSON file describes
    #[arg(long, value_name = "PATH")]
    pub config_file: Option<PathBuf>,
    /// Create no control socket
    #[arg(long, requires = "config_file")]
    pub no_api: bool,
    /// The largest body for Firecracker's routes
    #[arg(long, value_name = "BYTES", default_value = "51200")]
    pub http_api_max_payload_size: usize,
    /// A JSON file for the metadata service to start with
    #[arg(long, value_name = "PATH")]
    pub metadata: Option<PathBuf>,
    /// The largest document for the metadata service [default: the largest body]
    #[arg(long, value_name = "BYTES")]
    pub mmds_size_limit: Option<usize>,
    #[command(flatten)]
    pub log: log::Settings,
    /// A file or FIFO for Firecracker's metrics
    #[arg(long, value_name = "PATH")]
    pub metrics_path: Option<PathBuf>,
    /// When the jailer started, by the monotonic clock
    #[arg(long, value_name = "US")]
    pub start_time_us: Option<u64>,
    /// The CPU time that this process had used by then
    #[arg(long, value_name = "US")]
    pub start_time_cpu_us: Option<u64>,
    /// The CPU time that the jailer used in other processes
    #[arg(long, value_name = "US")]
    pub parent_cpu_time_us: Option<u64>,
    /// Log the time that the guest took to boot, when it says that it has
    #[arg(long)]
    pub boot_timer: bool,
    /// Print the release of Firecracker whose API this follows, and Coppice's own
    #[arg(long, short = 'V')]
    pub version: bool,
    #[command(flatten)]
    pub lacking: Lacking,

    /// Print, as JSON, whether this host's KVM has what the monitor needs
    #[arg(long)]
    pub check_kvm: bool,
    /// The folder of images [default: images in COPPICE_HOME]
    #[arg(long, value_name = "DIR")]
    pub images: Option<PathBuf>,
    /// The folder of golden snapshots [default: golden in COPPICE_CACHE]
    #[arg(long, value_name = "DIR")]
    pub golden: Option<PathBuf>,
    /// The folder in which snapshots and sandboxes outlive this process
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
    /// Its node's name, in a fleet
    #[arg(long, value_name = "NAME", requires = "store")]
    node: Option<String>,

    /// The TOML file that says which tools there are [default: policy.toml in COPPICE_HOME, if any]
    #[arg(long, value_name = "PATH")]
    pub policy: Option<PathBuf>,
    /// Where the denials of tools and networks go [default: audit.jsonl in the store, or else in COPPICE_HOME]
    #[arg(long, value_name = "PATH")]
    audit_log: Option<PathBuf>,
    /// Do not start coppice-net, so that no sandbox can be given a network
    #[arg(long)]
    pub no_network: bool,
    /// The HTTP proxy through which sandboxes reach public hosts: http://[USER:PASSWORD@]HOST[:PORT]
    #[arg(long, value_name = "URL", env = "COPPICE_PROXY", hide_env_values = true)]
    pub proxy: Option<String>,
    /// The hosts that they reach without it, as in NO_PROXY
    #[arg(
        long,
        value_name = "LIST",
        env = "COPPICE_NO_PROXY",
        default_value = "",
        hide_default_value = true
    )]
    pub no_proxy: String,
    /// Run every VM in this process, rather than each in a confined one of its own
    #[arg(long)]
    pub no_workers: bool,
    /// A socket to create for the bincode bridge
    #[arg(long, value_name = "PATH")]
    pub bridge_sock: Option<PathBuf>,
    /// The id or name of the sandbox that runs the bridge's commands
    #[arg(long, value_name = "SANDBOX", default_value = crate::DEFAULT, requires = "bridge_sock")]
    pub bridge_sandbox: String,
    /// The most that new guests see of the CPU: host, x86-64-v2, x86-64-v3 or x86-64-v4
    #[arg(long, value_name = "LEVEL", env = "COPPICE_CPU_BASELINE", default_value = "host")]
    cpu_baseline: CpuBaseline,
    /// Resume a snapshot whose guest saw a feature that this CPU lacks. It fails if it uses that
    #[arg(long, env = "COPPICE_ALLOW_MISSING_CPU_FEATURES", value_parser = BoolishValueParser::new())]
    allow_missing_cpu_features: bool,
    /// Read stored memory whole, rather than as guests touch it
    #[arg(long)]
    no_uffd: bool,
    /// How many sandboxes run at once [default: what memory allows, or 64 with --no-workers]
    #[arg(long, value_name = "N")]
    max_running: Option<NonZeroUsize>,
    /// How many VMs to keep built for each machine shape in use [default: 2]
    #[arg(long, value_name = "N")]
    spares: Option<u8>,
    /// Suspend a sandbox after this long without a call; 0 for never [default: 300000]
    #[arg(long, value_name = "MS")]
    idle_suspend_ms: Option<u64>,
    /// How many sandboxes there can be [default: 100000]
    #[arg(long, value_name = "N")]
    max_sandboxes: Option<usize>,
    /// How many snapshots there can be [default: 200000]
    #[arg(long, value_name = "N")]
    max_snapshots: Option<usize>,
    /// The budget for all memory beyond golden snapshots [default: 80% of the host's]
    #[arg(long, value_name = "MIB")]
    max_memory_mib: Option<u32>,
    /// For writes to copy-on-write drives [default: what fits in memory and the store, which is also the most]
    #[arg(long, value_name = "MIB")]
    max_disk_mib: Option<u32>,
    /// For the store's layers [default: 90% of their size and their disk's free space]
    #[arg(long, value_name = "MIB")]
    max_store_mib: Option<u32>,
    /// How long after a restart leased sandboxes wait for their holders [default: 600000]
    #[arg(long, value_name = "MS")]
    lease_grace_ms: Option<u64>,
    /// Multiplies the limits on how long a guest may take to boot or answer, for slow hosts
    #[arg(long, value_name = "N", env = "COPPICE_TIME_SCALE", default_value = "1", value_parser = time_scale)]
    time_scale: NonZeroU32,
    #[command(flatten)]
    pub confinement: crate::confinement::Flags,
}

/// Firecracker's flags for what we lack. They are known only so that the refusal can say why.
#[derive(clap::Args)]
pub struct Lacking {
    #[arg(long, hide = true)]
    enable_pci: bool,
    #[arg(long, hide = true)]
    seccomp_filter: Option<PathBuf>,
    #[arg(long, hide = true)]
    snapshot_version: bool,
    #[arg(long, hide = true)]
    describe_snapshot: Option<PathBuf>,
}

impl Lacking {
    pub fn check(&self) -> Result<(), String> {
        let own_format = "Coppice's state files are not in Firecracker's format";
        let flags = [
            (self.enable_pci, "--enable-pci", "every device is on virtio-mmio"),
            (self.seccomp_filter.is_some(), "--seccomp-filter", "the filters are built in"),
            (self.snapshot_version, "--snapshot-version", own_format),
            (self.describe_snapshot.is_some(), "--describe-snapshot", own_format),
        ];
        let given = flags.into_iter().find(|(given, ..)| *given);
        given.map_or(Ok(()), |(_, flag, why)| Err(format!("{flag} is not supported: {why}")))
    }
}

impl Flags {
    /// The tenant that they describe, as far as this process's descriptors allow.
    pub fn config(&self) -> Config {
        let mut config = Config::default();
        config.store = self.store.clone();
        config.node.clone_from(&self.node);
        config.lazy_loading = !self.no_uffd;
        config.audit_log.clone_from(&self.audit_log);
        config.cpu_baseline = self.cpu_baseline;
        config.allow_missing_cpu_features = self.allow_missing_cpu_features;
        let mib = |size: u32| u64::from(size) << 20;
        config.images = self.images.clone().unwrap_or(config.images);
        config.golden = self.golden.clone().unwrap_or(config.golden);
        config.spares = self.spares.map_or(config.spares, usize::from);
        config.heap_bytes = Some(heap::bytes);
        config.time_scale = self.time_scale.get();
        let limits = &mut config.limits;
        limits.max_running = self.max_running.map_or(limits.max_running, usize::from);
        limits.max_sandboxes = self.max_sandboxes.unwrap_or(limits.max_sandboxes);
        limits.max_snapshots = self.max_snapshots.unwrap_or(limits.max_snapshots);
        limits.max_memory_bytes = self.max_memory_mib.map_or(limits.max_memory_bytes, mib);
        limits.max_disk_bytes = self.max_disk_mib.map_or(limits.max_disk_bytes, mib);
        limits.max_store_bytes = self.max_store_mib.map(mib);
        limits.lease_grace = self.lease_grace_ms.map_or(limits.lease_grace, Duration::from_millis);
        if let Some(ms) = self.idle_suspend_ms {
            limits.idle_suspend = (ms > 0).then(|| Duration::from_millis(ms));
        }

        let descriptors = raise_descriptor_limit();
        let affordable =
            (descriptors.saturating_sub(RESERVED_DESCRIPTORS) / DESCRIPTORS_PER_SANDBOX).max(1);
        if affordable < limits.max_running as u64 {
            tracing::warn!(
                "only {affordable} sandboxes will run at once, given a limit of {descriptors} descriptors"
            );
            limits.max_running = affordable as usize;
        } else if self.max_running.is_none() && !self.no_workers {
            // Half of either is left for snapshots, and for the user's other programs.
            let threads = getrlimit(Resource::Nproc).current.unwrap_or(u64::MAX);
            let most = affordable.min(threads / THREADS_PER_SANDBOX) / 2;
            limits.max_running = limits.most_workers().min(most as usize).max(limits.max_running);
        }
        config
    }
}

fn instance_id(text: &str) -> Result<String, String> {
    let plain = text.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    if plain && (1..=MAX_ID).contains(&text.len()) {
        return Ok(text.into());
    }
    Err(format!("an id has 1 to {MAX_ID} letters, digits, '-', '_' and '.'"))
}

fn time_scale(text: &str) -> Result<NonZeroU32, &'static str> {
    text.trim().parse().map_err(|_| "it (or COPPICE_TIME_SCALE) must be a whole number from 1 up")
}

fn raise_descriptor_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this is refused, the lower limit is the one that counts.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
