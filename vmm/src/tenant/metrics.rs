//! The tenant's metrics, as Prometheus text.

use std::sync::atomic::AtomicU64;

use coppice_api::Status;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::Tenant;
use crate::metrics::Label;

const STATES: [(&str, Status); 4] = [
    ("running", Status::Running),
    ("paused", Status::Paused),
    ("suspended", Status::Suspended),
    ("stopped", Status::Stopped),
];

impl Tenant {
    /// Latencies, failures, pages moved and memory in use, in Prometheus's text format.
    pub fn metrics(&self) -> String {
        let mut registry = Registry::with_prefix("coppice");
        self.services.metrics.register(&mut registry);
        self.register_vms(&mut registry);
        self.register_sizes(&mut registry);
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::prometheus_text::encode(&mut text, &registry);
        text
    }

    fn register_vms(&self, registry: &mut Registry) {
        let statistics = self.services.hypervisor.statistics();
        let phases = Family::<Label, Counter<f64, AtomicU64>>::default();
        for (name, total) in statistics.phases {
            phases.get_or_create(&[("phase", name)]).inc_by(total.as_secs_f64());
        }
        let help = "Time spent in each phase of saving and restoring VMs";
        registry.register("phase_seconds", help, phases);

        let pages = Family::<Label, Counter>::default();
        pages.get_or_create(&[("cause", "fault")]).inc_by(statistics.faulted_pages);
        pages.get_or_create(&[("cause", "prefetch")]).inc_by(statistics.prefetched_pages);
        registry.register("lazy_pages", "Pages read in as guests ran", pages);

        let spare = ConstGauge::new(statistics.spare_vms as u64);
        registry.register("spare_vms", "VMs built ahead of need", spare);
        let prefaulted = ConstGauge::new(statistics.prefaulted_vms as u64);
        registry.register("prefaulted_vms", "Those that are prefaulted", prefaulted);

        let all: Vec<_> =
            self.table.all().iter().filter_map(|it| Some(it.summary()?.status)).collect();
        let count = |wanted| all.iter().filter(|&&status| status == wanted).count() as u64;
        let counts = gauges("state", STATES.map(|(name, status)| (name, count(status))));
        registry.register("sandboxes", "Sandboxes, by what they are doing", counts);
    }

    fn register_sizes(&self, registry: &mut Registry) {
        let services = &self.services;
        let disk = &services.budget.pools.disk;
        let private: u64 = self.table.running().iter().map(|sandbox| sandbox.measure()).sum();
        let memory = [
            ("snapshots", services.budget.stored_bytes().saturating_sub(disk.bytes())),
            ("heap", services.budget.heap_bytes()),
            ("private", services.hypervisor.private_bytes()),
            ("shared", services.run_slots.memory_bytes().saturating_sub(private)),
        ];
        let help = "Memory held by snapshots and by the heap, and running guests' RAM that is their own or shared";
        registry.register("memory_bytes", help, gauges("kind", memory));

        let spilled = disk.spilled_bytes();
        let stored = services.store.as_ref().map_or(0, |store| store.bytes());
        let snapshots = services.catalog.lock().tree.count();
        for (name, help, value) in [
            ("disk_bytes", "Blocks written over copy-on-write drives", disk.bytes() + spilled),
            ("spilled_bytes", "Those of them that are in a file of the store", spilled),
            ("store_bytes", "The size of the store's layers", stored),
            ("snapshots", "Snapshots in the tree", snapshots as u64),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
    }
}

fn gauges(
    label: &'static str,
    values: impl IntoIterator<Item = (&'static str, u64)>,
) -> Family<Label, Gauge<u64, AtomicU64>> {
    let family = Family::<Label, Gauge<u64, AtomicU64>>::default();
    for (name, value) in values {
        family.get_or_create(&[(label, name)]).set(value);
    }
    family
}
