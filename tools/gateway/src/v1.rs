//! `/v1`: the monitor's own routes, but for those that reach its host.
//!
//! The monitor gets a request that is built anew from the operation and its parameters, so the two
//! cannot take one request for different things.

use coppice_api::routes::{self, Operation};
use coppice_api::{
    CreateRequest, Error, ErrorKind, ForkRequest, NetworkRequest, Result, bad_request, escape,
};
use http::StatusCode;
use http::header::{CONTENT_LENGTH, UPGRADE};
use hyper::upgrade::OnUpgrade;
use serde_json::json;

use crate::address::Address;
use crate::body::{self, Request, Response, read_json};
use crate::keys::Scope;
use crate::visit::{Caller, Visit};
use crate::{lease, monitor};

pub async fn serve(visit: &mut Visit, path: &[String], request: Request) -> Result<Response> {
    use Operation::*;

    let operation = Operation::find(request.method().as_str(), path);
    visit.route = operation.map_or(visit.route, Operation::template);
    let caller = visit.authenticate(request.headers())?;
    let Some(operation) = operation else {
        return serve_own(visit, &caller, path, &request).await;
    };
    let id = operation.parameters(path).first().copied().unwrap_or_default();
    visit.sandbox = id.parse().ok();
    let tenant = &caller.tenant;
    let request = match operation {
        CreateSandbox => {
            let mut request: CreateRequest = read_json(request.into_body()).await?;
            check_no_host_resource(request.vsock_path.is_some() || request.taps.is_some())?;
            check_no_host_resource(request.mounts.iter().flatten().next().is_some())?;
            request.network = request.network.map(|it| tenant.permit(it)).transpose()?;
            monitor::encode(&routes::CREATE_SANDBOX.at([]), &request)?
        }
        Fork => {
            let request: ForkRequest = read_json(request.into_body()).await?;
            check_no_host_resource(request.vsock_paths.is_some() || request.taps.is_some())?;
            tenant
                .check_can_fork(&tenant.monitor.call(routes::GET_SANDBOX.at([id]), &()).await?)?;
            monitor::encode(&routes::FORK.at([id]), &request)?
        }
        SetNetwork => {
            let mut request: NetworkRequest = read_json(request.into_body()).await?;
            request.network = tenant.permit(request.network)?;
            monitor::encode(&routes::SET_NETWORK.at([id]), &request)?
        }
        Lease => return lease::serve(visit, tenant, request).await,

        ListSandboxes | GetSandbox | UpdateSandbox | DeleteSandbox | Detach | Exec
        | StartProcess | ListProcesses | RemoveProcess | SignalProcess | Attach | RunCode
        | CallTool | ReadFile | WriteFile | Connect | Checkpoint | Rollback | FindSnapshot
        | Suspend | Verify | Console | ReadAudit | ListImages | ListSnapshots | GetSnapshot
        | DeleteSnapshot | Persist | StoreUsage | Metrics | ReadLogs | RemoveFile | ListFiles
        | StatFile | WaitForPort | Adopt | Diff | Patch | CreateVolume | ListVolumes
        | GetVolume | DeleteVolume | SetSecret | ListSecrets | DeleteSecret => {
            rebuild(operation, path, request)?
        }

        ExportDrive | ImportSnapshot | ListLayers | GetLayer | ReadLayer | StageLayer
        | ListBases | FindBase | CheckStore | BackUp | Shutdown | Inventory | Bundle | Unbundle
        | Wake | Supply => {
            let why = "a gateway does not do this: run it on the host, with COPPICE_URL unset";
            return Err(ErrorKind::Forbidden.because(why));
        }
    };
    visit.forward(&tenant.monitor.pool, request).await
}

/// The one route that a monitor lacks: where a sandbox's port is, and the token that opens it.
async fn serve_own(
    visit: &mut Visit,
    caller: &Caller,
    path: &[String],
    request: &Request,
) -> Result<Response> {
    let segments: Vec<_> = path.iter().map(String::as_str).collect();
    let ("GET", ["v1", "sandboxes", id, "ports", port]) =
        (request.method().as_str(), &segments[..])
    else {
        return Err(Error::missing(
            "route",
            &format!("{} {}", request.method(), request.uri().path()),
        ));
    };
    visit.route = Operation::Connect.template();
    let wrong = |_| bad_request(format_args!("a port is 1 to 65535, not {port:?}"));
    let port: std::num::NonZeroU16 = port.parse().map_err(wrong)?;
    let sandbox = caller.tenant.monitor.call(routes::GET_SANDBOX.at([id]), &()).await?.id;
    let address = Address { sandbox, tenant: caller.tenant.name.clone() };
    let gateway = visit.gateway();
    let scheme = if gateway.is_https { "https" } else { "http" };
    let url = format!("{scheme}://{port}-{address}.{}", gateway.domain);
    let token = caller.key.token(sandbox, Scope::Traffic);
    Ok(body::json(StatusCode::OK, &json!({"url": url, "token": token})))
}

fn check_no_host_resource(names_one: bool) -> Result<()> {
    let why =
        "a folder, a vsock path or a TAP is the host's, and cannot be named through a gateway";
    if names_one { Err(ErrorKind::Forbidden.because(why)) } else { Ok(()) }
}

fn rebuild(
    operation: Operation,
    path: &[String],
    request: Request,
) -> Result<http::Request<body::Body>> {
    let (mut head, body) = request.into_parts();
    let mut target: String = path.iter().map(|segment| format!("/{}", escape(segment))).collect();
    target.extend(head.uri.query().map(|query| format!("?{query}")));
    let mut rebuilt = monitor::request(operation.method(), &target);
    if let Some(length) = head.headers.remove(CONTENT_LENGTH) {
        rebuilt = rebuilt.header(CONTENT_LENGTH, length);
    }
    let upgrade = head.headers.remove(UPGRADE).zip(head.extensions.remove::<OnUpgrade>());
    if let Some((protocol, upgrade)) = upgrade {
        rebuilt = rebuilt.header(UPGRADE, protocol).extension(upgrade);
    }
    rebuilt.body(body::boxed(body)).map_err(bad_request)
}
