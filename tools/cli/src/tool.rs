//! `tool`.

use std::io::{self, Read};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use coppice_api::{Encoding, ToolQuery, routes};
use serde_json::json;

use crate::output::{Output, notice, relay, set_bytes};
use crate::{call, monitor};

const MAX_INPUT_MIB: u64 = 16;

pub fn run(out: Output, id: &str, name: &str, fork: bool) -> Result<ExitCode> {
    let mut client = monitor::connect()?;
    let limit = MAX_INPUT_MIB << 20;
    let mut input = Vec::new();
    io::stdin().take(limit + 1).read_to_end(&mut input).context("cannot read stdin")?;
    ensure!(input.len() as u64 <= limit, "stdin is over the {MAX_INPUT_MIB} MiB that a tool takes");

    let query = ToolQuery { fork, encoding: Encoding::Base64 };
    let outcome = client.upload(routes::CALL_TOOL.at([id, name]).with_query(&query), &input)?;
    let stdout = call::decode(&outcome.stdout)?;
    let stderr = call::decode(&outcome.stderr)?;
    if out.json {
        let mut result = json!(outcome);
        set_bytes(&mut result, "stdout", &stdout);
        set_bytes(&mut result, "stderr", &stderr);
        out.quiet_result(&result)?;
    } else {
        relay(io::stdout(), &stdout)?;
        relay(io::stderr(), &stderr)?;
        notice(format_args!("{name} ran on the {} tier", outcome.tier));
    }
    if let Some(message) = &outcome.message {
        notice(message);
    }
    if outcome.rolled_back {
        notice("rolled back");
    }
    Ok(u8::try_from(outcome.exit_code).unwrap_or(u8::MAX).into())
}
