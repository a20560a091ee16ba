//! Counting what a tenant does, and printing it as Prometheus text.

use std::fmt::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::Tenant;
use crate::sandbox::Status;

/// The upper bounds of the latency buckets, in microseconds.
const BUCKETS: [u64; 15] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 5_000_000, 30_000_000,
];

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

#[derive(Default)]
pub struct Metrics([Series; NAMES.len()]);

#[derive(Default)]
struct Series {
    /// One more than there are bounds, for what is slower than all.
    buckets: [AtomicU64; BUCKETS.len() + 1],
    micros: AtomicU64,
    pages: AtomicU64,
}

/// Only an operation that succeeds is counted.
pub struct Timer<'a> {
    series: &'a Series,
    started: Instant,
}

impl Metrics {
    pub fn start(&self, operation: Operation) -> Timer<'_> {
        Timer { series: &self.0[operation as usize], started: Instant::now() }
    }

    /// How many there have been, of all kinds.
    pub fn operations(&self) -> u64 {
        self.0.iter().flat_map(|series| &series.buckets).map(|count| count.load(Relaxed)).sum()
    }
}

impl Timer<'_> {
    pub fn finish(self, pages: usize) {
        let micros = self.started.elapsed().as_micros() as u64;
        self.series.buckets[BUCKETS.partition_point(|&bound| bound < micros)].fetch_add(1, Relaxed);
        self.series.micros.fetch_add(micros, Relaxed);
        self.series.pages.fetch_add(pages as u64, Relaxed);
    }
}

impl Tenant {
    /// Latencies, pages moved and memory in use, in Prometheus's text format.
    pub fn metrics(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = self.write_operations(&mut text).and_then(|()| self.write_gauges(&mut text));
        text
    }

    fn write_operations(&self, out: &mut String) -> fmt::Result {
        let all = || NAMES.iter().zip(&self.0.metrics.0);
        let seconds = |micros: u64| micros as f64 / 1e6;
        let metric = describe(out, "operation_seconds", "histogram", "How long operations took.")?;
        for (name, series) in all() {
            let bounds =
                BUCKETS.iter().map(|&bound| seconds(bound).to_string()).chain(["+Inf".into()]);
            let mut count = 0;
            for (bound, bucket) in bounds.zip(&series.buckets) {
                count += bucket.load(Relaxed);
                writeln!(out, "{metric}_bucket{{operation=\"{name}\",le=\"{bound}\"}} {count}")?;
            }
            writeln!(
                out,
                "{metric}_sum{{operation=\"{name}\"}} {}",
                seconds(series.micros.load(Relaxed))
            )?;
            writeln!(out, "{metric}_count{{operation=\"{name}\"}} {count}")?;
        }
        let help = "Time spent in each phase of saving and restoring VMs.";
        let metric = describe(out, "phase_seconds_total", "counter", help)?;
        for (name, total) in self.0.vm_pool.phases().totals() {
            writeln!(out, "{metric}{{phase=\"{name}\"}} {}", total.as_secs_f64())?;
        }
        let metric = describe(out, "pages_moved_total", "counter", "Pages of memory copied.")?;
        all().try_for_each(|(name, series)| {
            writeln!(out, "{metric}{{operation=\"{name}\"}} {}", series.pages.load(Relaxed))
        })
    }

    fn write_gauges(&self, out: &mut String) -> fmt::Result {
        let tenant = &self.0;
        let states: Vec<_> =
            self.sandboxes().iter().filter_map(|sandbox| sandbox.status()).collect();
        let metric = describe(out, "sandboxes", "gauge", "Sandboxes, by what they are doing.")?;
        for (name, status) in [
            ("running", Status::Running),
            ("paused", Status::Paused),
            ("suspended", Status::Suspended),
            ("stopped", Status::Stopped),
        ] {
            let count = states.iter().filter(|&&state| state == status).count();
            writeln!(out, "{metric}{{state=\"{name}\"}} {count}")?;
        }

        let private: u64 = tenant.running().iter().map(|sandbox| sandbox.measure()).sum();
        let help = "Memory held by snapshots, and running guests' RAM that is their own or shared.";
        let metric = describe(out, "memory_bytes", "gauge", help)?;
        for (kind, bytes) in [
            ("snapshots", tenant.stored_bytes().saturating_sub(tenant.pools.disk.bytes())),
            ("private", tenant.vm_pool.private_bytes()),
            ("shared", tenant.run_slots.memory_bytes().saturating_sub(private)),
        ] {
            writeln!(out, "{metric}{{kind=\"{kind}\"}} {bytes}")?;
        }

        let metric = describe(out, "lazy_pages_total", "counter", "Pages read in as guests ran.")?;
        let paging = tenant.vm_pool.paging();
        for (cause, pages) in [("fault", &paging.faulted), ("prefetch", &paging.prefetched)] {
            writeln!(out, "{metric}{{cause=\"{cause}\"}} {}", pages.load(Relaxed))?;
        }

        let (disk, spilled) = (&tenant.pools.disk, tenant.pools.disk.spilled_bytes());
        let stored = tenant.store.as_ref().map_or(0, |store| store.bytes());
        let snapshots = tenant.registry.lock().tree.count();
        for (name, help, value) in [
            ("disk_bytes", "Blocks written over copy-on-write drives.", disk.bytes() + spilled),
            ("spilled_bytes", "Those of them that are in a file of the store.", spilled),
            ("store_bytes", "The size of the store's layers.", stored),
            ("snapshots", "Snapshots in the tree.", snapshots as u64),
            ("spare_vms", "VMs built ahead of need.", tenant.vm_pool.spares() as u64),
            ("prefaulted_vms", "Those that are prefaulted.", tenant.vm_pool.prefaulted() as u64),
        ] {
            let metric = describe(out, name, "gauge", help)?;
            writeln!(out, "{metric} {value}")?;
        }
        Ok(())
    }
}

/// Writes a metric's heading, and returns its full name.
fn describe(out: &mut String, name: &str, kind: &str, help: &str) -> Result<String, fmt::Error> {
    let name = format!("coppice_{name}");
    writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}").map(|()| name)
}
