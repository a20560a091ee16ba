//! Serving HTTP, to peers and on plain sockets.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use coppice_api::bad_request;
use coppice_gateway::body::{self, Request, Response};
use coppice_gateway::listener::{accept, listen};
use coppice_gateway::proxy::BUFFER;
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::messages::{Message, PEER_PORT};
use crate::peer::KEEPALIVE;

/// A parcel as large as its manifest may be fits.
const LARGEST_BODY: usize = 16 << 20;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

/// Serves those who have a certificate of the fleet's. `handle` gets a token that hangs up on them.
pub fn serve_peers<F>(
    ip: IpAddr,
    tls: TlsAcceptor,
    handle: impl Fn(Request, CancellationToken) -> F + Clone + Send + Sync + 'static,
) -> Result<()>
where
    F: Future<Output = Response> + Send + 'static,
{
    let listener = listen(SocketAddr::new(ip, PEER_PORT))?;
    tokio::spawn(async move {
        loop {
            let (stream, _) = accept(&listener).await;
            let tls = tls.clone();
            let handle = handle.clone();
            tokio::spawn(async move {
                stream.set_nodelay(true)?;
                SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
                let stream = tokio::time::timeout(HANDSHAKE_LIMIT, tls.accept(stream)).await??;
                let hang_up = CancellationToken::new();
                let theirs = hang_up.clone();
                let conversation = converse(stream, move |request| handle(request, theirs.clone()));
                hang_up.run_until_cancelled(conversation).await;
                std::io::Result::Ok(())
            });
        }
    });
    Ok(())
}

/// Answers one connection's requests, until it closes or is upgraded.
pub async fn converse<F: Future<Output = Response> + Send + 'static>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    handle: impl Fn(Request) -> F + Send,
) {
    let service = service_fn(move |request| {
        let response = handle(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut server = http1::Builder::new();
    server.max_buf_size(BUFFER).header_read_timeout(None);
    // A client that goes away is no news.
    let _ = server.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}

pub async fn read_body(body: Incoming) -> coppice_api::Result<Bytes> {
    let read = Limited::new(body, LARGEST_BODY).collect().await;
    Ok(read
        .map_err(|error| bad_request(format_args!("cannot read a body of up to 16 MiB: {error}")))?
        .to_bytes())
}

impl<Q: DeserializeOwned, R: Serialize> Message<Q, R> {
    pub async fn read(&self, request: Request) -> coppice_api::Result<Q> {
        serde_json::from_slice(&read_body(request.into_body()).await?).map_err(bad_request)
    }

    pub fn reply(&self, reply: &R) -> Response {
        body::json(StatusCode::OK, reply)
    }
}

/// A reply that is only a status.
pub fn bare(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}
