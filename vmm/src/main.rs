//! The monitor: one tenant, served on a Unix socket.

mod api;
mod json;
mod terminal;

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use coppice_vmm::{Config, Role, Status, Tenant};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Descriptors set aside for the process itself, its spare VMs and its clients.
const RESERVED_DESCRIPTORS: u64 = 128;
/// What a running sandbox typically needs: its VM, vCPUs and vsock socket, and a client.
const DESCRIPTORS_PER_SANDBOX: u64 = 8;

/// A KVM monitor that checkpoints, rolls back and forks Linux VMs
#[derive(Parser)]
#[command(version)]
struct Flags {
    /// The control socket to create
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    api_sock: PathBuf,
    /// The id that `GET /` reports
    #[arg(long, default_value = "anonymous-instance")]
    id: String,
    /// The folder of images [default: images in COPPICE_HOME]
    #[arg(long, value_name = "DIR")]
    images: Option<PathBuf>,
    /// The folder of golden snapshots [default: golden in COPPICE_CACHE]
    #[arg(long, value_name = "DIR")]
    golden: Option<PathBuf>,
    /// How many sandboxes run at once [default: 64]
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
    /// The part of it for writes to copy-on-write drives [default: 40% of the host's]
    #[arg(long, value_name = "MIB")]
    max_disk_mib: Option<u32>,
    /// Multiplies the limits on how long a guest may take to boot or answer, for slow hosts
    #[arg(long, value_name = "N", env = "COPPICE_TIME_SCALE", default_value = "1", value_parser = time_scale)]
    time_scale: NonZeroU32,
}

/// Something that may end the process.
enum Exit {
    Requested,
    /// The guest of the sandbox `default` has stopped.
    GuestStopped {
        reason: String,
        failed: bool,
    },
}

fn main() -> ExitCode {
    let status = run(Flags::parse());
    terminal::finish();
    status.unwrap_or_else(|error| {
        log(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn run(flags: Flags) -> anyhow::Result<ExitCode> {
    let (exit, exits) = mpsc::channel();
    forward_signals(exit.clone())?;
    let tenant = Tenant::new(config(&flags))?;
    let socket = api::serve(&flags.api_sock, api::Api::new(tenant.clone(), flags.id, exit))?;

    let mut status = ExitCode::SUCCESS;
    for exit in exits {
        let Exit::GuestStopped { reason, failed } = exit else { break };
        log(format_args!("{}: {reason}", api::DEFAULT));
        if nothing_would_be_lost(&tenant) {
            status = if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS };
            break;
        }
    }
    drop(socket);
    // Those with a VM may have a vsock socket to remove.
    for sandbox in tenant.sandboxes() {
        if sandbox.info().is_ok_and(|info| info.state != Status::Suspended) {
            sandbox.delete();
        }
    }
    Ok(status)
}

/// Firecracker exits with its guest. So do we, unless there is more here than that one guest.
fn nothing_would_be_lost(tenant: &Tenant) -> bool {
    tenant.sandboxes().len() <= 1 && tenant.snapshots().is_empty()
}

fn config(flags: &Flags) -> Config {
    let mut config = Config::default();
    let mib = |size: u32| u64::from(size) << 20;
    config.images = flags.images.clone().unwrap_or(config.images);
    config.golden = flags.golden.clone().unwrap_or(config.golden);
    config.spares = flags.spares.map_or(config.spares, usize::from);
    config.time_scale = flags.time_scale.get();
    let limits = &mut config.limits;
    limits.max_running = flags.max_running.map_or(limits.max_running, usize::from);
    limits.max_sandboxes = flags.max_sandboxes.unwrap_or(limits.max_sandboxes);
    limits.max_snapshots = flags.max_snapshots.unwrap_or(limits.max_snapshots);
    limits.max_memory_bytes = flags.max_memory_mib.map_or(limits.max_memory_bytes, mib);
    limits.max_disk_bytes = flags.max_disk_mib.map_or(limits.max_disk_bytes, mib);
    if let Some(ms) = flags.idle_suspend_ms {
        limits.idle_suspend = (ms > 0).then(|| Duration::from_millis(ms));
    }

    let descriptors = raise_descriptor_limit();
    let affordable =
        (descriptors.saturating_sub(RESERVED_DESCRIPTORS) / DESCRIPTORS_PER_SANDBOX).max(1);
    if affordable < limits.max_running as u64 {
        log(format_args!(
            "only {affordable} sandboxes will run at once, given a limit of {descriptors} descriptors"
        ));
        limits.max_running = affordable as usize;
    }
    config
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

/// Blocks the signals that end us, here and so in every later thread, and waits for them in one.
fn forward_signals(exit: Sender<Exit>) -> anyhow::Result<()> {
    // SAFETY: the set is initialised before it is used, and all pointers are to it or null.
    let signals = unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&raw mut signals);
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
            libc::sigaddset(&raw mut signals, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const signals, std::ptr::null_mut());
        // A file over the size limit is then an error like any other.
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        signals
    };
    let wait = move || {
        let mut signal = 0;
        // SAFETY: both pointers are to live locals.
        unsafe { libc::sigwait(&raw const signals, &raw mut signal) };
        let _ = exit.send(Exit::Requested);
    };
    Role::Control.spawn("signals", wait).context("cannot start a thread")?;
    Ok(())
}

/// Unlike `eprintln!`, this survives a closed stderr.
fn log(message: std::fmt::Arguments<'_>) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "coppice-vmm: {message}");
}
