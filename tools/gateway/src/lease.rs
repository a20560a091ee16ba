//! A lease that the gateway holds for a client, or for itself.
//!
//! The client's side of it is an upgraded connection, since a proxy on the way may share or close any
//! other kind. And neither a network's hiccup nor the gateway's death may delete the client's
//! sandboxes, so the lease waits to be taken up again.

use std::time::Duration;

use coppice_api::frames::{Kind, PROTOCOL};
use coppice_api::routes::LEASE;
use coppice_api::{LeaseId, LeaseInfo, LeaseRequest, Result, bad_request};
use http::StatusCode;
use http::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncWriteExt};
use tokio::task::JoinHandle;

use crate::body::{Body, Request, Response, read_json};
use crate::monitor::{decode, encode, unavailable};
use crate::tenant::Tenant;
use crate::visit::Visit;

/// How long it waits if the client's connection has closed, and after any other end.
const AFTER_THE_CLIENT: Duration = Duration::from_secs(30);
const OTHERWISE: Duration = Duration::from_secs(600);

/// It ends when it is dropped.
pub struct OwnLease {
    pub id: LeaseId,
    _connection: SendRequest<Body>,
}

impl OwnLease {
    pub async fn take(tenant: &Tenant) -> Result<Self> {
        let (mut monitor, _) = connect(tenant).await?;
        let id = ask(&mut monitor, None, Duration::ZERO).await?.id;
        Ok(Self { id, _connection: monitor })
    }
}

pub async fn serve(visit: &mut Visit, tenant: &Tenant, mut request: Request) -> Result<Response> {
    let not_upgraded =
        || bad_request(format_args!("a gateway's lease needs `Upgrade: {PROTOCOL}`"));
    let client = request.extensions_mut().remove::<OnUpgrade>().ok_or_else(not_upgraded)?;
    let LeaseRequest { id, .. } = read_json(request.into_body()).await?;
    let (mut monitor, monitors_end) = connect(tenant).await?;
    let lease = ask(&mut monitor, id, OTHERWISE).await?;
    let draining = visit.gateway().draining.clone();
    visit.after_upgrade(async move {
        let mut client = TokioIo::new(client.await.map_err(io::Error::other)?);
        client.write_all(&Kind::Stdout.frame(&serde_json::to_vec(&lease)?)).await?;
        client.flush().await?;
        let mut sink = io::sink();
        tokio::select! {
            _ = io::copy(&mut client, &mut sink) => {
                ask(&mut monitor, Some(lease.id), AFTER_THE_CLIENT).await.map_err(io::Error::other)?;
            }
            _ = monitors_end => {}
            () = draining.cancelled() => {}
        }
        Ok(())
    });

    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static(PROTOCOL));
    Ok(response)
}

/// A connection of its own, and the task that ends with that.
async fn connect(tenant: &Tenant) -> Result<(SendRequest<Body>, JoinHandle<hyper::Result<()>>)> {
    let stream = TokioIo::new(tenant.monitor.process.connect().await?);
    let (monitor, connection) = http1::handshake(stream).await.map_err(unavailable)?;
    Ok((monitor, tokio::spawn(connection)))
}

async fn ask(
    monitor: &mut SendRequest<Body>,
    id: Option<LeaseId>,
    linger: Duration,
) -> Result<LeaseInfo> {
    let request = LeaseRequest { id, linger_ms: Some(linger.as_millis() as u64) };
    monitor.ready().await.map_err(unavailable)?;
    let response = monitor.send_request(encode(&LEASE.at([]), &request)?).await;
    decode(response.map_err(unavailable)?).await
}
