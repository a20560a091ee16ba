//! `exec` and `run`.

use std::io::{self, IsTerminal, Read};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_client::Client;
use serde_json::{Value, json};

use crate::args::{Call, Network, Source, Streams};
use crate::output::{Output, notice, set_bytes};
use crate::throwaway::Throwaways;
use crate::{live, monitor, sandbox};

/// What fits in the monitor's 32 MiB request, after base64 and beside the arguments.
const MAX_INPUT_MIB: usize = 20;

/// A call that has ended.
pub struct Ended {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub reply: Value,
}

/// Makes a call whose input and output are any bytes.
pub fn call(client: &mut Client, id: &str, body: Value, input: Option<&[u8]>) -> Result<Ended> {
    collect(client, (id, "exec"), body, input)
}

fn collect(
    client: &mut Client,
    (id, action): (&str, &str),
    mut body: Value,
    input: Option<&[u8]>,
) -> Result<Ended> {
    body["encoding"] = json!("base64");
    body["stdin"] = json!(input.map(|bytes| BASE64_STANDARD.encode(bytes)));
    let reply = sandbox::act(client, id, action, &body)?;
    let stream = |name| {
        let decoded = BASE64_STANDARD.decode(sandbox::field(&reply, name)?);
        decoded.with_context(|| format!("the monitor's {name} is not base64"))
    };
    Ok(Ended { stdout: stream("stdout")?, stderr: stream("stderr")?, reply })
}

pub fn exec(out: Output, id: &str, atomic: bool, command: &Call) -> Result<ExitCode> {
    let mut body = body(command, !out.json);
    body["atomic"] = json!(atomic);
    let mut streams = command.streams;
    // An atomic call has its sandbox to itself, so it must not wait for input from another call there.
    if atomic && streams.stdin && !streams.tty && !out.json && !io::stdin().is_terminal() {
        (body["interactive"], streams.stdin) = (json!(false), false);
        body["encoding"] = json!("base64");
        body["stdin"] = json!(BASE64_STANDARD.encode(read_input()?));
    }
    make(out, monitor::connect()?, (id, "exec"), body, streams)
}

pub fn detach(out: Output, id: &str, command: &Call) -> Result<()> {
    let reply = sandbox::act(&mut monitor::connect()?, id, "processes", &body(command, true))?;
    out.result(&reply, [&reply["id"]])
}

pub fn run(out: Output, source: &Source, network: &Network, command: &Call) -> Result<ExitCode> {
    let mut fields = json!({"labels": {"coppice": "run"}});
    source.add_to(&mut fields);
    network.add_to(&mut fields)?;
    let client = sandbox::monitor_for(source)?;
    let mut throwaways = Throwaways::new(&client)?;
    let id = throwaways.create(fields)?;
    make(out, client, (&id, "exec"), body(command, !out.json), command.streams)
}

/// Posts to a sandbox's action that answers as a call does. It streams, unless the result is JSON.
pub fn make(
    out: Output,
    mut client: Client,
    (id, action): (&str, &str),
    body: Value,
    streams: Streams,
) -> Result<ExitCode> {
    if out.json {
        let input = streams.stdin.then(read_input).transpose()?;
        let Ended { stdout, stderr, mut reply } =
            collect(&mut client, (id, action), body, input.as_deref())?;
        set_bytes(&mut reply, "stdout", &stdout);
        set_bytes(&mut reply, "stderr", &stderr);
        out.quiet_result(&reply)?;
        return report(&reply);
    }
    let call = client.stream(&format!("{}/{action}", sandbox::route(id)), &body)?;
    report(&live::join(call, streams)?)
}

fn body(command: &Call, live: bool) -> Value {
    let mut body = command.body();
    body["interactive"] = json!(live && command.streams.stdin);
    if command.streams.tty {
        let (rows, cols) = live::size().unzip();
        body["tty"] = json!({"rows": rows, "cols": cols});
        if body["env"]["TERM"].is_null() {
            body["env"]["TERM"] = json!(std::env::var("TERM").ok());
        }
    }
    body
}

fn read_input() -> Result<Vec<u8>> {
    let (limit, mut bytes) = (MAX_INPUT_MIB << 20, Vec::new());
    io::stdin().take(limit as u64 + 1).read_to_end(&mut bytes).context("cannot read stdin")?;
    ensure!(
        bytes.len() <= limit,
        "stdin is over the {MAX_INPUT_MIB} MiB that --json and --atomic take"
    );
    Ok(bytes)
}

fn report(reply: &Value) -> Result<ExitCode> {
    for (flag, meaning) in [
        ("truncated", "the output was truncated: some of it is lost"),
        ("timed_out", "the command timed out, and was killed"),
        ("out_of_memory", "the command ran out of memory, and was killed"),
    ] {
        if reply[flag] == true {
            notice(meaning);
        }
    }
    match reply["exceeded"].as_str() {
        Some("processes") => notice("the command started too many processes, and was killed"),
        Some("output") => notice("the command wrote too much output, and was killed"),
        Some("disk") => notice("the sandbox's disk is full"),
        _ => {}
    }
    if let Some(cause) = reply["guest_failure"].as_str() {
        notice(format_args!("the guest failed: {cause}"));
    }
    if reply["rolled_back"] == true {
        notice(format_args!("rolled back ({} pages moved)", reply["pages"]));
    }
    let status = reply["exit_code"].as_i64().context("the monitor's reply has no exit_code")?;
    Ok(u8::try_from(status).unwrap_or(u8::MAX).into())
}
