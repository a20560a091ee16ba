//! The commands that are one or two requests each.

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use coppice_api::routes::{self, Empty};
use coppice_api::{
    AdoptRequest, CheckpointRequest, CreateRequest, ErrorKind, ForkRequest, RollbackRequest,
    SandboxId, SandboxInfo, SandboxQuery, Sandboxes, SnapshotId, UpdateRequest,
};
use coppice_client::{Client, Error};
use serde_json::json;

use crate::flags::Identity;
use crate::output::{Output, escape, notice, table, with_progress};
use crate::{monitor, values};

/// What `update` changes.
#[derive(Args)]
pub struct Update {
    /// The sandbox
    sandbox: String,
    /// It expires this long from now, such as 90s, 15m or 2h
    #[arg(long, value_name = "DURATION", value_parser = values::milliseconds)]
    ttl: Option<u64>,
    /// It never expires
    #[arg(long, conflicts_with = "ttl")]
    keep: bool,
    /// Set a label (repeatable)
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = values::pair)]
    labels: Vec<(String, String)>,
    /// Remove a label (repeatable)
    #[arg(long, value_name = "KEY")]
    unlabel: Vec<String>,
}

/// What `rm` has found.
enum Found {
    Sandbox(SandboxId),
    Snapshot(SnapshotId),
}

/// A sandbox's state, with the reason if it has stopped.
pub fn status(sandbox: &SandboxInfo) -> String {
    match &sandbox.stop_reason {
        Some(reason) => format!("{} ({})", sandbox.state, escape(reason.as_bytes())),
        None => sandbox.state.to_string(),
    }
}

fn row(sandbox: &SandboxInfo) -> [String; 9] {
    let labels: Vec<_> =
        sandbox.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let or_dash = |text: Option<String>| text.map_or("-".into(), |text| escape(text.as_bytes()));
    [
        sandbox.id.to_string(),
        or_dash(sandbox.name.clone()),
        status(sandbox),
        or_dash(sandbox.image.clone()),
        sandbox.vcpus.to_string(),
        values::size(sandbox.memory_mib.saturating_mul(1 << 20)),
        or_dash(sandbox.snapshot.map(|id| id.to_string())),
        or_dash(sandbox.expires_in_ms.map(values::duration)),
        escape(labels.join(",").as_bytes()),
    ]
}

/// The id of the sandbox that has this name now.
pub fn id_of(client: &mut Client, sandbox: &str) -> Result<String> {
    Ok(client.call(routes::GET_SANDBOX.at([sandbox]), &())?.id.to_string())
}

/// There are none if no monitor runs.
pub fn all(client: Option<&mut Client>) -> Result<Sandboxes> {
    let listed = client.map(|client| client.call(routes::LIST_SANDBOXES.at([]), &()));
    Ok(listed.transpose()?.unwrap_or_default())
}

pub fn create(client: &mut Client, request: &CreateRequest) -> Result<SandboxInfo> {
    let label = match request.snapshot {
        None => format!(
            "preparing the image {}: its first use in each size boots it for a golden snapshot",
            request.image.as_deref().unwrap_or("default")
        ),
        Some(_) => "waiting for a VM".into(),
    };
    let mut request = request.clone();
    let _copies = crate::volume::show_to_lab(request.mounts.as_deref_mut().unwrap_or_default())?;
    Ok(with_progress(&label, || client.call(routes::CREATE_SANDBOX.at([]), &request))?)
}

pub fn checkpoint(out: Output, sandbox: &str, durable: bool, identity: &Identity) -> Result<()> {
    let mut client = monitor::connect()?;
    let request = CheckpointRequest {
        name: identity.name.clone(),
        labels: identity.labels(),
        ttl_ms: identity.ttl,
        ..CheckpointRequest::default()
    };
    let take = || client.call(routes::CHECKPOINT.at([sandbox]), &request);
    let checkpoint = with_progress("taking the checkpoint", take)?;
    let id = checkpoint.id.to_string();
    let mut result = json!(checkpoint);
    if durable {
        persist(&mut client, &id).with_context(|| format!("{id} was made, but is not durable"))?;
        result["durable"] = json!(true);
    }
    out.result(&result, [id])
}

/// Makes a snapshot durable, and returns its id.
pub fn persist(client: &mut Client, snapshot: &str) -> Result<SnapshotId> {
    let persist = || client.call(routes::PERSIST.at([snapshot]), &Empty {});
    Ok(with_progress("writing to the store", persist)?.id)
}

pub fn rollback(out: Output, sandbox: &str, snapshot: Option<String>) -> Result<()> {
    let request = RollbackRequest { snapshot, aside: None };
    let rollback = monitor::connect()?.call(routes::ROLLBACK.at([sandbox]), &request)?;
    if !out.json {
        let target = rollback.name.clone().or(rollback.snapshot.map(|id| id.to_string()));
        notice(format_args!(
            "rolled back to {}: moved {} pages and {} disk blocks",
            target.as_deref().unwrap_or("its last snapshot, which has been removed"),
            rollback.moved.pages,
            rollback.moved.blocks
        ));
    }
    out.result(&rollback, rollback.snapshot)
}

