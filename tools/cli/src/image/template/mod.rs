//! `image template`, which a gateway runs to build one of E2B's templates for a tenant.
//!
//! It has a Dockerfile's builder and cache, but makes a snapshot and no image, so that all it leaves is in
//! that tenant's monitor. It reads no file but the uploads in its working folder, and pulls nothing.
//!
//! The order is one line on stdin, whose end stops the build. The log goes to stderr, and the cause of a
//! failure to stdout too.

mod start;
mod steps;

use std::io::{self, BufRead};
use std::{process, thread};

use anyhow::{Context, Result, ensure};
use coppice_api::{CheckpointRequest, CreateRequest, Network, SnapshotId};
use coppice_client::Client;
use serde::{Deserialize, Serialize};

use super::dockerfile::{Builder, Variables, key};
use super::guest::Guests;
use super::library::Library;
use super::undo::Undo;
use crate::monitor;
use crate::output::{notice, relay};
use crate::throwaway::Throwaways;
use steps::{Planner, Step};

/// It keeps a template's settings in the guest.
const ENVD: &str = "/run/coppice/coppice-envd";

#[derive(Deserialize)]
struct Order {
    /// Makes a sandbox of what the template starts from.
    base: CreateRequest,
    /// The size that was asked for, which a base that is a snapshot must have already.
    vcpus: Option<u32>,
    memory_mib: Option<u64>,
    network: Network,
    steps: Vec<Step>,
    /// No step is taken from the cache.
    force: bool,
    start: Option<String>,
    ready: Option<String>,
    /// Takes the snapshot that is the template.
    result: CheckpointRequest,
}

/// What a template's sandboxes have, as `coppice-envd` takes it.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Settings {
    user: String,
    cwd: Option<String>,
    /// Over the image's.
    env: Variables,
    start: Option<String>,
    ready: Option<String>,
}

/// What `coppice-envd` says of the sandbox that a build starts from.
#[derive(Default, Deserialize)]
struct Inherited {
    #[serde(flatten)]
    settings: Settings,
    /// That of its user.
    home: String,
    image_env: Variables,
}

pub fn run(library: &Library) -> Result<()> {
    let built = read_order().and_then(|order| build(library, order));
    if let Err(error) = &built {
        relay(io::stdout(), format!("{error:#}").as_bytes())?;
    }
    built
}

fn read_order() -> Result<Order> {
    let mut line = String::new();
    io::stdin().lock().read_line(&mut line)?;
    // The guests are under a lease, and so end with this process.
    thread::Builder::new().spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1);
    })?;
    serde_json::from_str(&line).context("cannot read the template")
}

fn build(library: &Library, order: Order) -> Result<()> {
    let client = monitor::connect()?;
    let undo = Undo::new()?;
    let mut guests = Guests::new(library, &undo, &client, Some(order.network.clone()))?;
    // An unnamed snapshot stays only while a sandbox holds it.
    let mut holder = Throwaways::new(&client, "build")?;
    let (base, inherited) = inspect_base(&client, &mut holder, &order)?;

    let first_key = key(&(base, &order.network, env!("CARGO_PKG_VERSION")));
    let mut planner = Planner::new(base, first_key, inherited, order.force);
    planner.follow_all(&order.steps)?;
    let Planner { stage, mut settings, first_forced, .. } = planner;
    if order.start.is_some() || order.ready.is_some() {
        settings.start = order.start.or(settings.start);
        settings.ready = order.ready;
    }

    let mut builder = Builder::new(&mut guests, false)?;
    builder.forget(&stage.steps[first_forced.unwrap_or(stage.steps.len())..]);
    let mut guest = builder.build(&stage)?;
    start::settle(client, &guest.id, &settings)?;
    notice("taking the template's snapshot");
    guest.checkpoint(&order.result).map(drop)
}

fn inspect_base(
    client: &Client,
    holder: &mut Throwaways,
    order: &Order,
) -> Result<(SnapshotId, Inherited)> {
    let sandbox = holder.create(order.base.clone())?;
    let (vcpus, memory_mib) = (sandbox.vcpus, sandbox.memory_mib);
    ensure!(
        order.vcpus.is_none_or(|asked| asked == vcpus)
            && order.memory_mib.is_none_or(|asked| asked == memory_mib),
        "changing a template's size is not supported: its base has {vcpus} vCPUs and {memory_mib} MiB"
    );
    let mut client = Client::connect(client.endpoint())?;
    let described = start::envd(&mut client, &sandbox.id.to_string(), "describe", "");
    let described = described.context("its base cannot serve E2B's clients")?;
    let inherited = serde_json::from_str(&described).context("cannot read its base's settings")?;
    Ok((sandbox.snapshot.context("its base has no snapshot")?, inherited))
}
