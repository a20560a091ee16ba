//! The `coppice` command: a client of the control socket that starts a monitor when it needs one.

mod args;
mod audit;
mod call;
mod copy;
mod diff;
mod doctor;
mod files;
mod flags;
mod forward;
mod helper;
mod image;
mod input;
mod installation;
mod live;
mod logs;
mod mcp;
mod monitor;
mod moving;
mod network;
mod output;
mod peer;
mod processes;
#[cfg(test)]
mod reference;
mod sandbox;
mod secret;
mod sibling;
mod store;
mod throwaway;
mod tool;
mod tree;
mod up;
mod values;
mod volume;

use std::process::ExitCode;
use std::{env, io};

use anyhow::Result;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use coppice_api::{SandboxQuery, WaitRequest};

use args::{Cli, Command};
use output::{Output, notice, relay};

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
        Command::Run { source, access, call } => return call::run(out, &source, &access, &call),
        Command::Exec { sandbox, background, call, .. } if background.detach => {
            call::detach(out, &sandbox, background, &call)
        }
        Command::Exec { sandbox, atomic, ok_exit_codes, call, .. } => {
            return call::exec(out, &sandbox, atomic, ok_exit_codes, &call);
        }
        Command::Attach { sandbox, process, streams } => {
            return call::attach(out, &sandbox, &process, streams);
        }
        Command::Ps { sandbox } => processes::list(out, &sandbox),
        Command::Kill { sandbox, process, signal } => {
            processes::kill(out, &sandbox, &process, signal)
        }
        Command::Logs { sandbox, process, follow } => logs::run(out, &sandbox, &process, follow),
        Command::Wait { sandbox, port, process, timeout } => {
            processes::wait(out, &sandbox, port, &WaitRequest { timeout_ms: timeout, process })
        }
        Command::Cp { source, destination, choice } => {
            copy::run(out, &source, &destination, choice)
        }
        Command::Files { command } => files::run(out, &command),
        Command::Tool { sandbox, name, fork } => return tool::run(out, &sandbox, &name, fork),
        Command::Verify { sandbox } => return sandbox::verify(out, &sandbox),
        Command::Rm { targets } => return sandbox::remove(out, &targets),
        Command::Up { source, settings, identity, ephemeral } => {
            up::run(out, &source, &settings, &identity, ephemeral)
        }
        Command::Network { sandbox, rules, add } => network::run(out, &sandbox, &rules, add),
        Command::Forward { sandbox, ports, public } => forward::run(out, &sandbox, &ports, public),
        Command::Audit { sandbox, limit } => audit::run(out, sandbox, limit),
        Command::Checkpoint { sandbox, persist, identity } => {
            sandbox::checkpoint(out, &sandbox, persist, &identity)
        }
        Command::Rollback { sandbox, snapshot } => sandbox::rollback(out, &sandbox, snapshot),
        Command::Fork { sandbox, count, suspended, identity } => {
            sandbox::fork(out, &sandbox, count, suspended, &identity)
        }
        Command::Adopt { sandbox, fork } => sandbox::adopt(out, &sandbox, fork),
        Command::Update(update) => sandbox::update(out, update),
        Command::Suspend { sandbox } => sandbox::suspend(out, &sandbox),
        Command::Image { command } => image::run(out, command),
        Command::Volume { command } => volume::run(out, command),
        Command::Secret { command } => secret::run(out, command),
        Command::Ls { labels } => sandbox::list(out, &SandboxQuery { labels }),
        Command::Tree => tree::run(out),
        Command::Diff(diff) => diff::run(out, diff),
        Command::Export { departure, file } => moving::export(out, &departure, &file),
        Command::Import { file, arrival } => moving::import(out, &file, &arrival),
        Command::Push { departure, remote } => moving::push(out, &departure, &remote),
        Command::Pull { remote, arrival } => moving::pull(out, &remote, &arrival),
        Command::Mcp { sandbox, folder, source, settings } => {
            mcp::run(sandbox, folder, source, &settings)
        }
        Command::Df => store::usage(out),
        Command::Check => return store::check(out),
        Command::Backup { folder } => store::back_up(out, &folder),
        Command::Serve { flags } => monitor::serve(out, &flags),
        Command::Gateway { arguments } => {
            sibling::run(out, "coppice-gateway", "gateway", &arguments)
        }
        Command::Key { arguments } => sibling::run(out, "coppice-gateway", "key", &arguments),
        Command::Node { arguments } => sibling::run(out, "coppice-fleet", "node", &arguments),
        Command::Down => monitor::down(out),
        Command::Completions { shell } => completions(shell),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn completions(shell: Shell) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "coppice", &mut script);
    relay(io::stdout(), &script)
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
