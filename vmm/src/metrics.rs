//! Counting what a tenant does, for Prometheus.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

/// The upper bounds of the latency buckets, in seconds.
const BUCKETS: [f64; 15] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0,
    30.0,
];

/// A label's name and value.
pub type Label = [(&'static str, &'static str); 1];

#[derive(Clone, Copy)]
pub enum Operation {
    Create,
    Exec,
    Checkpoint,
    Rollback,
    Fork,
    Suspend,
    Wake,
    Delete,
}

const NAMES: [&str; 8] =
    ["create", "exec", "checkpoint", "rollback", "fork", "suspend", "wake", "delete"];

pub struct Metrics {
    seconds: Family<Label, Histogram>,
    pages: Family<Label, Counter>,
    failures: Family<Label, Counter>,
    pub failed_reverts: Counter,
    finished: AtomicU64,
}

/// Counts an operation as failed, unless it is finished.
pub struct Timer<'a> {
    metrics: &'a Metrics,
    label: Label,
    started: Instant,
}

impl Metrics {
    pub fn new() -> Self {
        let metrics = Self {
            seconds: Family::new_with_constructor(|| Histogram::new(BUCKETS)),
            pages: Family::default(),
            failures: Family::default(),
            failed_reverts: Counter::default(),
            finished: AtomicU64::new(0),
        };
        for label in NAMES.map(|name| [("operation", name)]) {
            drop(metrics.seconds.get_or_create(&label));
            drop(metrics.pages.get_or_create(&label));
            drop(metrics.failures.get_or_create(&label));
        }
        metrics
    }

    pub fn start(&self, operation: Operation) -> Timer<'_> {
        let label = [("operation", NAMES[operation as usize])];
        Timer { metrics: self, label, started: Instant::now() }
    }

    /// How many operations have succeeded, of all kinds.
    pub fn operations(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register("operation_seconds", "How long operations took", self.seconds.clone());
        registry.register("pages_moved", "Pages of memory copied", self.pages.clone());
        let help = "Operations that ended in an error";
        registry.register("operation_failures", help, self.failures.clone());
        let help = "Rollbacks in place that failed, and took a new VM";
        registry.register("failed_reverts", help, self.failed_reverts.clone());
    }
}

impl Timer<'_> {
    pub fn finish(self, pages: usize) {
        let Self { metrics, label, started } = &self;
        metrics.seconds.get_or_create(label).observe(started.elapsed().as_secs_f64());
        metrics.pages.get_or_create(label).inc_by(pages as u64);
        metrics.finished.fetch_add(1, Relaxed);
        self.discard();
    }

    /// Counts nothing.
    pub fn discard(self) {
        std::mem::forget(self);
    }
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.metrics.failures.get_or_create(&self.label).inc();
    }
}
