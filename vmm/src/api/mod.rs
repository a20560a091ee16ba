//! The control socket: it parses requests, calls the library, and nothing more.

mod audit;
mod body;
mod bridge;
mod calls;
mod connections;
mod files;
mod firecracker;
mod frames;
mod http;
mod server;
mod store;
mod tools;
mod v1;

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use coppice_vmm::{Dispatcher, Error, ErrorKind, Tenant};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Exit;
use crate::flags::Flags;
pub use bridge::BRIDGE;
use connections::Connections;
pub use firecracker::FIRECRACKER_VERSION;
use http::{Request, Response};
pub use server::{HTTP, Socket};

/// The sandbox that Firecracker's routes address.
pub const DEFAULT: &str = "default";

type Result<T = Response> = std::result::Result<T, Error>;

pub struct Api {
    tenant: Tenant,
    tools: Dispatcher,
    bridge_sandbox: String,
    instance_id: String,
    /// What `default` will be, until it is started.
    draft: parking_lot::Mutex<firecracker::Draft>,
    boot_timer: bool,
    max_payload: usize,
    max_metadata: usize,
    metadata_turn: parking_lot::Mutex<()>,
    metrics: firecracker::Metrics,
    connections: Arc<Connections>,
    exit: Sender<Exit>,
}

impl Api {
    pub fn new(
        tenant: Tenant,
        tools: Dispatcher,
        flags: &Flags,
        exit: Sender<Exit>,
    ) -> Result<Arc<Self>> {
        let api = Arc::new_cyclic(|api| Self {
            tenant,
            tools,
            bridge_sandbox: flags.bridge_sandbox.clone(),
            instance_id: flags.id.clone(),
            draft: Default::default(),
            boot_timer: flags.boot_timer,
            connections: Arc::new(Connections::within_limits()),
            max_payload: flags.http_api_max_payload_size,
            max_metadata: flags.mmds_size_limit.unwrap_or(flags.http_api_max_payload_size),
            metadata_turn: Default::default(),
            metrics: firecracker::Metrics::new(api.clone(), flags),
            exit,
        });
        api.draft.lock().cow_drives = flags.cow_drives;
        if let Some(path) = &flags.metrics_path {
            api.metrics.open(path.clone().into())?;
        }
        Ok(api)
    }

    fn handle(&self, request: &Request, client: &UnixStream) -> Response {
        let path: Vec<_> = request.path.iter().map(String::as_str).collect();
        let (result, ours) = match path.as_slice() {
            ["v1", rest @ ..] => (self.v1(request, rest, client), true),
            path => (self.serve_firecracker(request, path), false),
        };
        result.unwrap_or_else(|error| fault(&error, ours))
    }
}

/// Only on our own routes does the status follow the error.
fn fault(error: &Error, ours: bool) -> Response {
    let (status, code) = classify(error.kind());
    Response::fault(if ours { status } else { 400 }, code, &error.to_string())
}

fn classify(kind: ErrorKind) -> (u16, &'static str) {
    match kind {
        ErrorKind::BadRequest => (400, "bad_request"),
        ErrorKind::NotFound => (404, "not_found"),
        ErrorKind::Conflict => (409, "conflict"),
        ErrorKind::WrongState => (409, "wrong_state"),
        ErrorKind::InterruptedByRollback => (409, "interrupted_by_rollback"),
        ErrorKind::Cancelled => (409, "cancelled"),
        ErrorKind::OverBudget => (429, "over_budget"),
        ErrorKind::GuestFailed => (502, "guest_failed"),
        _ => (500, "internal"),
    }
}

fn body<T: DeserializeOwned>(request: &Request) -> Result<T> {
    crate::json::parse(&request.body)
        .map_err(|why| bad(format_args!("the request's body is wrong: {why}")))
}

fn json(value: &impl Serialize) -> Result {
    serde_json::to_vec(value).map(Response::json).map_err(|error| ErrorKind::Host.because(error))
}

fn bad(why: impl ToString) -> Error {
    ErrorKind::BadRequest.because(why)
}

fn no_route(request: &Request) -> Error {
    let path = format!("/{}", request.path.join("/"));
    ErrorKind::NotFound.because(format_args!("there is no route {} {path:?}", request.method))
}
