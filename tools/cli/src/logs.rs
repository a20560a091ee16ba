//! `logs`.

use std::io::{self, Write};

use anyhow::Result;
use coppice_api::{AttachRequest, Encoding, ErrorKind, Logs, LogsQuery, routes};
use coppice_client::{Client, Error, Event};

use crate::call::decode;
use crate::monitor;
use crate::output::{Output, notice, relay};

const UNDONE: &[u8] = b"[undone] ";

pub fn run(out: Output, sandbox: &str, process: &str, follow: bool) -> Result<()> {
    let mut client = monitor::connect()?;
    let mut read = |encoding| {
        let query = LogsQuery { encoding };
        client.call(routes::READ_LOGS.at([sandbox, process]).with_query(&query), &())
    };
    if out.json {
        anyhow::ensure!(!follow, "--follow prints the output as it is, and has no JSON form");
        return out.quiet_result(&read(Encoding::Utf8)?);
    }
    let mut logs = read(Encoding::Base64)?;
    print(&logs)?;
    while let Some(process) = logs.process.as_ref().filter(|_| follow) {
        match follow_on(monitor::connect()?, sandbox, process.id, &logs) {
            Err(error) if error.downcast_ref().is_some_and(is_rollback) => {}
            ended => return ended,
        }
        notice("the sandbox was rolled back");
        logs = match read(Encoding::Base64) {
            Err(error) if error.is(ErrorKind::NotFound) => break,
            logs => logs?,
        };
    }
    Ok(())
}

fn is_rollback(error: &Error) -> bool {
    error.is(ErrorKind::InterruptedByRollback)
}

fn print(logs: &Logs) -> Result<()> {
    if logs.truncated {
        notice("the start of the output is no longer kept");
    }
    print_stream(io::stdout(), &decode(&logs.stdout)?, &decode(&logs.undone_stdout)?)?;
    print_stream(io::stderr(), &decode(&logs.stderr)?, &decode(&logs.undone_stderr)?)
}

fn print_stream(mut stream: impl Write, live: &[u8], undone: &[u8]) -> Result<()> {
    let mut text = live.to_vec();
    let end_line = |text: &mut Vec<u8>| {
        text.extend(text.last().is_some_and(|&last| last != b'\n').then_some(b'\n'));
    };
    for line in undone.split_inclusive(|&byte| byte == b'\n') {
        end_line(&mut text);
        text.extend([UNDONE, line].concat());
        end_line(&mut text);
    }
    relay(&mut stream, &text)
}

/// Until the process ends, or our reader leaves.
fn follow_on(client: Client, sandbox: &str, process: u64, logs: &Logs) -> Result<()> {
    let request = AttachRequest {
        stdout_offset: Some(logs.stdout_offset),
        stderr_offset: Some(logs.stderr_offset),
        ..AttachRequest::default()
    };
    let mut call = client.open(routes::ATTACH.at([sandbox, &process.to_string()]), &request)?;
    loop {
        match call.receive()? {
            Event::Stdout(bytes) => match crate::live::pass_on(&bytes) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                written => written?,
            },
            Event::Stderr(bytes) => relay(io::stderr(), &bytes)?,
            Event::End(outcome) => {
                return outcome.guest_failure.map_or(Ok(()), |why| anyhow::bail!(why));
            }
        }
    }
}
