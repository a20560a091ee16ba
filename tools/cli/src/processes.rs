//! `ps` and `kill`.

use anyhow::Result;
use coppice_api::{SignalRequest, routes};
use serde_json::json;

use crate::monitor;
use crate::output::{Output, escape, table};

pub fn list(out: Output, id: &str) -> Result<()> {
    let reply = monitor::connect()?.call(routes::LIST_PROCESSES.at([id]), &())?;
    let rows = reply.processes.iter().map(|process| {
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

pub fn kill(out: Output, id: &str, process: u64, signal: u8) -> Result<()> {
    let target = routes::SIGNAL_PROCESS.at([id, &process.to_string()]);
    monitor::connect()?.call(target, &SignalRequest { signal: Some(signal) })?;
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
