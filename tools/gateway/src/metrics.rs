//! The gateway's own metrics. A monitor's are at its `/v1/metrics`.

use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

type RequestLabels = [(&'static str, String); 3];
type RouteLabel = [(&'static str, &'static str); 1];

pub struct Metrics {
    pub connections: Gauge,
    requests: Family<RequestLabels, Counter>,
    durations: Family<RouteLabel, Histogram, fn() -> Histogram>,
    registry: Registry,
}

impl Metrics {
    pub fn new() -> Self {
        let connections = Gauge::default();
        let requests = Family::default();
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.00025, 4.0, 11));
        let durations = Family::new_with_constructor(histogram);
        let mut registry = Registry::with_prefix("coppice_gateway");
        registry.register("connections", "Open connections", connections.clone());
        registry.register("requests", "Requests that have ended", requests.clone());
        let help = "How long requests took, to the end of their replies";
        registry.register_with_unit("request_duration", help, Unit::Seconds, durations.clone());
        Self { connections, requests, durations, registry }
    }

    pub fn count(&self, tenant: &str, route: &'static str, status: u16, took: Duration) {
        let labels =
            [("tenant", tenant.into()), ("route", route.into()), ("status", status.to_string())];
        self.requests.get_or_create(&labels).inc();
        self.durations.get_or_create(&[("route", route)]).observe(took.as_secs_f64());
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        // Writing to a string does not fail.
        let _ = encode(&mut text, &self.registry);
        text
    }
}
