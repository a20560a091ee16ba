//! The gateway: it maps a key to a tenant, and offers the safe operations of that tenant's monitor.
//!
//! ```text
//!   listener ─► connection ─► router ─┬─ v1 ──────────┐
//!                                     ├─ mcp ─────────┤
//!                                     ├─ e2b ─────────┼─► tenant ─► monitor
//!                                     └─ ports ─► guest ┘
//! ```
//!
//! Its only state is the files of its keys, and the builds of templates that are under way, with their
//! uploads. Whatever it knows of a sandbox or a template is in that one's labels.

mod address;
mod body;
mod builds;
mod config;
mod connection;
mod e2b;
mod gateway;
mod guest;
mod key_commands;
mod keys;
mod labels;
mod launch;
mod lease;
mod listener;
mod mcp;
mod metrics;
mod monitor;
mod ports;
mod proxy;
mod router;
mod tenant;
mod uploads;
mod v1;
mod visit;
mod volume_locks;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(name = "coppice", bin_name = "coppice", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Serve sandboxes over the network, to Coppice's clients and to E2B's
    Gateway(listener::Flags),
    /// Create, list and revoke the gateway's keys
    #[command(subcommand)]
    Key(key_commands::Command),
}

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()) else { return ExitCode::SUCCESS };
    eprintln!("coppice: {error:#}");
    ExitCode::FAILURE
}

fn run(cli: Cli) -> Result<()> {
    let home = coppice_client::folders::home()?;
    match cli.command {
        Command::Key(command) => key_commands::run(&keys::Keys::of(&home), command, cli.json),
        Command::Gateway(flags) => listener::run(&home, flags, cli.json),
    }
}
