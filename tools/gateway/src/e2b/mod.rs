//! E2B's control plane. It knows only the sandboxes and snapshots that were made through it.

mod building;
mod built;
mod content;
mod lifetime;
mod listing;
mod network;
mod sandboxes;
mod snapshots;
mod templates;
mod upload;
mod volumes;

use std::sync::Arc;

use coppice_api::routes::GET_SANDBOX;
use coppice_api::{Error, Result, SandboxInfo, VolumeMount, bad_request};
use http::StatusCode;
use http::request::Parts;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::address::Address;
use crate::body::{self, Request, Response, read_json};
use crate::gateway::Gateway;
use crate::keys::{Key, Scope};
use crate::labels;
use crate::tenant::Tenant;
use crate::visit::{Caller, Visit};
pub use lifetime::resume;

/// The first that has all which `coppice-envd` does. Clients turn features on by it.
const ENVD_VERSION: &str = "0.6.4";

/// The routes, for one caller.
struct Api {
    key: Key,
    tenant: Arc<Tenant>,
    gateway: Arc<Gateway>,
}

pub async fn serve(visit: &mut Visit, path: &[String], request: Request) -> Result<Response> {
    let segments: Vec<_> = path.iter().map(String::as_str).collect();
    // These two take tokens of their own.
    match (request.method().as_str(), &segments[..]) {
        ("PUT", ["uploads", hash]) => return upload::serve(visit, hash, request).await,
        (_, ["volumecontent", volume, kind]) => {
            return content::serve(visit, volume, kind, request).await;
        }
        _ => {}
    }
    let Caller { key, tenant } = visit.authenticate(request.headers())?;
    let api = Api { key, tenant, gateway: visit.gateway().clone() };
    let (head, body) = request.into_parts();
    let query = head.uri.query().unwrap_or_default();
    let segments = match &segments[..] {
        ["v2" | "v3", rest @ ..] => rest,
        all => all,
    };
    let no_route = || Error::missing("route", &format!("{} {}", head.method, head.uri.path()));
    let created = |value: Value| body::json(StatusCode::CREATED, &value);
    let ok = |value: Value| body::json(StatusCode::OK, &value);
    let done = |()| body::no_content();

    let ["sandboxes", id, action @ ..] = segments else {
        visit.route = "e2b";
        return match (head.method.as_str(), segments) {
            (_, ["templates", rest @ ..]) => {
                visit.route = "/templates";
                serve_templates(api, rest, &head, body).await
            }
            ("POST", ["volumes"]) => api.create_volume(read_json(body).await?).await.map(created),
            ("GET", ["volumes"]) => api.list_volumes().await.map(ok),
            ("GET", ["volumes", name]) => api.find_volume(name).await.map(ok),
            ("DELETE", ["volumes", name]) => api.delete_volume(name).await.map(done),
            (_, ["secrets", ..]) => Err(bad_request("E2B's secrets are not supported")),
            ("POST", ["sandboxes"]) => {
                visit.route = "/sandboxes";
                api.create(read_json(body).await?).await.map(created)
            }
            ("GET", ["sandboxes"]) => api.list_sandboxes(query).await,
            ("GET", ["snapshots"]) => api.list_snapshots(query).await,
            _ => Err(no_route()),
        };
    };
    visit.route = "/sandboxes/{id}";
    let sandbox = &api.find(id).await?;
    visit.sandbox = Some(sandbox.id);
    let (route, response) = match (head.method.as_str(), action) {
        ("GET", []) => (visit.route, Ok(ok(api.details(sandbox)))),
        ("DELETE", []) => (visit.route, api.kill(sandbox).await.map(done)),
        ("POST", ["connect" | "resume"]) => {
            let status =
                if labels::is_paused(sandbox) { StatusCode::CREATED } else { StatusCode::OK };
            let connected = api.connect(sandbox, read_json(body).await?).await;
            ("/sandboxes/{id}/connect", connected.map(|reply| body::json(status, &reply)))
        }
        ("POST", ["timeout"]) => (
            "/sandboxes/{id}/timeout",
            api.set_timeout(sandbox, read_json(body).await?).await.map(done),
        ),
        ("POST", ["pause"]) => {
            ("/sandboxes/{id}/pause", api.pause(sandbox, read_json(body).await?).await.map(done))
        }
        ("PUT", ["network"]) => (
            "/sandboxes/{id}/network",
            api.set_network(sandbox, read_json(body).await?).await.map(done),
        ),
        ("POST", ["fork"]) => {
            ("/sandboxes/{id}/fork", api.fork(sandbox, read_json(body).await?).await.map(created))
        }
        ("POST", ["snapshots"]) => (
            "/sandboxes/{id}/snapshots",
            api.snapshot(sandbox, read_json(body).await?).await.map(created),
        ),
        ("POST", ["rollback"]) => (
            "/sandboxes/{id}/rollback",
            api.roll_back(sandbox, read_json(body).await?).await.map(done),
        ),
        ("GET", ["metrics"]) => {
            ("/sandboxes/{id}/metrics", api.metrics(sandbox, query).await.map(ok))
        }
        _ => (visit.route, Err(no_route())),
    };
    visit.route = route;
    response
}

