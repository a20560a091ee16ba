//! `ps`, `kill` and `wait`.

use anyhow::Result;
use coppice_api::{SignalRequest, WaitRequest, routes};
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
        let name = process.name.as_ref().map_or("-".into(), |name| escape(name.as_bytes()));
        [process.id.to_string(), name, state, escape(process.command.as_bytes())]
    });
    let rows: Vec<_> =
        [["ID", "NAME", "STATE", "COMMAND"].map(String::from)].into_iter().chain(rows).collect();
    out.result(&reply, table(&rows))
}

pub fn kill(out: Output, id: &str, process: &str, signal: u8) -> Result<()> {
    let target = routes::SIGNAL_PROCESS.at([id, process]);
    monitor::connect()?.call(target, &SignalRequest { signal: Some(signal) })?;
    let process = process.parse::<u64>().map_or(json!(process), |id| json!(id));
    out.quiet_result(&json!({"process": process, "signal": signal}))
}

pub fn wait(out: Output, id: &str, port: u16, request: &WaitRequest) -> Result<()> {
    monitor::connect()?.call(routes::WAIT_FOR_PORT.at([id, &port.to_string()]), request)?;
    out.quiet_result(&json!({"port": port}))
}

/// A signal's number, or its name with or without `SIG`.
pub fn signal(text: &str) -> Result<u8, String> {
    let upper = text.to_ascii_uppercase();
    let name = format!("SIG{}", upper.trim_start_matches("SIG"));
    let named = |&number: &u8| signal_hook::low_level::signal_name(number.into()) == Some(&name);
    let number = text.parse().ok().or_else(|| (1..32).find(named));
    number.ok_or_else(|| "expected a signal, such as TERM or 9".into())
}
