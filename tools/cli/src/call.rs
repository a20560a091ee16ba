//! `exec` and `run`.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_client::{Client, Event, Stream};
use serde_json::{Value, json};

use crate::args::{Call, Network, Source};
use crate::input::Stdin;
use crate::output::{Output, notice, set_bytes};
use crate::throwaway::Throwaways;
use crate::{live, monitor, sandbox};

/// The monitor's own limit on the output of a call that does not stream.
const ENDLESS_OUTPUT: u64 = 256 << 20;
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
    let mut body = body(command);
    body["atomic"] = json!(atomic);
    let stdin = command.streams.stdin.then(Stdin::read_ahead).transpose()?;
    // An atomic call has its sandbox to itself, so another call there that feeds it has to be first.
    if let Some(stdin) = stdin.as_ref().filter(|_| atomic && !io::stdin().is_terminal()) {
        stdin.give_head_start();
    }
    make(out, monitor::connect()?, (id, "exec"), body, (stdin, command.streams.tty))
}

pub fn detach(out: Output, id: &str, command: &Call) -> Result<()> {
    let reply = sandbox::act(&mut monitor::connect()?, id, "processes", &body(command))?;
    out.result(&reply, [&reply["id"]])
}

pub fn run(out: Output, source: &Source, network: &Network, command: &Call) -> Result<ExitCode> {
    let mut fields = json!({"labels": {"coppice": "run"}});
    source.add_to(&mut fields);
    network.add_to(&mut fields)?;
    let client = sandbox::monitor_for(source)?;
    let mut throwaways = Throwaways::new(&client)?;
    let id = throwaways.create(fields)?;
    let stdin = command.streams.stdin.then(Stdin::read_ahead).transpose()?;
    make(out, client, (&id, "exec"), body(command), (stdin, command.streams.tty))
}

/// Posts to a sandbox's action that answers as a call does. It streams, unless the result is JSON
/// and there is no input.
pub fn make(
    out: Output,
    mut client: Client,
    (id, action): (&str, &str),
    mut body: Value,
    (stdin, tty): (Option<Stdin>, bool),
) -> Result<ExitCode> {
    let route = format!("{}/{action}", sandbox::route(id));
    let Ended { stdout, stderr, mut reply } = match stdin {
        stdin if !out.json => {
            return report(&live::join(client.stream(&route, &body)?, stdin, tty)?);
        }
        None => collect(&mut client, (id, action), body, None)?,
        Some(stdin) => {
            if body["limits"].get("output_bytes").is_some_and(Value::is_null) {
                body["limits"]["output_bytes"] = json!(ENDLESS_OUTPUT);
            }
            let call = client.stream(&route, &body)?;
            stdin.feed(call.input())?;
            gather(call)?
        }
    };
    set_bytes(&mut reply, "stdout", &stdout);
    set_bytes(&mut reply, "stderr", &stderr);
    out.quiet_result(&reply)?;
    report(&reply)
}

/// Keeps as much of a streaming call's output as a plain reply would have.
fn gather(mut call: Stream) -> Result<Ended> {
    const KEPT: usize = 8 << 20;
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let mut truncated = false;
    loop {
        let (kept, bytes) = match call.receive()? {
            Event::Stdout(bytes) => (&mut stdout, bytes),
            Event::Stderr(bytes) => (&mut stderr, bytes),
            Event::End(mut reply) => {
                reply["truncated"] = json!(truncated || reply["truncated"] == true);
                return Ok(Ended { stdout, stderr, reply });
            }
        };
        let room = KEPT - kept.len();
        truncated |= bytes.len() > room;
        kept.extend(bytes.into_iter().take(room));
    }
}

fn body(command: &Call) -> Value {
    let mut body = command.body();
    body["interactive"] = json!(command.streams.stdin);
    if command.streams.tty {
        let (rows, cols) = live::size().unzip();
        body["tty"] = json!({"rows": rows, "cols": cols});
        if body["env"]["TERM"].is_null() {
            body["env"]["TERM"] = json!(std::env::var("TERM").ok());
        }
    }
    body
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
