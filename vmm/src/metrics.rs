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
    /// Their series for each operation, which are dearer to look up than to update.
    series: [Series; NAMES.len()],
    pub failed_reverts: Counter,
    finished: AtomicU64,
}

struct Series {
    seconds: Histogram,
    pages: Counter,
    failures: Counter,
}

/// Counts an operation as failed, unless it is finished.
pub struct Timer<'a> {
    metrics: &'a Metrics,
    series: &'a Series,
    started: Instant,
}

impl Metrics {
    pub fn new() -> Self {
        let seconds: Family<Label, Histogram> =
            Family::new_with_constructor(|| Histogram::new(BUCKETS));
        let pages = Family::<Label, Counter>::default();
        let failures = Family::<Label, Counter>::default();
        let series = NAMES.map(|name| [("operation", name)]).map(|label| Series {
            seconds: seconds.get_or_create(&label).clone(),
            pages: pages.get_or_create(&label).clone(),
            failures: failures.get_or_create(&label).clone(),
        });
        Self {
            seconds,
            pages,
            failures,
            series,
            failed_reverts: Counter::default(),
            finished: AtomicU64::new(0),
        }
    }

    pub fn start(&self, operation: Operation) -> Timer<'_> {
        Timer { metrics: self, series: &self.series[operation as usize], started: Instant::now() }
    }

    /// For what an operation does after it has been answered.
    pub fn add_pages(&self, operation: Operation, pages: usize) {
        self.series[operation as usize].pages.inc_by(pages as u64);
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
        let Self { metrics, series, started } = &self;
        series.seconds.observe(started.elapsed().as_secs_f64());
        series.pages.inc_by(pages as u64);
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
        self.series.failures.inc();
    }
}
