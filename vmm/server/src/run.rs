//! From the command line to the exit status.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use anyhow::Context;
use clap::Parser;
use coppice_vmm::{Dispatcher, KvmReport, NetworkHelper, Spawner, Tenant};

use crate::api::{Bridge, ControlSocket, FIRECRACKER_VERSION, Firecracker, V1};
use crate::connections::Connections;
use crate::exit::{Exit, forward_signals};
use crate::flags::Flags;
use crate::hangups::Hangups;
use crate::socket::Socket;
use crate::suppliers::Suppliers;
use crate::{DEFAULT, log, terminal};

// Firecracker's exit codes.
const BAD_CONFIGURATION: u8 = 152;
const BAD_FLAGS: u8 = 153;
const HUNG_UP: u8 = 156;

/// Runs the monitor until it is told to end.
pub fn main() -> ExitCode {
    Spawner::run_if_asked();
    log::install();
    let flags = match Flags::try_parse() {
        Ok(flags) => flags,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { BAD_FLAGS.into() } else { ExitCode::SUCCESS };
        }
    };
    if flags.version {
        // Clients read the first line, and expect nothing else in it.
        let theirs = FIRECRACKER_VERSION;
        let ours = env!("CARGO_PKG_VERSION");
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
    status.unwrap_or_else(|error| fail(1, log::describe(&error)))
}

fn fail(code: u8, why: impl std::fmt::Display) -> ExitCode {
    log::fatal(why);
    code.into()
}

fn run(flags: &Flags) -> anyhow::Result<ExitCode> {
    flags.log.apply(&flags.id)?;
    tracing::info!("Running Coppice {}", env!("CARGO_PKG_VERSION"));
    let (spawner, network_helper) = start_processes(flags)?;
    flags.confinement.apply()?;
    let (exit, exits) = mpsc::channel();
    forward_signals(exit.clone())?;
    let mut config = flags.config();
    config.network_helper = network_helper;
    config.workers = spawner.filter(|_| !flags.no_workers);
    let suppliers = Arc::new(Suppliers::default());
    if config.node.is_some() {
        config.supplier = Some(suppliers.clone());
    }
    let tools = Dispatcher::new(&config, flags.policy.as_deref(), None)?;
    let tenant = Tenant::new(config)?;
    let firecracker = Firecracker::new(tenant.clone(), flags, exit.clone())?;
    if let Some(path) = &flags.metadata {
        firecracker
            .read_metadata(path)
            .with_context(|| format!("cannot use the metadata {path:?}"))?;
    }

    let bridge = flags.bridge_sock.as_deref().map(Socket::create).transpose()?;
    let socket = (!flags.no_api).then(|| Socket::create(&flags.api_sock)).transpose()?;
    // Clients wait in the socket's backlog meanwhile, so that none sees half a machine.
    if let Some(path) = &flags.config_file {
        firecracker.boot_from_file(path).with_context(|| format!("cannot boot from {path:?}"))?;
    }
    let connections = Arc::new(Connections::within_limits());
    let hangups = Hangups::start().context("cannot watch for clients that hang up")?;
    if let Some(socket) = &socket {
        let v1 = V1 { tenant: tenant.clone(), tools, hangups: hangups.clone(), suppliers };
        socket.serve(
            connections.clone(),
            ControlSocket { v1, firecracker: firecracker.clone(), exit },
        )?;
    }
    if let Some(bridge) = &bridge {
        let sandbox = flags.bridge_sandbox.clone();
        bridge.serve(connections, Bridge { tenant: tenant.clone(), sandbox, hangups })?;
    }

    let status = wait_for_exit(&tenant, &exits);
    firecracker.flush_metrics();
    // The socket goes last, so that its absence says that the store is complete.
    let kept = tenant.shut_down().context("not everything could be kept");
    drop((bridge, socket));
    kept.map(|()| status)
}

/// A monitor with no network helper does all else, and says why if it is asked for a network.
fn start_processes(flags: &Flags) -> anyhow::Result<(Option<Spawner>, Option<NetworkHelper>)> {
    if flags.no_workers && flags.no_network {
        return Ok((None, None));
    }
    let proxy = flags.proxy.as_deref().filter(|url| !url.is_empty());
    let proxy = proxy.map(|url| coppice_vmm::Proxy::new(url, &flags.no_proxy)).transpose()?;
    // A jail has no /proc to ask, and gives the whole path.
    let named = || std::env::args_os().next().map(PathBuf::from).filter(|path| path.is_absolute());
    let program = std::env::current_exe().ok().or_else(named).context(
        "cannot find this program's file, to start workers: run it by its whole path, or give \
         --no-workers and --no-network",
    )?;
    let helper = Some(program.with_file_name("coppice-net"));
    let helper = helper.filter(|helper| !flags.no_network && helper.exists());
    let spawner = Spawner::start(&program, helper.as_deref(), !flags.confinement.no_seccomp)?;
    let start = |path: PathBuf| {
        NetworkHelper::start(&path).inspect_err(|error| tracing::warn!("{error}")).ok()
    };
    let helper =
        helper.and_then(start).map(|helper| helper.restarted_by(spawner.clone()).through(proxy));
    Ok((Some(spawner), helper))
}

fn wait_for_exit(tenant: &Tenant, exits: &Receiver<Exit>) -> ExitCode {
    for exit in exits {
        match exit {
            Exit::Requested => break,
            Exit::HungUp => return HUNG_UP.into(),
            Exit::GuestStopped { reason, failed } => {
                tracing::warn!("{}: {reason}", DEFAULT);
                // Firecracker exits with its guest. So do we, unless there is more here than that.
                if tenant.sandboxes().len() <= 1 && tenant.snapshots().is_empty() {
                    // It has ended, so a store is not to bring it back.
                    let _ = tenant.sandbox(DEFAULT).and_then(|sandbox| sandbox.delete());
                    return u8::from(failed).into();
                }
            }
        }
    }
    ExitCode::SUCCESS
}
