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
mod template;
mod transfer;
mod user;
mod volume;
mod watch;

use std::io;
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use serde_json::json;

fn main() -> ExitCode {
    let outcome = match std::env::args().nth(1).as_deref() {
        Some("start") => daemon::start(),
        Some("serve") => daemon::serve(),
        Some("describe") => describe(),
        Some("prepare") => daemon::allow_sudo().context("cannot set up sudo"),
        Some("define") => template::define(),
        _ => Err(anyhow!("the commands are `start`, `serve`, `describe`, `prepare` and `define`")),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("coppice-envd: {error:#}");
    ExitCode::FAILURE
}

/// Prints what a template that is built on this sandbox inherits.
fn describe() -> anyhow::Result<()> {
    let template = template::read()?;
    let account = user::User::named(None).map_err(|error| anyhow!(error.message))?.0;
    let as_text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let image_env = std::env::vars_os().map(|(name, value)| (as_text(name), as_text(value)));
    let description = json!({
        "user": template.user.unwrap_or(account.name),
        "home": account.home,
        "cwd": template.cwd,
        "start": template.start,
        "ready": template.ready,
        "env": environment::read()?,
        "image_env": image_env.collect::<environment::Variables>(),
    });
    Ok(serde_json::to_writer(io::stdout().lock(), &description)?)
}
