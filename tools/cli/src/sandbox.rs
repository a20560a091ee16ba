//! The commands that are one or two requests each.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use coppice_client::{Client, segment};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::args::{Identity, Settings, Source};
use crate::output::{Output, escape, notice, table, with_progress};
use crate::{monitor, values};

/// What `ls` and `tree` show of a sandbox.
#[derive(Deserialize)]
pub struct Sandbox {
    pub id: String,
    pub name: Option<String>,
    state: String,
    stop_reason: Option<String>,
    pub snapshot: Option<String>,
    image: Option<String>,
    vcpus: u32,
    memory_mib: u64,
    labels: BTreeMap<String, String>,
    expires_in_ms: Option<u64>,
}

impl Sandbox {
    /// Its state, with the reason if it has stopped.
    pub fn status(&self) -> String {
        match &self.stop_reason {
            Some(reason) => format!("{} ({})", self.state, escape(reason.as_bytes())),
            None => self.state.clone(),
        }
    }

    fn row(self) -> [String; 9] {
        let status = self.status();
        let labels: Vec<_> =
            self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let or_dash =
            |text: Option<String>| text.map_or("-".into(), |text| escape(text.as_bytes()));
        [
            self.id,
            or_dash(self.name),
            status,
            or_dash(self.image),
            self.vcpus.to_string(),
            values::size(self.memory_mib.saturating_mul(1 << 20)),
            or_dash(self.snapshot),
            or_dash(self.expires_in_ms.map(values::duration)),
            escape(labels.join(",").as_bytes()),
        ]
    }
}

pub fn route(sandbox: &str) -> String {
    format!("/v1/sandboxes/{}", segment(sandbox))
}

/// Posts to one of a sandbox's actions.
pub fn act(client: &mut Client, sandbox: &str, action: &str, body: &Value) -> Result<Value> {
    ensure!(!sandbox.is_empty(), "the sandbox's name is empty");
    Ok(client.post(&format!("{}/{action}", route(sandbox)), body)?)
}

/// A sandbox's description.
pub fn describe(client: &mut Client, sandbox: &str) -> Result<Value> {
    ensure!(!sandbox.is_empty(), "the sandbox's name is empty");
    Ok(client.get(&route(sandbox))?)
}

/// A string that a reply must have.
pub fn field<'a>(reply: &'a Value, name: &str) -> Result<&'a str> {
    reply[name].as_str().with_context(|| format!("the monitor's reply has no {name}"))
}

/// The list of `sandboxes` or of `snapshots`, which is empty if no monitor runs.
pub fn fetch_all(client: Option<&mut Client>, kind: &str) -> Result<Value> {
    match client {
        Some(client) => Ok(client
            .get(&format!("/v1/{kind}"))?
            .get_mut(kind)
            .map(Value::take)
            .unwrap_or_default()),
        None => Ok(json!([])),
    }
}

/// Reads a list into the fields that we show.
pub fn parse<'a, T: Deserialize<'a>>(list: &'a Value) -> Result<Vec<T>> {
    Vec::deserialize(list).context("cannot read the monitor's list")
}

/// A snapshot lives in a monitor or its store, so only an image is worth starting one for.
pub fn monitor_for(source: &Source) -> Result<Client> {
    source.image().map_or_else(monitor::connect, |image| monitor::connect_or_start(Some(image)))
}

pub fn create(client: &mut Client, body: &Value) -> Result<Value> {
    let label = match body["snapshot"] {
        Value::Null => format!(
            "preparing the image {}: its first use in each size boots it for a golden snapshot",
            body["image"].as_str().unwrap_or("default")
        ),
        _ => "waiting for a VM".into(),
    };
    Ok(with_progress(&label, || client.post("/v1/sandboxes", body))?)
}

pub fn up(out: Output, source: &Source, settings: &Settings, identity: &Identity) -> Result<()> {
    let mut body = identity.body();
    source.add_to(&mut body);
    settings.add_to(&mut body)?;
    let sandbox = create(&mut monitor_for(source)?, &body)?;
    out.result(&sandbox, [field(&sandbox, "id")?])
}

pub fn checkpoint(out: Output, sandbox: &str, durable: bool, identity: &Identity) -> Result<()> {
    let mut client = monitor::connect()?;
    let mut reply = act(&mut client, sandbox, "checkpoint", &identity.body())?;
    if durable {
        let id = field(&reply, "id")?;
        persist(&mut client, id).with_context(|| format!("{id} was made, but is not durable"))?;
        reply["durable"] = json!(true);
    }
    out.result(&reply, [field(&reply, "id")?])
}

/// Makes a snapshot durable, and returns its id.
pub fn persist(client: &mut Client, snapshot: &str) -> Result<String> {
    ensure!(!snapshot.is_empty(), "the snapshot's name is empty");
    let route = format!("/v1/snapshots/{}/persist", segment(snapshot));
    let reply = with_progress("writing to the store", || client.post(&route, &json!({})))?;
    Ok(field(&reply, "id")?.into())
}

