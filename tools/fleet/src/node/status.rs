//! A node's probes, metrics and status. They name no tenant and no sandbox, and so need no key.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use coppice_gateway::body::{self, Response};
use coppice_gateway::listener::{METRICS_TYPE, accept, listen};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Registry, Unit};

use super::Node;
use super::tenant;
use crate::depot::Traffic;
use crate::messages::{STATUS_PORT, Status};
use crate::server::{bare, converse};

pub struct Metrics {
    load: Gauge<f64, AtomicU64>,
    running: Gauge<u64, AtomicU64>,
    sandboxes: Gauge<u64, AtomicU64>,
    uncopied: Gauge<u64, AtomicU64>,
    moves: Family<[(&'static str, &'static str); 1], Counter>,
    registry: Registry,
}

impl Metrics {
    pub fn new(traffic: &Traffic) -> Self {
        let mut this = Self {
            load: Gauge::default(),
            running: Gauge::default(),
            sandboxes: Gauge::default(),
            uncopied: Gauge::default(),
            moves: Family::default(),
            registry: Registry::with_prefix("coppice_node"),
        };
        let Self { load, running, sandboxes, uncopied, moves, registry } = &mut this;
        registry.register(
            "load",
            "The share of its places to run or of its memory in use",
            load.clone(),
        );
        registry.register("running", "Sandboxes that have a VM", running.clone());
        registry.register("sandboxes", "All sandboxes", sandboxes.clone());
        registry.register("uncopied", "What waits to be copied to the registry", uncopied.clone());
        registry.register("moves", "Sandboxes and snapshots sent to other nodes", moves.clone());
        registry.register_with_unit("registry_sent", "Of blobs", Unit::Bytes, traffic.sent.clone());
        registry.register_with_unit(
            "registry_received",
            "Of blobs",
            Unit::Bytes,
            traffic.received.clone(),
        );
        this
    }

    pub fn count_move(&self, has_worked: bool) {
        self.moves.get_or_create(&[("result", if has_worked { "moved" } else { "failed" })]).inc();
    }
}

/// It is alive from now on, and ready once it is given its node.
pub fn serve(ip: IpAddr) -> anyhow::Result<Arc<OnceLock<Arc<Node>>>> {
    let listener = listen(SocketAddr::new(ip, STATUS_PORT))?;
    let node = Arc::new(OnceLock::new());
    let theirs = node.clone();
    tokio::spawn(async move {
        loop {
            let (stream, _) = accept(&listener).await;
            let node = theirs.clone();
            tokio::spawn(converse(stream, move |request| {
                std::future::ready(answer(node.get(), request.uri().path()))
            }));
        }
    });
    Ok(node)
}

fn answer(node: Option<&Arc<Node>>, path: &str) -> Response {
    match (path, node) {
        ("/healthz", _) | ("/readyz", Some(_)) => bare(StatusCode::OK),
        ("/status", Some(node)) => body::json(StatusCode::OK, &node.status()),
        ("/metrics", Some(node)) => {
            let mut response = Response::new(body::whole(node.metrics_text()));
            response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(METRICS_TYPE));
            response
        }
        (_, None) => bare(StatusCode::SERVICE_UNAVAILABLE),
        _ => bare(StatusCode::NOT_FOUND),
    }
}

impl Node {
    /// As of a moment ago.
    fn status(&self) -> Status {
        let drain = self.drain.lock();
        let mut status = Status {
            store: Some(self.store),
            capacity: self.flags.capacity.get(),
            is_draining: self.is_draining(),
            is_drained: drain.is_done && self.is_draining(),
            trouble: drain.trouble.clone(),
            ..Status::default()
        };
        drop(drain);
        for tenant in self.tenants() {
            let inventory = tenant.memory.lock().inventory.clone();
            status.running += tenant.memory.lock().usage.running;
            status.sandboxes += tenant::sandboxes(&inventory).count();
            status.snapshots += tenant::snapshots(&inventory).count();
            status.uncopied += self.uncopied(&tenant, &inventory).count();
        }
        status
    }

    fn metrics_text(&self) -> String {
        let status = self.status();
        let Metrics { load, running, sandboxes, uncopied, registry, .. } = &self.metrics;
        load.set(self.last_offer().load);
        running.set(status.running as u64);
        sandboxes.set(status.sandboxes as u64);
        uncopied.set(status.uncopied as u64);
        let mut text = String::new();
        // Writing to a string does not fail.
        let _ = encode(&mut text, registry);
        text
    }
}
