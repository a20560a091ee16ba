//! The `coppice` command: a client of the control socket that starts a monitor when it needs one.

mod args;
mod call;
mod checkout;
mod copy;
mod diff;
mod doctor;
mod image;
mod live;
mod monitor;
mod moving;
mod output;
mod processes;
mod sandbox;
mod throwaway;
mod tool;
mod tree;
mod values;

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use args::{Cli, Command};
use output::{Output, notice};

/// How `exec`, `run` and `attach` report a failure of ours, as `env` and `timeout` do. Every lower status
/// is left to the user's command.
const CALL_FAILED: u8 = 125;

fn main() -> ExitCode {
    let command = env::args_os().skip(1).find(|word| word != "--json");
    let is_call = command
        .is_some_and(|word| ["exec", "run", "attach", "tool"].iter().any(|call| word == *call));
    let failure = |status| ExitCode::from(if is_call { CALL_FAILED } else { status });
    match Cli::try_parse() {
        Ok(cli) => run(cli).unwrap_or_else(|error| {
            notice(format_args!("{error:#}"));
            failure(1)
        }),
        Err(usage) => {
            // Help for a reader who has gone away is no failure.
            let _ = usage.print();
            if usage.use_stderr() { failure(2) } else { ExitCode::SUCCESS }
        }
    }
}

fn run(cli: Cli) -> Result<ExitCode> {
    let out = Output { json: cli.json };
    match cli.command {
        Command::Doctor => return doctor::run(out),
        Command::Run { source, call } => return call::run(out, &source, &call),
        Command::Exec { sandbox, detach: true, call, .. } => call::detach(out, &sandbox, &call),
        Command::Exec { sandbox, atomic, call, .. } => {
            return call::exec(out, &sandbox, atomic, &call);
        }
        Command::Attach { sandbox, process, streams } => {
            return processes::attach(out, &sandbox, process, streams);
        }
        Command::Ps { sandbox } => processes::list(out, &sandbox),
        Command::Kill { sandbox, process, signal } => {
            processes::kill(out, &sandbox, process, signal)
        }
        Command::Cp { source, destination } => copy::run(out, &source, &destination),
        Command::Tool { sandbox, name, fork } => return tool::run(out, &sandbox, &name, fork),
        Command::Verify { sandbox } => return sandbox::verify(out, &sandbox),
        Command::Rm { targets } => return sandbox::remove(out, &targets),
        Command::Up { source, identity } => sandbox::up(out, &source, &identity),
        Command::Checkpoint { sandbox, persist, identity } => {
            sandbox::checkpoint(out, &sandbox, persist, &identity)
        }
        Command::Rollback { sandbox, snapshot } => sandbox::rollback(out, &sandbox, snapshot),
        Command::Fork { sandbox, count, suspended, identity } => {
            sandbox::fork(out, &sandbox, count, suspended, &identity)
        }
        Command::Suspend { sandbox } => sandbox::suspend(out, &sandbox),
        Command::Image { command } => image::run(out, command),
        Command::Ls => sandbox::list(out),
        Command::Tree => tree::run(out),
        Command::Diff { from, to } => diff::run(out, &from, &to),
        Command::Export { departure, file } => moving::export(out, &departure, &file),
        Command::Import { file, arrival } => moving::import(out, &file, &arrival),
        Command::Push { departure, remote } => moving::push(out, &departure, &remote),
        Command::Pull { remote, arrival } => moving::pull(out, &remote, &arrival),
        Command::Down => monitor::down(out),
    }?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