pub fn rollback(out: Output, sandbox: &str, snapshot: Option<String>) -> Result<()> {
    let reply = act(&mut monitor::connect()?, sandbox, "rollback", &json!({"snapshot": snapshot}))?;
    let id = reply["snapshot"].as_str();
    if !out.json {
        let target =
            reply["name"].as_str().or(id).unwrap_or("its last snapshot, which has been removed");
        notice(format_args!(
            "rolled back to {target}: moved {} pages and {} disk blocks",
            reply["pages"], reply["blocks"]
        ));
    }
    out.result(&reply, id)
}

pub fn fork(
    out: Output,
    sandbox: &str,
    count: u32,
    suspended: bool,
    identity: &Identity,
) -> Result<()> {
    let mut body = identity.body();
    body["count"] = json!(count);
    body["suspended"] = json!(suspended);
    let reply = act(&mut monitor::connect()?, sandbox, "fork", &body)?;
    out.result(&reply, parse::<&str>(&reply["sandboxes"])?)
}

pub fn suspend(out: Output, sandbox: &str) -> Result<()> {
    let mut client = monitor::connect()?;
    with_progress("writing to the store", || act(&mut client, sandbox, "suspend", &json!({})))?;
    out.quiet_result(&describe(&mut client, sandbox)?)
}

pub fn list(out: Output) -> Result<()> {
    let sandboxes = fetch_all(monitor::find_or_restart()?.as_mut(), "sandboxes")?;
    let head = ["ID", "NAME", "STATE", "IMAGE", "CPUS", "MEMORY", "SNAPSHOT", "EXPIRES", "LABELS"];
    let mut rows = vec![head.map(String::from)];
    rows.extend(parse(&sandboxes)?.into_iter().map(Sandbox::row));
    out.result(&json!({"sandboxes": sandboxes}), table(&rows))
}

pub fn verify(out: Output, sandbox: &str) -> Result<ExitCode> {
    let mut client = monitor::connect()?;
    let report = with_progress("comparing", || act(&mut client, sandbox, "verify", &json!({})))?;
    let clean = report["clean"] == true;
    let mut lines = vec![format!(
        "{}: compared {} pages and {} disk blocks; {} pages are tracked as dirty",
        if clean { "clean" } else { "untracked changes" },
        report["pages"],
        report["blocks"],
        report["dirty_pages"],
    )];
    let each = |name: &str| report[name].as_array().into_iter().flatten();
    lines.extend(each("untracked_pages").map(|page| format!("page {page}")));
    lines.extend(
        each("untracked_blocks")
            .map(|at| format!("block {} of drive {}", at["block"], at["drive"])),
    );
    out.result(&report, lines)?;
    Ok(if clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Removes all that it can, and fails if there was any that it could not.
pub fn remove(out: Output, targets: &[String]) -> Result<ExitCode> {
    let mut client = monitor::connect()?;
    let (mut removed, mut status) = (Vec::new(), ExitCode::SUCCESS);
    // Look all up first: removing a sandbox takes its unnamed snapshots, which may be next in line.
    let found: Vec<_> = targets.iter().map(|target| look_up(&mut client, target)).collect();
    for found in found {
        let outcome = found.and_then(|(kind, id)| {
            match client.delete(&format!("/v1/{kind}/{}", segment(&id))) {
                Err(error) if error.code() != Some("not_found") => Err(error.into()),
                _ => Ok(id),
            }
        });
        match outcome {
            Ok(id) => removed.push(id),
            Err(error) => {
                notice(format_args!("{error:#}"));
                status = ExitCode::FAILURE;
            }
        }
    }
    out.quiet_result(&json!({"removed": removed}))?;
    Ok(status)
}

/// The kind and id of the one thing that `target` names.
fn look_up(client: &mut Client, target: &str) -> Result<(&'static str, String)> {
    ensure!(!target.is_empty(), "the name to remove is empty");
    let mut found = Vec::new();
    let mut damage = String::new();
    for kind in ["sandboxes", "snapshots"] {
        match client.get(&format!("/v1/{kind}/{}", segment(target))) {
            Ok(reply) => found.push((kind, field(&reply, "id")?.to_owned())),
            Err(error) if error.code() == Some("not_found") => {
                let message = error.to_string();
                damage.extend(message.find(", unless ").map(|start| &message[start..]));
            }
            Err(error) => return Err(error.into()),
        }
    }
    if let [(_, sandbox), (_, snapshot)] = &found[..] {
        bail!(
            "{target:?} names both the sandbox {sandbox} and the snapshot {snapshot}: give the id"
        );
    }
    found.pop().with_context(|| format!("there is no sandbox or snapshot {target:?}{damage}"))
}
