//! `ps`, `attach` and `kill`.

use std::process::ExitCode;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use crate::args::Streams;
use crate::input::Stdin;
use crate::output::{Output, escape, table};
use crate::{call, monitor, sandbox};

#[derive(Deserialize)]
struct Process {
    id: u64,
    command: String,
    running: bool,
    exit_code: Option<i32>,
}

pub fn list(out: Output, id: &str) -> Result<()> {
    let reply = monitor::connect()?.get(&format!("{}/processes", sandbox::route(id)))?;
    let rows = sandbox::parse::<Process>(&reply["processes"])?.into_iter().map(|process| {
        let state = match (process.exit_code, process.running) {
            (None, _) => "running".into(),
            (Some(code), true) => format!("exited {code}, children running"),
            (Some(code), false) => format!("exited {code}"),
        };
        [process.id.to_string(), state, escape(process.command.as_bytes())]
    });
    let rows: Vec<_> =
        [["ID", "STATE", "COMMAND"].map(String::from)].into_iter().chain(rows).collect();
    out.result(&reply, table(&rows))
}

pub fn attach(out: Output, id: &str, process: u64, streams: Streams) -> Result<ExitCode> {
    let stdin = streams.stdin.then(Stdin::read_ahead).transpose()?;
    let action = format!("processes/{process}/attach");
    call::make(out, monitor::connect()?, (id, &action), json!({}), (stdin, streams.tty))
}

pub fn kill(out: Output, id: &str, process: u64, signal: u8) -> Result<()> {
    let action = format!("processes/{process}/signal");
    sandbox::act(&mut monitor::connect()?, id, &action, &json!({"signal": signal}))?;
    out.quiet_result(&json!({"process": process, "signal": signal}))
}

/// A signal's number, or its name with or without `SIG`.
pub fn signal(text: &str) -> Result<u8, String> {
    let upper = text.to_ascii_uppercase();
    let name = format!("SIG{}", upper.trim_start_matches("SIG"));
    let named = |&number: &u8| signal_hook::low_level::signal_name(number.into()) == Some(&name);
    let number = text.parse().ok().or_else(|| (1..32).find(named));
    number.ok_or_else(|| "expected a signal, such as TERM or 9".into())
}
