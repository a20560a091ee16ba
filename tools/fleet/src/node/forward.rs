//! Passing a gateway's request on to a monitor.

use std::sync::Arc;
use std::time::Duration;

use coppice_api::routes::{self, Operation, Target};
use coppice_api::{
    CheckpointRequest, CreateRequest, Error, ErrorKind, ForkRequest, Result, Subject, bad_request,
    json,
};
use coppice_gateway::body::{self, Request, Response};
use coppice_gateway::{monitor, segments};
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use super::Node;
use super::gates::Pass;
use super::tenant::{Tenant, optional};
use crate::messages::{CLOSED, MOVED_TO, NOT_HERE};
use crate::server::{bare, read_body};

/// How long a request waits for a move to end.
const PATIENCE: Duration = Duration::from_secs(300);

impl Node {
    pub(super) async fn forward(
        self: &Arc<Self>,
        tenant: &str,
        request: Request,
        hang_up: CancellationToken,
    ) -> Result<Response> {
        use Operation::*;
        let path = segments(request.uri());
        let operation = Operation::find(request.method().as_str(), &path);
        let operation = operation.ok_or_else(|| Error::missing("route", request.uri().path()))?;
        let id = operation.parameters(&path).first().copied().unwrap_or_default();
        match operation {
            CreateSandbox => return self.create(tenant, read_json(request).await?).await,
            ListImages => return Ok(body::json(StatusCode::OK, &self.list_images().await?)),
            _ => {}
        }
        let Some(tenant) = self.tenant(tenant) else { return Ok(bare(NOT_HERE)) };
        match operation {
            GetSandbox => {
                match optional(tenant.monitor.call(routes::GET_SANDBOX.at([id]), &()).await)? {
                    Some(info) => Ok(body::json(StatusCode::OK, &info)),
                    None => Ok(not_here(&tenant, id)),
                }
            }
            DeleteSnapshot | Persist => {
                let subject = id.parse().map_err(bad_request)?;
                let _pass = enter(&tenant, subject, hang_up).await?;
                let response = pass_on(&tenant, request, None).await?;
                if operation == DeleteSnapshot && response.status().is_success() {
                    self.withdraw_soon(&tenant, subject).await;
                }
                Ok(response)
            }
            _ if operation.template().starts_with("/v1/sandboxes/") => {
                self.forward_to_sandbox(&tenant, operation, id, request, hang_up).await
            }
            _ => pass_on(&tenant, request, None).await,
        }
    }

    async fn forward_to_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        operation: Operation,
        id_or_name: &str,
        request: Request,
        hang_up: CancellationToken,
    ) -> Result<Response> {
        use Operation::*;
        let subject = match id_or_name.parse() {
            Ok(id) => Subject::Sandbox(id),
            Err(_) => match optional(
                tenant.monitor.call(routes::GET_SANDBOX.at([id_or_name]), &()).await,
            )? {
                Some(info) => Subject::Sandbox(info.id),
                None => return Ok(not_here(tenant, id_or_name)),
            },
        };
        let pass = enter(tenant, subject, hang_up.clone()).await?;
        if !tenant.has(subject).await? {
            return Ok(not_here(tenant, id_or_name));
        }
        if !matches!(operation, DeleteSandbox | Fork | FindSnapshot | Console | Suspend) {
            self.mark_stale(tenant, subject, &pass).await?;
        }

        let id = subject.to_string();
        match operation {
            DeleteSandbox => {
                tenant.monitor.call(routes::DELETE_SANDBOX.at([&id]), &()).await?;
                self.withdraw_soon(tenant, subject).await;
                Ok(body::no_content())
            }
            Checkpoint => {
                let wanted: CheckpointRequest = read_json(request).await?;
                tenant.open_lease(wanted.lease).await?;
                send(tenant, routes::CHECKPOINT.at([&id]), &wanted).await
            }
            Fork => {
                let wanted: ForkRequest = read_json(request).await?;
                tenant.open_lease(wanted.lease).await?;
                let room = self.offer(&tenant.name, None).await?.room;
                let fork = tenant.monitor.call(routes::FORK.at([&id]), &wanted).await?;
                drop(pass);
                if wanted.suspended != Some(true) {
                    self.spill(tenant, fork.sandboxes.get(room..).unwrap_or_default()).await;
                }
                Ok(body::json(StatusCode::OK, &fork))
            }
            _ => pass_on(tenant, request, Some((pass, hang_up))).await,
        }
    }

    async fn create(self: &Arc<Self>, tenant: &str, mut wanted: CreateRequest) -> Result<Response> {
        let _admission = self.admissions.read().await;
        if self.is_draining() {
            return Ok(bare(CLOSED));
        }
        let tenant = self.admit_tenant(tenant)?;
        if wanted.snapshot.is_none() {
            self.use_fleets_image(&tenant, &mut wanted).await?;
        }
        tenant.open_lease(wanted.lease).await?;
        send(&tenant, routes::CREATE_SANDBOX.at([]), &wanted).await
    }
}

async fn enter(tenant: &Tenant, subject: Subject, hang_up: CancellationToken) -> Result<Pass> {
    let late = |_| {
        ErrorKind::Unavailable
            .because(format_args!("{subject} is still on its way to another node"))
    };
    tokio::time::timeout(PATIENCE, tenant.gates.get(subject).enter(hang_up)).await.map_err(late)
}

fn not_here(tenant: &Tenant, id_or_name: &str) -> Response {
    let mut response = bare(NOT_HERE);
    let moved_to = tenant.memory.lock().forwarding.get(id_or_name).map(ToString::to_string);
    if let Some(store) = moved_to.and_then(|store| HeaderValue::try_from(store).ok()) {
        response.headers_mut().insert(MOVED_TO, store);
    }
    response
}

async fn read_json<T: DeserializeOwned>(request: Request) -> Result<T> {
    let parsed = json::parse(&read_body(request.into_body()).await?);
    parsed.map_err(|why| bad_request(format_args!("the request's body is wrong: {why}")))
}

async fn send<Q: Serialize, R>(
    tenant: &Tenant,
    target: Target<Q, R>,
    request: &Q,
) -> Result<Response> {
    Ok(tenant.monitor.pool.forward(monitor::encode(&target, request)?).await?.0)
}

/// A pass is kept to the end of the reply, or of the stream that follows that.
async fn pass_on(
    tenant: &Tenant,
    request: Request,
    pass: Option<(Pass, CancellationToken)>,
) -> Result<Response> {
    let mut request = request.map(body::boxed);
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    *request.uri_mut() = format!("http://localhost{target}").parse().map_err(bad_request)?;
    match (tenant.monitor.pool.forward(request).await?, pass) {
        ((response, Some(tunnel)), Some((pass, hang_up))) => {
            tokio::spawn(async move {
                let _pass = pass;
                hang_up.run_until_cancelled(tunnel.run()).await
            });
            Ok(response)
        }
        ((response, _), pass) => Ok(response.map(|body| body::holding(body, pass))),
    }
}
