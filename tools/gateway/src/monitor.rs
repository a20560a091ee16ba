//! A typed client of one tenant's monitor, which starts that when it is not there.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use coppice_api::frames::PROTOCOL;
use coppice_api::routes::{Empty, Frames, Target};
use coppice_api::{Error, ErrorKind, Fault, Result, bad_request, host};
use http::header::{CONNECTION, CONTENT_LENGTH, UPGRADE};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

use crate::body::{self, Body};
use crate::launch::Launcher;
use crate::proxy::Pool;

/// Each takes a thread of the monitor's.
const MOST_IDLE: usize = 64;
/// A list of 100,000 sandboxes fits.
const MAX_REPLY: usize = 256 << 20;
const BROKEN: &str =
    "the monitor ended during this request, which may have been carried out in part";

/// A client of it.
#[derive(Clone)]
pub struct Monitor {
    /// For requests that are passed on as they are.
    pub pool: Pool,
    /// For a connection of one's own.
    pub process: Arc<Process>,
}

/// How to reach the monitor's process, and how to start one.
pub struct Process {
    socket: PathBuf,
    start: Box<dyn Fn() -> anyhow::Result<()> + Send + Sync>,
    starting: Arc<tokio::sync::Mutex<()>>,
}

impl Monitor {
    /// It is started with `flags` at the first request that finds none.
    pub fn new(launcher: Arc<Launcher>, tenant: String, flags: Vec<String>) -> Self {
        let process = Arc::new(Process {
            socket: launcher.monitors.socket(&tenant),
            start: Box::new(move || {
                let failed =
                    |error: &_| tracing::error!(tenant, "cannot start the monitor: {error:#}");
                launcher.monitors.start(&tenant, &flags).inspect_err(failed)
            }),
            starting: Arc::default(),
        });
        let theirs = process.clone();
        let pool = Pool::new(MOST_IDLE, (ErrorKind::Unavailable, BROKEN), move |_| {
            let process = theirs.clone();
            Box::pin(async move { process.connect().await.map(TokioIo::new) })
        });
        Self { pool, process }
    }

    /// Sends a request, and waits for its reply.
    pub async fn call<Q: Serialize, R: DeserializeOwned>(
        &self,
        target: Target<Q, R>,
        request: &Q,
    ) -> Result<R> {
        decode(self.pool.send(encode(&target, request)?).await?).await
    }

    /// Sends a request that has only the streaming form.
    pub(crate) async fn open(&self, target: Target<Empty, Frames>) -> Result<TokioIo<Upgraded>> {
        let request = request(target.method, &target.path)
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, PROTOCOL)
            .body(Body::default());
        let response = self.pool.send(request.map_err(bad_request)?).await?;
        if response.status() != http::StatusCode::SWITCHING_PROTOCOLS {
            return Err(refusal(&read(response).await?));
        }
        hyper::upgrade::on(response).await.map(TokioIo::new).map_err(unavailable)
    }
}

impl Process {
    /// Where it listens.
    pub fn socket(&self) -> &std::path::Path {
        &self.socket
    }

    /// Connects, after starting it if need be.
    pub async fn connect(self: &Arc<Self>) -> Result<UnixStream> {
        if let Ok(stream) = self.connect_if_running().await {
            return Ok(stream);
        }
        let turn = self.starting.clone().lock_owned().await;
        if let Ok(stream) = self.connect_if_running().await {
            return Ok(stream);
        }
        let this = self.clone();
        let start = move || {
            let _turn = turn;
            (this.start)()
        };
        // The cause has the host's paths in it.
        match tokio::task::spawn_blocking(start).await {
            Ok(Ok(())) => self.connect_if_running().await.map_err(unavailable),
            _ => Err(unavailable("it cannot be started. The gateway's log has the cause")),
        }
    }

    pub(crate) async fn connect_if_running(&self) -> std::io::Result<UnixStream> {
        let socket = self.socket.clone();
        // It blocks while the monitor's backlog is full.
        let stream =
            tokio::task::spawn_blocking(move || coppice_client::connect(&socket)).await??;
        stream.set_nonblocking(true)?;
        UnixStream::from_std(stream)
    }
}

/// The head of a request.
pub fn request(method: &str, path: &str) -> http::request::Builder {
    http::Request::builder().method(method).uri(format!("http://localhost{path}"))
}

/// A request of JSON, or with `&()` of nothing.
pub fn encode<Q: Serialize, R>(target: &Target<Q, R>, body: &Q) -> Result<http::Request<Body>> {
    let json = serde_json::to_vec(body).map_err(host("encode a request"))?;
    let json = if json == b"null" { Vec::new() } else { json };
    let request = request(target.method, &target.path).header(CONTENT_LENGTH, json.len());
    request.body(body::whole(json)).map_err(bad_request)
}

/// What a reply says, or else its error.
pub async fn decode<R: DeserializeOwned>(response: http::Response<Incoming>) -> Result<R> {
    let is_success = response.status().is_success();
    let json = read(response).await?;
    if !is_success {
        return Err(refusal(&json));
    }
    let json: &[u8] = if json.is_empty() { b"null" } else { &json };
    serde_json::from_slice(json).map_err(host("read the monitor's reply"))
}

/// A whole reply, within a limit.
pub async fn read(response: http::Response<Incoming>) -> Result<Bytes> {
    let body = Limited::new(response.into_body(), MAX_REPLY).collect().await;
    Ok(body.map_err(unavailable)?.to_bytes())
}

/// The error that a reply holds.
pub fn refusal(json: &[u8]) -> Error {
    serde_json::from_slice::<Fault>(json).map_or_else(host("read the monitor's reply"), Into::into)
}

pub(crate) fn unavailable(cause: impl std::fmt::Display) -> Error {
    ErrorKind::Unavailable.because(format_args!("the monitor does not answer: {cause}"))
}
