//! `coppice image`: the images that sandboxes start from.

use anyhow::Result;
use clap::Subcommand;

use crate::monitor;
use crate::output::Output;

#[derive(Subcommand)]
pub enum Command {
    /// List the images
    Ls,
}

pub fn run(out: Output, command: Command) -> Result<()> {
    match command {
        Command::Ls => out.quiet_result(&monitor::connect_or_start(None)?.get("/v1/images")?),
    }
}
