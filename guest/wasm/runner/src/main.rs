//! Runs tools inside a guest: Wasm ones in a warm Wasmtime, and programs behind walls.
//!
//! `docs/tools.md` says what a tool sees. The monitor's dispatcher is the only client.

mod call;
mod confine;
mod engine;
mod filter;
mod host;
mod leash;
mod program;
mod server;
mod state;
mod watch;

use std::process::ExitCode;

use wasmtime::error::Context;
use wasmtime::{Result, format_err};

const USAGE: &str = "\
usage: coppice-wasm precompile [--fuel] IN.wasm OUT.cwasm
           compiles a module or component for any x86-64 guest that has this same runner
       coppice-wasm serve
           answers calls on the listening socket that is its stdin
       coppice-wasm confine [--read FOLDER | --write FOLDER | --network | --halt]... -- PROGRAM [ARG...]
           runs a program that can reach only these, and reports or halts it if it tries more";

/// What a shell answers when it cannot run a program.
const CANNOT_RUN: u8 = 126;

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let args: Option<Vec<_>> = args.iter().map(|arg| arg.to_str()).collect();
    let result = match args.as_deref() {
        Some(["serve"]) => server::serve(),
        Some(["precompile", "--fuel", from, to]) => precompile(from, to, true),
        Some(["precompile", from, to]) => precompile(from, to, false),
        Some(["confine", rest @ ..]) => confine::run(rest).map(|code| std::process::exit(code)),
        Some(_) => {
            eprintln!("{USAGE}");
            return 2.into();
        }
        None => Err(format_err!("an argument is not UTF-8")),
    };
    result.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("coppice-wasm: {error:#}");
        CANNOT_RUN.into()
    })
}

fn precompile(from: &str, to: &str, fuel: bool) -> Result<()> {
    wasmtime::ensure!(program::is_precompiled(to), "{to:?} must end in .cwasm");
    let native = program::read(from)
        .and_then(|wasm| program::compile(&engine::portable(fuel)?, &wasm))
        .with_context(|| format!("cannot compile {from:?}"))?;
    std::fs::write(to, native).with_context(|| format!("cannot write {to:?}"))
}
