//! A request that can be sent again, for as long as no node has begun on it.

use std::sync::Arc;

use bytes::Bytes;
use coppice_api::{Result, bad_request, json};
use coppice_gateway::body::{self, Body, Request, Response};
use coppice_gateway::monitor;
use coppice_gateway::proxy::{Tunnel, remove_hop_by_hop};
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_LENGTH, EXPECT, HeaderMap, HeaderValue};
use http::{Method, StatusCode};
use http_body_util::{BodyStream, StreamBody};
use hyper::body::{Body as _, Incoming};
use hyper::upgrade::OnUpgrade;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use crate::server::read_body;

/// A body of up to this size is kept. A larger one waits until a node asks for it.
const SMALL: u64 = 64 << 10;

pub struct Replay {
    method: Method,
    target: String,
    headers: HeaderMap,
    payload: Payload,
    upgrade: Option<OnUpgrade>,
}

enum Payload {
    Kept(Bytes),
    Waiting(Arc<Mutex<Option<Incoming>>>),
}

impl Replay {
    /// With `keeps_any`, the body is read whatever its size.
    pub async fn of(request: Request, keeps_any: bool) -> Result<Self> {
        let (mut head, body) = request.into_parts();
        let upgrade = head.extensions.remove::<OnUpgrade>();
        remove_hop_by_hop(&mut head.headers, upgrade.is_some());
        let payload = match body.size_hint().exact() {
            length if keeps_any || length.is_some_and(|length| length <= SMALL) => {
                head.headers.remove(CONTENT_LENGTH);
                Payload::Kept(read_body(body).await?)
            }
            _ => Payload::Waiting(Arc::new(Some(body).into())),
        };
        let target = head.uri.path_and_query().map_or("/", |target| target.as_str()).into();
        Ok(Self { method: head.method, target, headers: head.headers, payload, upgrade })
    }

    /// One of the router's own, with no body.
    pub fn bare(method: Method, target: String) -> Self {
        let payload = Payload::Kept(Bytes::new());
        Self { method, target, headers: HeaderMap::new(), payload, upgrade: None }
    }

    /// Its path and query.
    pub fn target(&self) -> &str {
        &self.target
    }

    pub fn set_target(&mut self, target: String) {
        self.target = target;
    }

    /// Whether it does no harm to carry it out twice.
    pub fn is_harmless(&self) -> bool {
        self.method == Method::GET && matches!(self.payload, Payload::Kept(_))
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        let Payload::Kept(bytes) = &self.payload else {
            return Err(bad_request("the body is too long"));
        };
        json::parse(bytes)
            .map_err(|why| bad_request(format_args!("the request's body is wrong: {why}")))
    }

    pub fn set_json(&mut self, value: &impl Serialize) -> Result<()> {
        self.payload = Payload::Kept(serde_json::to_vec(value).map_err(bad_request)?.into());
        Ok(())
    }

    /// The request for one more try.
    pub fn attempt(&self) -> Result<http::Request<Body>> {
        let request = monitor::request(self.method.as_str(), &self.target).body(Body::default());
        let mut request = request.map_err(bad_request)?;
        request.headers_mut().clone_from(&self.headers);
        match &self.payload {
            Payload::Kept(bytes) => *request.body_mut() = body::whole(bytes.clone()),
            Payload::Waiting(body) => {
                let asked_for = Arc::new(Notify::new());
                let theirs = asked_for.clone();
                hyper::ext::on_informational(&mut request, move |_| theirs.notify_one());
                request.headers_mut().insert(EXPECT, HeaderValue::from_static("100-continue"));
                let body = body.clone();
                let taken = stream::once(async move {
                    asked_for.notified().await;
                    stream::iter(body.lock().take()).flat_map(BodyStream::new)
                });
                *request.body_mut() = body::boxed(StreamBody::new(taken.flatten()));
            }
        }
        Ok(request)
    }

    /// A node's reply, as the reply to this request.
    pub fn relay(self, mut response: http::Response<Incoming>) -> Response {
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if let Some(client) = self.upgrade.filter(|_| is_upgrade) {
            tokio::spawn(Tunnel { client, server: hyper::upgrade::on(&mut response) }.run());
        }
        remove_hop_by_hop(response.headers_mut(), is_upgrade);
        response.map(body::boxed)
    }
}