/// `path` is what follows `/templates`.
async fn serve_templates(
    api: Api,
    path: &[&str],
    head: &Parts,
    body: Incoming,
) -> Result<Response> {
    let query = head.uri.query().unwrap_or_default();
    let unsupported = |what| Err(bad_request(format_args!("{what} is not supported")));
    let (status, reply) = match (head.method.as_str(), path) {
        ("POST", []) => (StatusCode::ACCEPTED, api.announce_build(read_json(body).await?).await?),
        ("GET", [_, "files", hash]) => (StatusCode::CREATED, api.upload_link(hash, &head.headers)?),
        ("POST", [name, "builds", id]) => {
            api.start_build(name, id, read_json(body).await?)?;
            (StatusCode::ACCEPTED, json!({}))
        }
        ("GET", [name, "builds", id, "status"]) => {
            (StatusCode::OK, api.build_status(name, id, query).await?)
        }
        ("GET", ["aliases", name]) => (StatusCode::OK, api.find_alias(name).await?),
        (_, ["tags"] | [_, "tags"]) => return unsupported("listing or changing a build's tags"),
        ("DELETE", [name]) => return api.delete_template(name).await.map(|()| body::no_content()),
        _ => return unsupported("listing, describing or changing templates"),
    };
    Ok(body::json(status, &reply))
}

impl Api {
    async fn find(&self, id: &str) -> Result<SandboxInfo> {
        let missing = || Error::missing("sandbox", id);
        let address: Address = id.parse().map_err(|_| missing())?;
        if address.tenant != self.tenant.name {
            return Err(missing());
        }
        let target = GET_SANDBOX.at([&address.sandbox.to_string()]);
        let sandbox = self.tenant.monitor.call(target, &()).await?;
        sandbox.labels.contains_key(labels::TEMPLATE).then_some(sandbox).ok_or_else(missing)
    }

    /// What a client needs to use a sandbox.
    fn handle(&self, sandbox: &SandboxInfo) -> Value {
        let mut handle = self.summary(sandbox);
        handle["envdAccessToken"] = self.key.token(sandbox.id, Scope::Everything).into();
        handle["trafficAccessToken"] = self.key.token(sandbox.id, Scope::Traffic).into();
        handle["domain"] = self.gateway.domain.as_str().into();
        handle
    }

    fn details(&self, sandbox: &SandboxInfo) -> Value {
        let mut details = self.handle(sandbox);
        let on_timeout = if labels::is_set(sandbox, labels::AUTO_PAUSE) { "pause" } else { "kill" };
        let auto_resume = labels::is_set(sandbox, labels::AUTO_RESUME);
        details["lifecycle"] = json!({"onTimeout": on_timeout, "autoResume": auto_resume});
        details["network"] = network::describe(sandbox);
        details
    }

    fn summary(&self, sandbox: &SandboxInfo) -> Value {
        let address = Address { sandbox: sandbox.id, tenant: self.tenant.name.clone() };
        let label = |name| sandbox.labels.get(name);
        let mount = |it: &VolumeMount| json!({"name": it.name, "path": it.path});
        let mut metadata = sandbox.labels.clone();
        metadata.retain(|name, _| !name.starts_with(labels::PREFIX));
        json!({
            "sandboxID": address.to_string(),
            "templateID": label(labels::TEMPLATE),
            "clientID": "coppice",
            "envdVersion": ENVD_VERSION,
            "state": state(sandbox),
            "startedAt": label(labels::STARTED),
            "endAt": label(labels::END),
            "cpuCount": sandbox.vcpus,
            "memoryMB": sandbox.memory_mib,
            "diskSizeMB": sandbox.disk_mib.unwrap_or(0),
            "metadata": metadata,
            "volumeMounts": sandbox.volumes.iter().map(mount).collect::<Value>(),
            "pausedRetentionSeconds": null,
            "expiresAt": null,
        })
    }
}

fn state(sandbox: &SandboxInfo) -> &'static str {
    if labels::is_paused(sandbox) { "paused" } else { "running" }
}

fn parse_query<T: DeserializeOwned>(query: &str) -> Result<T> {
    serde_urlencoded::from_str(query).map_err(|error| bad_request(error).context("the query"))
}

/// Refuses a request that asks for what Coppice lacks, rather than give it something else.
fn refuse(feature: &str, asked: &Value) -> Result<()> {
    let is_empty = asked.is_null() || *asked == json!([]) || *asked == json!({});
    if is_empty { Ok(()) } else { Err(bad_request(format_args!("{feature} is not supported"))) }
}

/// A sandbox's memory is always kept with its disk.
fn check_keeps_memory(memory: Option<bool>) -> Result<()> {
    refuse("keeping the file system without the memory", &json!(memory.filter(|keep| !keep)))
}
