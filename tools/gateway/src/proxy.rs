//! Passing HTTP on: pools of connections, and upgrades.

use std::error::Error as _;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use coppice_api::{Error, ErrorKind, Result};
use http::header::{CONNECTION, HeaderMap, HeaderValue, UPGRADE};
use http::{StatusCode, Uri};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{self, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::body::{self, Body, Response};

/// The most that one connection buffers in each direction, and so the longest head.
pub const BUFFER: usize = 128 << 10;
const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// How long a client may go on sending once its stream has ended.
const LAST_WORDS: Duration = Duration::from_secs(10);
/// They describe one connection, and not the message.
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "te",
    "transfer-encoding",
    "upgrade",
    "expect",
];

pub(crate) type Connecting = Pin<Box<dyn Future<Output = Result<TokioIo<UnixStream>>> + Send>>;

/// Sends requests on connections that it makes as it needs them, and keeps for each host.
#[derive(Clone)]
pub struct Pool {
    client: legacy::Client<Connector, Body>,
    /// Whose fault a broken connection is, and what is said of it.
    broken: (ErrorKind, &'static str),
}

#[derive(Clone)]
struct Connector(Arc<dyn Fn(Uri) -> Connecting + Send + Sync>);

/// The two sides of a request that has been upgraded.
pub struct Tunnel {
    /// The side that asked.
    pub client: OnUpgrade,
    /// The side that agreed.
    pub server: OnUpgrade,
}

impl Pool {
    pub(crate) fn new(
        most_idle: usize,
        broken: (ErrorKind, &'static str),
        connect: impl Fn(Uri) -> Connecting + Send + Sync + 'static,
    ) -> Self {
        let mut builder = legacy::Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_LIMIT);
        builder.pool_max_idle_per_host(most_idle).http1_max_buf_size(BUFFER);
        builder.http1_title_case_headers(true);
        Self { client: builder.build(Connector(Arc::new(connect))), broken }
    }

    /// Dropping the future or the reply's body hangs up.
    pub async fn send(&self, request: http::Request<Body>) -> Result<http::Response<Incoming>> {
        self.client.request(request).await.map_err(|error| self.explain(&error))
    }

    fn explain(&self, error: &legacy::Error) -> Error {
        let cause = error.source().unwrap_or(error);
        if let Some(refusal) = cause.downcast_ref::<Error>() {
            return refusal.kind().because(refusal);
        }
        match cause.downcast_ref::<hyper::Error>() {
            Some(cause) if cause.is_user() => ErrorKind::BadRequest.because(cause),
            _ => self.broken.0.because(format_args!("{}: {cause}", self.broken.1)),
        }
    }

    /// Sends a client's request. If both sides agree on an upgrade, the tunnel is still to be run.
    pub async fn forward(
        &self,
        mut request: http::Request<Body>,
    ) -> Result<(Response, Option<Tunnel>)> {
        let client = request.extensions_mut().remove::<OnUpgrade>();
        remove_hop_by_hop(request.headers_mut(), client.is_some());
        *request.version_mut() = http::Version::HTTP_11;
        let mut response = self.send(request).await?;
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let server = hyper::upgrade::on(&mut response);
        remove_hop_by_hop(response.headers_mut(), is_upgrade);
        *response.version_mut() = http::Version::HTTP_11;
        let tunnel = client.filter(|_| is_upgrade).map(|client| Tunnel { client, server });
        Ok((response.map(body::boxed), tunnel))
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<UnixStream>;
    type Error = Error;
    type Future = Connecting;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Connecting {
        (self.0)(uri)
    }
}

impl Tunnel {
    /// Ends when the server has no more to say.
    pub async fn run(self) -> io::Result<()> {
        let (client, server) =
            tokio::try_join!(self.client, self.server).map_err(io::Error::other)?;
        let (mut from_client, mut to_client) = io::split(TokioIo::new(client));
        let (mut from_server, mut to_server) = io::split(TokioIo::new(server));
        let mut upward = std::pin::pin!(async {
            let _ = io::copy(&mut from_client, &mut to_server).await;
            let _ = to_server.shutdown().await;
            // Closing with input unread would reset the connection, and lose the server's last bytes.
            let _ = io::copy(&mut from_client, &mut io::sink()).await;
        });
        let mut downward = std::pin::pin!(async {
            io::copy(&mut from_server, &mut to_client).await?;
            to_client.shutdown().await
        });
        tokio::select! {
            () = &mut upward => downward.await,
            sent = &mut downward => {
                sent?;
                Ok(tokio::time::timeout(LAST_WORDS, upward).await?)
            }
        }
    }
}

/// Leaves only the headers that are about the message, and those of an upgrade.
pub fn remove_hop_by_hop(headers: &mut HeaderMap, is_upgrade: bool) {
    let protocol = headers.get(UPGRADE).filter(|_| is_upgrade).cloned();
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
    if let Some(protocol) = protocol {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}