pub fn fork(
    out: Output,
    sandbox: &str,
    count: u32,
    suspended: bool,
    identity: &Identity,
) -> Result<()> {
    let request = ForkRequest {
        count: Some(count as usize),
        suspended: Some(suspended),
        name: identity.name.clone(),
        labels: identity.labels(),
        ttl_ms: identity.ttl,
        ..ForkRequest::default()
    };
    let fork = monitor::connect()?.call(routes::FORK.at([sandbox]), &request)?;
    out.result(&fork, &fork.sandboxes)
}

pub fn adopt(out: Output, sandbox: &str, fork: String) -> Result<()> {
    let moved = monitor::connect()?.call(routes::ADOPT.at([sandbox]), &AdoptRequest { fork })?;
    out.quiet_result(&moved)
}

pub fn update(out: Output, Update { sandbox, ttl, keep, labels, unlabel }: Update) -> Result<()> {
    let removed = unlabel.into_iter().map(|key| (key, None));
    let set = labels.into_iter().map(|(key, value)| (key, Some(value)));
    let labels = Some(removed.chain(set).collect());
    let request = UpdateRequest { labels, ttl_ms: ttl, keep: Some(keep), on_expiry: None };
    out.quiet_result(&monitor::connect()?.call(routes::UPDATE_SANDBOX.at([&sandbox]), &request)?)
}

pub fn suspend(out: Output, sandbox: &str) -> Result<()> {
    let mut client = monitor::connect()?;
    with_progress("writing to the store", || {
        client.call(routes::SUSPEND.at([sandbox]), &Empty {})
    })?;
    out.quiet_result(&client.call(routes::GET_SANDBOX.at([sandbox]), &())?)
}

pub fn list(out: Output, query: &SandboxQuery) -> Result<()> {
    let mut all = all(monitor::find_or_restart()?.as_mut())?;
    all.sandboxes.retain(|sandbox| query.admits(&sandbox.labels));
    let head = ["ID", "NAME", "STATE", "IMAGE", "CPUS", "MEMORY", "SNAPSHOT", "EXPIRES", "LABELS"];
    let mut rows = vec![head.map(String::from)];
    rows.extend(all.sandboxes.iter().map(row));
    out.result(&all, table(&rows))
}

pub fn verify(out: Output, sandbox: &str) -> Result<ExitCode> {
    let mut client = monitor::connect()?;
    let report =
        with_progress("comparing", || client.call(routes::VERIFY.at([sandbox]), &Empty {}))?;
    let mut lines = vec![format!(
        "{}: compared {} pages and {} disk blocks; {} pages are tracked as dirty",
        if report.clean { "clean" } else { "untracked changes" },
        report.pages,
        report.blocks,
        report.dirty_pages,
    )];
    lines.extend(report.untracked_pages.iter().map(|page| format!("page {page}")));
    let blocks = report.untracked_blocks.iter();
    lines.extend(blocks.map(|at| format!("block {} of drive {:?}", at.block, at.drive)));
    out.result(&report, lines)?;
    Ok(if report.clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Removes all that it can, and fails if there was any that it could not.
pub fn remove(out: Output, targets: &[String]) -> Result<ExitCode> {
    let mut client = monitor::connect()?;
    let mut removed = Vec::new();
    let mut status = ExitCode::SUCCESS;
    // Look all up first: removing a sandbox takes its unnamed snapshots, which may be next in line.
    let found: Vec<_> = targets.iter().map(|target| look_up(&mut client, target)).collect();
    for found in found {
        match found.and_then(|found| delete(&mut client, found)) {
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

/// Returns its id. It may have gone already.
fn delete(client: &mut Client, found: Found) -> Result<String> {
    let (route, id) = match found {
        Found::Sandbox(id) => (routes::DELETE_SANDBOX, id.to_string()),
        Found::Snapshot(id) => (routes::DELETE_SNAPSHOT, id.to_string()),
    };
    match client.call(route.at([&id]), &()) {
        Err(error) if !error.is(ErrorKind::NotFound) => Err(error.into()),
        _ => Ok(id),
    }
}

/// The one thing that `target` names.
fn look_up(client: &mut Client, target: &str) -> Result<Found> {
    ensure!(!target.is_empty(), "the name to remove is empty");
    let mut damage = String::new();
    let sandbox = if_found(client.call(routes::GET_SANDBOX.at([target]), &()), &mut damage)?;
    let snapshot = if_found(client.call(routes::GET_SNAPSHOT.at([target]), &()), &mut damage)?;
    match (sandbox.map(|it| it.id), snapshot.map(|it| it.id)) {
        (Some(sandbox), None) => Ok(Found::Sandbox(sandbox)),
        (None, Some(snapshot)) => Ok(Found::Snapshot(snapshot)),
        (None, None) => bail!("there is no sandbox or snapshot {target:?}{damage}"),
        (Some(sandbox), Some(snapshot)) => bail!(
            "{target:?} names both the sandbox {sandbox} and the snapshot {snapshot}: give the id"
        ),
    }
}

/// If the monitor says that a damaged record may have the name, that is added to `damage`.
fn if_found<T>(reply: Result<T, Error>, damage: &mut String) -> Result<Option<T>> {
    match reply {
        Err(error) if error.is(ErrorKind::NotFound) => {
            let message = error.to_string();
            damage.extend(message.find(", unless ").map(|start| &message[start..]));
            Ok(None)
        }
        reply => Ok(Some(reply?)),
    }
}
