//! The monitor: one tenant, served on a Unix socket.

mod api;
mod confinement;
mod flags;
mod json;
mod line_writer;
mod log;
mod terminal;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::Context;
use clap::Parser;
use coppice_vmm::{Dispatcher, KvmReport, NetworkHelper, Role, Tenant};

use api::Api;
use flags::Flags;

// Firecracker's exit codes.
const BAD_CONFIGURATION: u8 = 152;
const BAD_FLAGS: u8 = 153;
const HUNG_UP: u8 = 156;

/// Something that may end the process.
enum Exit {
    Requested,
    HungUp,
    /// The guest of the sandbox `default` has stopped.
    GuestStopped {
        reason: String,
        failed: bool,
    },
}

fn main() -> ExitCode {
    let flags = match Flags::try_parse() {
        Ok(flags) => flags,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { BAD_FLAGS.into() } else { ExitCode::SUCCESS };
        }
    };
    if flags.version {
        // Clients read the first line, and expect nothing else in it.
        let (theirs, ours) = (api::FIRECRACKER_VERSION, env!("CARGO_PKG_VERSION"));
        let text =
            format!("Firecracker v{theirs}\n\nThis is Coppice {ours}, which follows that API.");
        let _ = writeln!(std::io::stdout(), "{text}");
        return ExitCode::SUCCESS;
    }
    if flags.check_kvm {
        let report = KvmReport::of_host();
        let _ = writeln!(std::io::stdout(), "{}", serde_json::json!(report));
        return u8::from(report.error.is_some()).into();
    }
    if let Err(why) = flags.lacking.check() {
        return fail(BAD_FLAGS, why);
    }
    if let Err(why) = flags.log.level() {
        return fail(BAD_CONFIGURATION, why);
    }
    let status = run(&flags);
    terminal::finish();
    status.unwrap_or_else(|error| fail(1, format_args!("{error:#}")))
}

fn fail(code: u8, why: impl std::fmt::Display) -> ExitCode {
    log::fatal(why);
    code.into()
}

fn run(flags: &Flags) -> anyhow::Result<ExitCode> {
    flags.log.apply(&flags.id)?;
    log::info(format_args!("Running Coppice {}", env!("CARGO_PKG_VERSION")));
    let network_helper = if flags.no_network { None } else { start_network_helper() };
    flags.confinement.apply()?;
    let (exit, exits) = mpsc::channel();
    forward_signals(exit.clone())?;
    let mut config = flags.config();
    config.network_helper = network_helper;
    let tools = Dispatcher::new(&config, flags.policy.as_deref(), None)?;
    let tenant = Tenant::new(config)?;
    let api = Api::new(tenant.clone(), tools, flags, exit)?;
    if let Some(path) = &flags.metadata {
        api.read_metadata(path).with_context(|| format!("cannot use the metadata {path:?}"))?;
    }

    let bridge = flags.bridge_sock.as_deref().map(api::Socket::create).transpose()?;
    let socket = (!flags.no_api).then(|| api::Socket::create(&flags.api_sock)).transpose()?;
    // Clients wait in the socket's backlog meanwhile, so that none sees half a machine.
    if let Some(path) = &flags.config_file {
        api.boot_from_file(path).with_context(|| format!("cannot boot from {path:?}"))?;
    }
    if let Some(socket) = &socket {
        socket.serve(api.clone(), api::HTTP)?;
    }
    if let Some(bridge) = &bridge {
        bridge.serve(api.clone(), api::BRIDGE)?;
    }

    let status = wait_for_exit(&tenant, &exits);
    api.flush_metrics();
    // The socket goes last, so that its absence says that the store is complete.
    let kept = tenant.shut_down().context("not everything could be kept");
    drop((bridge, socket));
    kept.map(|()| status)
}

/// A monitor with none does all else, and says why if it is asked for a network.
fn start_network_helper() -> Option<NetworkHelper> {
    // A jail has no /proc to ask, and gives the whole path.
    let named = || std::env::args_os().next().map(PathBuf::from).filter(|path| path.is_absolute());
    let program = std::env::current_exe().ok().or_else(named)?.with_file_name("coppice-net");
    let started = program.exists().then(|| NetworkHelper::start(&program))?;
    started.inspect_err(|error| log::warn(error)).ok()
}

fn wait_for_exit(tenant: &Tenant, exits: &Receiver<Exit>) -> ExitCode {
    for exit in exits {
        match exit {
            Exit::Requested => break,
            Exit::HungUp => return HUNG_UP.into(),
            Exit::GuestStopped { reason, failed } => {
                log::warn(format_args!("{}: {reason}", api::DEFAULT));
                // Firecracker exits with its guest. So do we, unless there is more here than that.
                if tenant.sandboxes().len() <= 1 && tenant.snapshots().is_empty() {
                    // It has ended, so a store is not to bring it back.
                    let _ = tenant.sandbox(api::DEFAULT).and_then(|sandbox| sandbox.delete());
                    return u8::from(failed).into();
                }
            }
        }
    }
    ExitCode::SUCCESS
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
        let _ = exit.send(if signal == libc::SIGHUP { Exit::HungUp } else { Exit::Requested });
    };
    Role::Control.spawn("signals", wait).context("cannot start a thread")?;
    Ok(())
}
