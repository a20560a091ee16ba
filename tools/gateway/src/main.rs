//! `coppice gateway` and `coppice key`.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use coppice_gateway::{Config, Jailing, Keys, LocalMonitors, key_commands, listener};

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
        Command::Key(command) => key_commands::run(&Keys::of(&home), command, cli.json),
        Command::Gateway(flags) => {
            let monitors = async |config: &Config| {
                let flags = config.allowance(coppice_gateway::DEFAULT_TENANT).monitor_flags();
                LocalMonitors::start(&home, &flags, Jailing::WherePossible)
            };
            listener::run(&home, flags, cli.json, monitors)
        }
    }
}
