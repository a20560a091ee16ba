//! Our own routes, which `docs/openapi.yaml` describes. A null is the same as an absent field.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_vmm::{AutoSuspend, Image, Lease, LeaseId, NetworkPolicy, Options, Sandbox, Tags};
use serde::Deserialize;
use serde_json::json;

use super::server::{has_closed, hung_up};
use super::{Api, Request, Response, Result, bad, body, calls, json};

/// Until then nobody looks for a hang-up, so a quick request is carried out whoever listens.
const QUICK: Duration = Duration::from_millis(40);

type Strings = Option<BTreeMap<String, String>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Create {
    image: Option<String>,
    snapshot: Option<String>,
    vcpus: Option<u32>,
    memory_mib: Option<u64>,
    disk_mib: Option<u64>,
    env: Option<BTreeMap<String, Option<String>>>,
    lease: Option<LeaseId>,
    network: Option<NetworkPolicy>,
    vsock_path: Option<PathBuf>,
    taps: Strings,
    name: Option<String>,
    labels: Strings,
    ttl_ms: Option<u64>,
    suspended: Option<bool>,
    suspend_when_busy: Option<bool>,
    frozen: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fork {
    count: Option<usize>,
    lease: Option<LeaseId>,
    vsock_paths: Option<Vec<Option<PathBuf>>>,
    taps: Option<Vec<Strings>>,
    name: Option<String>,
    labels: Strings,
    ttl_ms: Option<u64>,
    suspended: Option<bool>,
    suspend_when_busy: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Checkpoint {
    name: Option<String>,
    labels: Strings,
    ttl_ms: Option<u64>,
    lease: Option<LeaseId>,
    aside: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rollback {
    snapshot: Option<String>,
    aside: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Network {
    network: NetworkPolicy,
    add: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Export {
    path: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

impl Api {
    pub(super) fn v1(&self, request: &Request, path: &[&str], client: &UnixStream) -> Result {
        let (tenant, began) = (&self.tenant, Instant::now());
        let gave_up = &|| began.elapsed() > QUICK && has_closed(client);
        let nothing = || body::<Nothing>(request);
        match (request.method.as_str(), path) {
            ("POST", ["sandboxes"]) => json(&self.create(body(request)?, gave_up)?.info()?),
            ("GET", ["sandboxes"]) => {
                let all: Vec<_> =
                    tenant.sandboxes().iter().filter_map(|sandbox| sandbox.info().ok()).collect();
                json(&BTreeMap::from([("sandboxes", all)]))
            }
            ("GET", ["sandboxes", id]) => json(&tenant.sandbox(id)?.info()?),
            ("DELETE", ["sandboxes", id]) => {
                tenant.sandbox(id)?.delete().map(|()| Response::empty())
            }
            (_, ["sandboxes", id, "exec" | "code" | "processes", ..]) => {
                let probed = Cell::new(false);
                calls::serve(&tenant.sandbox(id)?, request, &path[2..], &|| {
                    hung_up(client, &probed)
                })
            }
            ("POST", ["sandboxes", id, "checkpoint"]) => {
                let Checkpoint { name, labels, ttl_ms, lease, aside } = body(request)?;
                let sandbox = tenant.sandbox(id)?;
                let mut tags = tags(name, labels, ttl_ms);
                tags.lease = lease;
                json(&sandbox.checkpoint_unless(tags, aside == Some(true), gave_up)?)
            }
            ("POST", ["sandboxes", id, "rollback"]) => match body(request)? {
                Rollback { snapshot: Some(snapshot), aside: Some(true) } => {
                    json(&tenant.sandbox(id)?.rollback_aside(&snapshot)?)
                }
                Rollback { snapshot, .. } => {
                    json(&tenant.sandbox(id)?.rollback(snapshot.as_deref())?)
                }
            },
            ("GET", ["sandboxes", id, "snapshots", name]) => {
                json(&tenant.sandbox(id)?.snapshot(name)?)
            }
            ("POST", ["sandboxes", id, "fork"]) => {
                fork(&tenant.sandbox(id)?, body(request)?, gave_up)
            }
            ("POST", ["sandboxes", id, "suspend"]) => nothing()
                .and(tenant.sandbox(id))?
                .suspend_unless(gave_up)
                .map(|()| Response::empty()),
            ("POST", ["sandboxes", id, "verify"]) => {
                json(&nothing().and(tenant.sandbox(id))?.verify_unless(gave_up)?)
            }
            ("POST", ["sandboxes", id, "drives", drive, "export"]) => {
                let Export { path } = body(request)?;
                tenant.sandbox(id)?.export_drive(drive, &path).map(|()| Response::empty())
            }
            ("GET", ["sandboxes", id, "console"]) => {
                Ok(Response::text(tenant.sandbox(id)?.console()))
            }
            ("PUT", ["sandboxes", id, "network"]) => {
                let Network { network, add } = body(request)?;
                let sandbox = tenant.sandbox(id)?;
                match add {
                    Some(true) => sandbox.add_network(&network)?,
                    _ => sandbox.set_network(network)?,
                }
                json(&sandbox.info()?)
            }
            ("DELETE", ["sandboxes", id, "lease"]) => {
                tenant.sandbox(id)?.detach().map(|()| Response::empty())
            }
            ("POST", ["sandboxes", _, "ports", _]) => {
                Err(bad("a connection to a port needs the header `Upgrade: coppice-stream`"))
            }
            ("GET", ["images"]) => json(&BTreeMap::from([("images", tenant.images())])),
            ("GET", ["snapshots"]) => json(&BTreeMap::from([("snapshots", tenant.snapshots())])),
            ("GET", ["snapshots", id]) => json(&tenant.snapshot(id)?),
            ("DELETE", ["snapshots", id]) => tenant.delete_snapshot(id).map(|()| Response::empty()),
            ("GET", ["metrics"]) => Ok(Response::text(tenant.metrics().into())),
            ("POST", ["shutdown"]) => {
                nothing().and_then(|_| tenant.shut_down()).map(|()| Response::farewell())
            }
            _ => self.store(request, path),
        }
    }

    /// A connection has at most one lease, which it holds until it closes.
    pub(super) fn lease(&self, request: &Request, held: &mut Option<Lease>) -> Result {
        body::<Nothing>(request)?;
        json(&json!({"id": held.get_or_insert_with(|| self.tenant.lease()).id()}))
    }

    fn create(&self, create: Create, gave_up: &dyn Fn() -> bool) -> Result<Sandbox> {
        let Create { image, snapshot, vcpus, memory_mib, disk_mib, .. } = create;
        let tags = tags(create.name, create.labels, create.ttl_ms);
        let mut options = options(tags, create.suspended, create.suspend_when_busy);
        let env = create.env.into_iter().flatten().filter_map(|(name, value)| Some((name, value?)));
        (options.env, options.lease) = (Some(Arc::new(env.collect())), create.lease);
        (options.network, options.vsock_path) = (create.network, create.vsock_path);
        options.frozen = create.frozen.unwrap_or_default();
        options.taps = create.taps.unwrap_or_default();
        match snapshot {
            Some(_) if image.is_some() => Err(bad("give an image or a snapshot, not both")),
            Some(_) if vcpus.is_some() || memory_mib.or(disk_mib).is_some() => Err(bad(
                "a snapshot keeps its machine, so vcpus, memory_mib and disk_mib go only with an image",
            )),
            Some(snapshot) => self.tenant.create_from(&snapshot, options, gave_up),
            None => {
                let mut image = Image::named(image.unwrap_or_else(|| "default".into()));
                (image.vcpus, image.memory_mib, image.disk_mib) = (vcpus, memory_mib, disk_mib);
                self.tenant.create_unless(&image, options, gave_up)
            }
        }
    }
}

fn fork(sandbox: &Sandbox, fork: Fork, gave_up: &dyn Fn() -> bool) -> Result {
    let listed = fork.vsock_paths.as_ref().map(Vec::len).or(fork.taps.as_ref().map(Vec::len));
    let count = fork.count.or(listed).unwrap_or(1);
    if fork.name.is_some() && count > 1 {
        return Err(bad("a name goes only with a count of 1"));
    }
    if fork.vsock_paths.as_ref().is_some_and(|paths| paths.len() != count) {
        return Err(bad(format_args!(
            "vsock_paths needs one path for each of the {count} children"
        )));
    }
    if fork.taps.as_ref().is_some_and(|taps| taps.len() != count) {
        return Err(bad(format_args!("taps needs one entry for each of the {count} children")));
    }
    let mut taps = fork.taps.into_iter().flatten();
    let shared =
        options(tags(fork.name, fork.labels, fork.ttl_ms), fork.suspended, fork.suspend_when_busy);
    let mut paths = fork.vsock_paths.into_iter().flatten();
    let children = std::iter::repeat_n(shared, count).map(|mut options| {
        options.lease = fork.lease;
        options.vsock_path = paths.next().flatten();
        options.taps = taps.next().flatten().unwrap_or_default();
        options
    });
    let fork = sandbox.fork_unless(children, gave_up)?;
    let children: Vec<_> = fork.sandboxes.iter().map(Sandbox::id).collect();
    json(&json!({"snapshot": fork.snapshot, "sandboxes": children}))
}

pub fn tags(name: Option<String>, labels: Strings, ttl_ms: Option<u64>) -> Tags {
    let mut tags = Tags::default();
    (tags.name, tags.labels) = (name, labels.unwrap_or_default());
    tags.ttl = ttl_ms.map(Duration::from_millis);
    tags
}

fn options(tags: Tags, suspended: Option<bool>, suspend_when_busy: Option<bool>) -> Options {
    let mut options = Options::default();
    (options.tags, options.suspended) = (tags, suspended.unwrap_or_default());
    if suspend_when_busy == Some(true) {
        options.auto_suspend = AutoSuspend::EvenWhenBusy;
    }
    options
}
