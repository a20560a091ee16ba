//! `coppice node ls`, `drain` and `uncordon`. They need only the API server, and an operator's rights there.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::json;

use crate::cluster::{Cluster, Flags};
use crate::members::{Member, Standing};
use crate::messages::{STATUS_PORT, Status};

const AT_ONCE: usize = 32;
const POLL: Duration = Duration::from_millis(500);
const BETWEEN_LINES: Duration = Duration::from_secs(10);
/// How long a node that is being drained may stay silent.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Serialize)]
struct Row {
    name: String,
    state: &'static str,
    #[serde(flatten)]
    status: Option<Status>,
}

pub async fn list(flags: &Flags, as_json: bool) -> Result<()> {
    let cluster = Cluster::connect(flags).await?;
    let members = cluster.list().await?;
    let shown = members.all.iter().filter(|member| member.standing != Standing::Replaced);
    let rows = stream::iter(shown).map(|member| describe(&cluster, member));
    let mut rows: Vec<_> = rows.buffered(AT_ONCE).collect().await;
    rows.sort_by_cached_key(|row| (row.name.len(), row.name.clone()));
    let mut out = io::stdout();
    if as_json {
        return Ok(writeln!(out, "{}", json!({"nodes": rows}))?);
    }
    let width = rows.iter().map(|row| row.name.len()).fold("NAME".len(), usize::max);
    let mut line = |[name, state, running, sandboxes, snapshots, uncopied]: [&str; 6]| {
        writeln!(
            out,
            "{name:width$}  {state:11}  {running:9}  {sandboxes:9}  {snapshots:9}  {uncopied}"
        )
    };
    line(["NAME", "STATE", "RUNNING", "SANDBOXES", "SNAPSHOTS", "UNCOPIED"])?;
    for Row { name, state, status } in &rows {
        let cell = |show: fn(&Status) -> String| status.as_ref().map_or("-".into(), show);
        line([
            name,
            state,
            &cell(|it| format!("{}/{}", it.running, it.capacity)),
            &cell(|it| it.sandboxes.to_string()),
            &cell(|it| it.snapshots.to_string()),
            &cell(|it| it.uncopied.to_string()),
        ])?;
    }
    Ok(())
}

async fn describe(cluster: &Cluster, member: &Member) -> Row {
    let status = if member.is_alive() { status(cluster, &member.node).await.ok() } else { None };
    let status = status.filter(|status| status.store == Some(member.store));
    let state = match &status {
        None if member.is_alive() => "unreachable",
        None => "lost",
        Some(status) if status.is_drained => "drained",
        Some(status) if status.is_draining => "draining",
        Some(_) => "ready",
    };
    Row { name: member.node.clone(), state, status }
}

pub async fn drain(flags: &Flags, name: &str, as_json: bool) -> Result<()> {
    let cluster = Cluster::connect(flags).await?;
    let members = cluster.list().await?;
    ensure!(members.alive().any(|member| member.node == name), "there is no node {name:?}");
    ensure!(
        members.open().any(|member| member.node != name),
        "no other node is ready to take its sandboxes"
    );
    cluster.set_cordoned(name, true).await?;
    let mut heard = Instant::now();
    let mut said = Instant::now();
    loop {
        tokio::time::sleep(POLL).await;
        let status = match status(&cluster, name).await {
            Err(_) if heard.elapsed() < PATIENCE => continue,
            status => status.with_context(|| format!("{name} does not answer"))?,
        };
        heard = Instant::now();
        if status.is_drained {
            let text = if as_json { json!({"drained": name}).to_string() } else { name.into() };
            return Ok(writeln!(io::stdout(), "{text}")?);
        }
        if said.elapsed() > BETWEEN_LINES {
            said = Instant::now();
            let trouble = status.trouble.map(|why| format!(": {why}")).unwrap_or_default();
            eprintln!(
                "coppice: {} sandboxes and {} snapshots are left{trouble}",
                status.sandboxes, status.snapshots
            );
        }
    }
}

pub async fn uncordon(flags: &Flags, name: &str) -> Result<()> {
    let cluster = Cluster::connect(flags).await?;
    ensure!(
        cluster.list().await?.alive().any(|member| member.node == name),
        "there is no node {name:?}"
    );
    cluster.set_cordoned(name, false).await
}

async fn status(cluster: &Cluster, node: &str) -> Result<Status> {
    cluster.ask_pod(node, STATUS_PORT, "/status").await
}
