//! The command line. These doc comments are the help text.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use coppice_client::folders;
use coppice_gateway::{Config, listener};

use crate::{admin, cluster, node, router};

#[derive(Parser)]
#[command(name = "coppice", bin_name = "coppice", version)]
struct Cli {
    #[command(subcommand)]
    command: Top,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Top {
    /// List and drain the nodes of a fleet, in the cluster and the namespace that kubectl would use
    Node {
        #[command(flatten)]
        fleet: cluster::Flags,
        #[command(subcommand)]
        command: Box<Command>,
    },
}

#[derive(Subcommand)]
enum Command {
    /// List the nodes, with what each has
    Ls,
    /// Move all that a node has to the others, and give it nothing new
    Drain {
        /// The node's pod
        name: String,
    },
    /// Let a drained node take sandboxes again
    Uncordon {
        /// The node's pod
        name: String,
    },
    /// Be a node. The chart runs this
    Serve(node::Flags),
    /// Be a gateway to the nodes. The chart runs this
    Gateway {
        #[command(flatten)]
        router: router::Flags,
        #[command(flatten)]
        listener: listener::Flags,
    },
}

/// Carries out the process's command line.
pub fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()) else { return ExitCode::SUCCESS };
    eprintln!("coppice: {error:#}");
    ExitCode::FAILURE
}

fn run(Cli { command: Top::Node { fleet, command }, json }: Cli) -> Result<()> {
    match *command {
        Command::Ls => block_on(admin::list(&fleet, json)),
        Command::Drain { name } => block_on(admin::drain(&fleet, &name, json)),
        Command::Uncordon { name } => block_on(admin::uncordon(&fleet, &name)),
        Command::Serve(flags) => {
            listener::log_to_stderr();
            listener::raise_descriptor_limit();
            block_on(node::run(&fleet, flags))
        }
        Command::Gateway { router, listener } => {
            let home = folders::home()?;
            let start = async |_: &Config| router::start(&fleet, router, &home).await;
            listener::run(&home, listener, json, start)
        }
    }
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(work);
    // A thread may be waiting for a registry.
    runtime.shutdown_background();
    outcome
}
