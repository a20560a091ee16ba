//! `exec` and `run`.

use std::io::{self, Read};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_client::Client;
use serde_json::{Value, json};

use crate::args::{Call, Source};
use crate::output::{Output, notice, relay, set_bytes};
use crate::throwaway::Throwaways;
use crate::{monitor, sandbox};

/// What fits in the monitor's 32 MiB request, after base64 and beside the arguments.
const MAX_INPUT_MIB: usize = 20;

/// A call that has ended.
pub struct Ended {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub reply: Value,
}

/// Makes a call whose input and output are any bytes.
pub fn call(client: &mut Client, id: &str, mut body: Value, input: Option<&[u8]>) -> Result<Ended> {
    body["encoding"] = json!("base64");
    body["stdin"] = json!(input.map(|bytes| BASE64_STANDARD.encode(bytes)));
    let reply = sandbox::act(client, id, "exec", &body)?;
    let stream = |name| {
        let decoded = BASE64_STANDARD.decode(sandbox::field(&reply, name)?);
        decoded.with_context(|| format!("the monitor's {name} is not base64"))
    };
    Ok(Ended { stdout: stream("stdout")?, stderr: stream("stderr")?, reply })
}

pub fn exec(out: Output, id: &str, atomic: bool, command: &Call) -> Result<ExitCode> {
    let mut client = monitor::connect()?;
    let mut body = command.body();
    body["atomic"] = json!(atomic);
    report(out, call(&mut client, id, body, input(command)?.as_deref())?)
}

pub fn run(out: Output, source: &Source, command: &Call) -> Result<ExitCode> {
    let mut client = sandbox::monitor_for(source)?;
    let input = input(command)?;
    let mut body = json!({"labels": {"coppice": "run"}});
    source.add_to(&mut body);
    let throwaways = Throwaways::new(&client)?;
    let id = throwaways.create(&mut client, &body)?;
    let ended = call(&mut client, &id, command.body(), input.as_deref())?;
    drop(throwaways);
    report(out, ended)
}

fn input(command: &Call) -> Result<Option<Vec<u8>>> {
    if !command.stdin {
        return Ok(None);
    }
    let (limit, mut bytes) = (MAX_INPUT_MIB << 20, Vec::new());
    io::stdin().take(limit as u64 + 1).read_to_end(&mut bytes).context("cannot read stdin")?;
    ensure!(bytes.len() <= limit, "stdin is over the {MAX_INPUT_MIB} MiB that one call takes");
    Ok(Some(bytes))
}

fn report(out: Output, Ended { stdout, stderr, mut reply }: Ended) -> Result<ExitCode> {
    if out.json {
        set_bytes(&mut reply, "stdout", &stdout);
        set_bytes(&mut reply, "stderr", &stderr);
        out.quiet_result(&reply)?;
    } else {
        relay(io::stdout(), &stdout)?;
        relay(io::stderr(), &stderr)?;
    }
    for (flag, meaning) in [
        ("truncated", "the output was truncated: the rest of it is lost"),
        ("timed_out", "the command timed out, and was killed"),
        ("out_of_memory", "the sandbox ran out of memory, and a process was killed"),
    ] {
        if reply[flag] == true {
            notice(meaning);
        }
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
