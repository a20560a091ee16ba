//! What E2B's clients expect inside a sandbox: its process, file and code routes.
//!
//! The gateway starts it in the sandboxes that those clients make, and passes their requests on. All
//! of its state is in the guest, so a snapshot, a fork or a rollback takes that along.

mod body;
mod code;
mod daemon;
mod entry;
mod environment;
mod error;
mod filesystem;
mod metrics;
mod pipe;
mod process;
mod rpc;
mod server;
mod transfer;
mod user;
mod watch;

use std::process::ExitCode;

fn main() -> ExitCode {
    let outcome = match std::env::args().nth(1).as_deref() {
        Some("start") => daemon::start(),
        Some("serve") => daemon::serve(),
        _ => Err(anyhow::anyhow!("the commands are `start` and `serve`")),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("coppice-envd: {error:#}");
    ExitCode::FAILURE
}
