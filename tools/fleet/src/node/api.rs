//! What a node answers to its peers.

use std::sync::Arc;

use coppice_api::{Error, Result, SnapshotId, Subject, bad_request, host};
use coppice_gateway::body::{self, BoxError, Request, Response};
use coppice_gateway::{fault, tenant_name};
use futures_util::stream;
use http::HeaderValue;
use http_body_util::StreamBody;
use hyper::body::Frame;
use tokio_util::sync::CancellationToken;

use super::Node;
use super::departures::Purpose;
use crate::members::StoreId;
use crate::messages::*;
use crate::peer::parse_header;
use crate::placement::Offer;
use crate::server::bare;

impl Node {
    pub(super) async fn answer(
        self: Arc<Self>,
        request: Request,
        hang_up: CancellationToken,
    ) -> Response {
        if parse_header::<StoreId>(request.headers(), STORE) != Some(self.store) {
            return bare(CLOSED);
        }
        let tenant: String = parse_header(request.headers(), TENANT).unwrap_or_default();
        let answered = match tenant_name(&tenant) {
            Ok(tenant) => self.dispatch(&tenant, request, hang_up).await,
            Err(error) => Err(bad_request(error)),
        };
        let mut response = answered.unwrap_or_else(|error| fault(&error));
        let headers = response.headers_mut();
        headers.insert(LATEST_ENTRY, self.members().latest_entry().into());
        if let Some(when) =
            self.tenant(&tenant).and_then(|tenant| tenant.memory.lock().last_departure)
        {
            headers.insert(LAST_DEPARTURE, HeaderValue::from(when.elapsed().as_millis() as u64));
        }
        response
    }

    async fn dispatch(
        self: &Arc<Self>,
        tenant: &str,
        request: Request,
        hang_up: CancellationToken,
    ) -> Result<Response> {
        match request.uri().path() {
            path if path.starts_with("/v1/") => self.forward(tenant, request, hang_up).await,
            path if path == PING.path => Ok(PING.reply(&())),
            path if path == OFFER.path && self.is_draining() => Ok(bare(CLOSED)),
            path if path == OFFER.path => {
                Ok(OFFER.reply(&self.offer(tenant, OFFER.read(request).await?).await?))
            }
            path if path == CLAIM.path => {
                let name = format!("{tenant}/{}", CLAIM.read(request).await?);
                let claim = self.names.get(name).close().await;
                let endless =
                    StreamBody::new(stream::pending::<Result<Frame<bytes::Bytes>, BoxError>>());
                Ok(Response::new(body::holding(body::boxed(endless), claim)))
            }
            path if path == SEND.path => {
                let Dispatch { subject, to } = SEND.read(request).await?;
                let Some(tenant) = self.tenant(tenant) else { return Ok(bare(NOT_HERE)) };
                let was_here = self.send(&tenant, subject, to, Purpose::Needed).await?;
                Ok(if was_here { SEND.reply(&()) } else { bare(NOT_HERE) })
            }
            path if path == RECEIVE.path => {
                let arrival = RECEIVE.read(request).await?;
                let received =
                    tokio::spawn(self.clone().receive(self.admit_tenant(tenant)?, arrival));
                Ok(RECEIVE.reply(&received.await.map_err(host("take a sandbox"))??))
            }
            path if path == WHICH.path => {
                Ok(WHICH.reply(&self.which(tenant, WHICH.read(request).await?).await?))
            }
            path => Err(Error::missing("route", path)),
        }
    }

    /// The asking tenant's share is as it is now, and the others' as it was a moment ago.
    pub(super) async fn offer(&self, tenant: &str, snapshot: Option<SnapshotId>) -> Result<Offer> {
        let Some(tenant) = self.tenant(tenant) else { return Ok(self.last_offer()) };
        tenant.measure().await?;
        let has_snapshot = match snapshot {
            Some(id) => tenant.has(Subject::Snapshot(id)).await?,
            None => false,
        };
        Ok(Offer { has_snapshot, ..self.last_offer() })
    }

    /// Each monitor's budget is by default the whole of the pod's.
    pub(super) fn last_offer(&self) -> Offer {
        let usages: Vec<_> =
            self.tenants().iter().map(|tenant| tenant.memory.lock().usage.clone()).collect();
        let running = usages.iter().map(|usage| usage.running).sum();
        let used: u64 = usages.iter().map(|usage| usage.memory_bytes).sum();
        let budget = usages.iter().map(|usage| usage.max_memory_bytes).max().unwrap_or(0);
        // From half of its budget on, a monitor starts no VM unless it can suspend another.
        Offer::new(running, self.flags.capacity.get(), used as f64 / (budget / 2).max(1) as f64)
    }
}
