//! What the gateway adds to a call.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use coppice_client::{Client, Gateway};
use serde_json::json;

use super::alternate;
use crate::bench::{Bench, Running, time};
use crate::monitor::{expect, string};
use crate::probe::{self, PROBE};
use crate::report::{Baseline, Measured, Sample};

const ROUNDS: u64 = 2000;

pub fn call(bench: &Bench) -> Result<Measured> {
    let images = probe::images(bench)?;
    let monitor = images.serve()?;
    monitor.create_with(&json!({"image": PROBE, "name": "box"}))?;
    let home = bench.folder()?;
    let coppice = || {
        let mut command = Command::new(bench.program("coppice"));
        command.env("COPPICE_HOME", home.path()).env("COPPICE_SOCKET", monitor.process.socket());
        command
    };
    let key = String::from_utf8(coppice().args(["key", "create"]).output()?.stdout)?;
    let log = std::fs::File::create(home.path().join("log"))?;
    let mut command = coppice();
    command.args(["gateway", "--listen", "127.0.0.1:0"]).stdout(Stdio::piped()).stderr(log);
    let mut gateway = Running(command.spawn()?);
    let mut url = String::new();
    BufReader::new(gateway.0.stdout.take().context("it has no output")?).read_line(&mut url)?;

    let mut remote =
        Client::connect(Gateway::new(&url, &key).context("the gateway did not start")?)?;
    let mut local = monitor.process.connect()?;
    alternate(Baseline::new("the same call on the socket"), ROUNDS, |round| {
        let request = json!({"command": format!("echo {round}")});
        let call = |client: &mut Client| {
            let (micros, reply) = time(|| Ok(client.post("/v1/sandboxes/box/exec", &request)?))?;
            expect("echo", string(&reply["stdout"])?.trim(), &round.to_string()).map(|()| micros)
        };
        Ok((Sample { value: call(&mut remote)?, pages: None }, call(&mut local)?))
    })
}
