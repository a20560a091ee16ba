//! `/volumecontent`: a volume's files. Only a guest reads its disk, so `coppice-envd` serves them: in the
//! sandbox that writes the volume, or else in one that is made for the request.

use std::sync::Arc;
use std::time::Duration;

use coppice_api::routes::{CREATE_SANDBOX, DELETE_SANDBOX, GET_SANDBOX, GET_VOLUME};
use coppice_api::{
    CreateRequest, Error, ErrorKind, Result, SandboxId, VolumeMount, bad_request, escape, host,
};
use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::volumes::subject;
use crate::body::{self, Request, Response};
use crate::guest::{self, ENVD_PORT};
use crate::keys::Scope;
use crate::labels;
use crate::lease::OwnLease;
use crate::tenant::Tenant;
use crate::visit::{Visit, bearer};

/// Where a sandbox that is made for a request has the volume.
const MOUNT: &str = "/mnt/volume";
/// How long a request may hold such a sandbox, and so the volume.
const PASSING_LIMIT: Duration = Duration::from_secs(3600);
/// Of a reply that describes one file.
const MAX_REPLY: usize = 64 << 10;

/// Where a volume is mounted.
struct Place {
    sandbox: SandboxId,
    root: String,
    /// If the sandbox is only there for this request.
    passing: Option<Passing>,
}

/// A task that holds the sandbox, its lease and the volume's lock.
struct Passing {
    /// Dropping it ends them.
    in_use: oneshot::Sender<()>,
    ended: JoinHandle<Result<()>>,
}

/// `kind` is the last part of the route.
pub async fn serve(
    visit: &mut Visit,
    volume: &str,
    kind: &str,
    request: Request,
) -> Result<Response> {
    visit.route = "/volumecontent";
    let token = bearer(request.headers()).unwrap_or_default();
    let key = visit.gateway().keys.signer_of(token, &subject(volume));
    let key =
        key.ok_or_else(|| ErrorKind::Unauthorized.because("this needs the volume's token"))?;
    let tenant = visit.admit(key, Scope::Everything)?.tenant;
    if !["file", "dir", "path"].contains(&kind) {
        return Err(Error::missing("route", request.uri().path()));
    }
    let (head, body) = request.into_parts();
    let only_reads = head.method == Method::GET;
    let place = Place::find(&tenant, volume, only_reads).await?;
    visit.sandbox = Some(place.sandbox);

    // A second `root` in the client's query is refused.
    let query = head.uri.query().unwrap_or_default();
    let target = format!("/volume/{kind}?root={}&{query}", escape(&place.root));
    let uri = guest::uri(place.sandbox, ENVD_PORT, &target)?;
    let request = http::Request::builder().method(head.method).uri(uri).body(body::boxed(body));
    let (reply, body) = tenant.guests.envd.send(request.map_err(bad_request)?).await?.into_parts();
    let is_file = only_reads && kind == "file" && reply.status == StatusCode::OK;
    let body = if only_reads {
        body::holding(body::boxed(body), place)
    } else {
        let whole = Limited::new(body, MAX_REPLY).collect().await;
        let whole = whole.map_err(|error| ErrorKind::GuestFailed.because(error))?;
        place.leave().await?;
        body::whole(whole.to_bytes())
    };

    // None of the guest's headers is passed on.
    let mut response = Response::new(body);
    *response.status_mut() = reply.status;
    let content_type = if is_file { "application/octet-stream" } else { "application/json" };
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    Ok(response)
}

impl Place {
    async fn find(tenant: &Arc<Tenant>, volume: &str, only_reads: bool) -> Result<Self> {
        let lock: Box<dyn Send + Sync> = match only_reads {
            true => Box::new(tenant.volumes.read(volume).await?),
            false => Box::new(tenant.volumes.write(volume).await?),
        };
        if let Some(writer) = tenant.monitor.call(GET_VOLUME.at([volume]), &()).await?.writer {
            return Self::in_writer(tenant, volume, writer).await;
        }
        let lease = OwnLease::take(tenant).await?;
        let mount = VolumeMount { name: volume.into(), path: MOUNT.into(), read_only: only_reads };
        let request = CreateRequest {
            volumes: Some(vec![mount]),
            lease: Some(lease.id),
            ephemeral: Some(only_reads),
            labels: Some([("coppice".into(), "volume".into())].into()),
            ..CreateRequest::default()
        };
        let sandbox = tenant.monitor.call(CREATE_SANDBOX.at([]), &request).await?.id;
        let (in_use, released) = oneshot::channel();
        let tenant = tenant.clone();
        let ended = tokio::spawn(async move {
            let _held = (lease, lock);
            let _ = tokio::time::timeout(PASSING_LIMIT, released).await;
            tenant.monitor.call(DELETE_SANDBOX.at([&sandbox.to_string()]), &()).await
        });
        Ok(Self { sandbox, root: MOUNT.into(), passing: Some(Passing { in_use, ended }) })
    }

    async fn in_writer(tenant: &Tenant, volume: &str, id: SandboxId) -> Result<Self> {
        let writer = tenant.monitor.call(GET_SANDBOX.at([&id.to_string()]), &()).await?;
        let held = |why| {
            ErrorKind::Conflict
                .because(format_args!("the sandbox {id} writes this volume, and {why}"))
        };
        if !writer.labels.contains_key(labels::TEMPLATE) {
            return Err(held("was not made through E2B's routes"));
        } else if labels::is_paused(&writer) {
            return Err(held("is paused: resume it, or kill it"));
        }
        let mount = writer.volumes.into_iter().find(|mount| mount.name == volume);
        let root = mount.ok_or_else(|| held("is at a snapshot that has no copy of it"))?.path;
        Ok(Self { sandbox: id, root, passing: None })
    }

    /// What a passing sandbox wrote is the volume's when this returns.
    async fn leave(self) -> Result<()> {
        let Some(Passing { in_use, ended }) = self.passing else { return Ok(()) };
        drop(in_use);
        ended.await.map_err(host("save the volume"))?
    }
}
