//! `tool`.

use std::io::{self, Read};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_client::segment;

use crate::output::{Output, notice, relay, set_bytes};
use crate::{monitor, sandbox};

const MAX_INPUT_MIB: u64 = 16;

pub fn run(out: Output, id: &str, name: &str, fork: bool) -> Result<ExitCode> {
    let mut client = monitor::connect()?;
    let (limit, mut input) = (MAX_INPUT_MIB << 20, Vec::new());
    io::stdin().take(limit + 1).read_to_end(&mut input).context("cannot read stdin")?;
    ensure!(input.len() as u64 <= limit, "stdin is over the {MAX_INPUT_MIB} MiB that a tool takes");

    let route =
        format!("{}/tools/{}?encoding=base64&fork={fork}", sandbox::route(id), segment(name));
    let mut reply = client.post_bytes(&route, &input)?;
    let stream = |name| {
        let decoded = BASE64_STANDARD.decode(sandbox::field(&reply, name)?);
        decoded.with_context(|| format!("the monitor's {name} is not base64"))
    };
    let (stdout, stderr) = (stream("stdout")?, stream("stderr")?);
    if out.json {
        set_bytes(&mut reply, "stdout", &stdout);
        set_bytes(&mut reply, "stderr", &stderr);
        out.quiet_result(&reply)?;
    } else {
        relay(io::stdout(), &stdout)?;
        relay(io::stderr(), &stderr)?;
        notice(format_args!("{name} ran on the {} tier", sandbox::field(&reply, "tier")?));
    }
    if let Some(message) = reply["message"].as_str() {
        notice(message);
    }
    if reply["rolled_back"] == true {
        notice("rolled back");
    }
    let status = reply["exit_code"].as_i64().context("the monitor's reply has no exit_code")?;
    Ok(u8::try_from(status).unwrap_or(u8::MAX).into())
}
