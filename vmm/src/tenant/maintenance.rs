//! What happens by itself: the audit log, expiry, idle sandboxes, returning memory, and the budget.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use coppice_api::{OnExpiry, Result, SandboxId, host};
use coppice_confine::monitor::Role;
use parking_lot::Mutex;

use super::Tenant;
use crate::budget::Budget;
use crate::catalog::{Catalog, Expiring};
use crate::config::Limits;
use crate::durability::Durability;
use crate::metrics::Metrics;
use crate::run_slots::Occupant;
use crate::table::SandboxTable;

const INTERVAL: Duration = Duration::from_millis(100);
const TRIM_EVERY: Duration = Duration::from_secs(1);
/// A guest dirties up to some tens of MiB in this time.
const TIGHT_BUDGET_INTERVAL: Duration = Duration::from_millis(20);
/// No core dirties memory faster.
const BYTES_PER_SECOND: f64 = 4e9;

/// Starts the threads. The budget has its own, since a large suspend can hold up the rest.
pub fn start(tenant: &Tenant, limits: Limits) -> Result<()> {
    let Tenant { services, table, durability, goldens, .. } = tenant;
    let budget = services.budget.clone();
    let run_slots = services.run_slots.clone();
    let cores = thread::available_parallelism().map_or(1, usize::from);
    repeat("budget", table, move |table| {
        budget.measure_bases();
        if budget.used_bytes() + run_slots.memory_bytes() <= budget.max_bytes {
            return INTERVAL;
        }
        enforce_budget(&budget, table);
        // Each look wakes every worker, so the next is no sooner than the budget could run out.
        let seconds = budget.room() as f64 / (BYTES_PER_SECOND * cores as f64);
        Duration::from_secs_f64(seconds.min(1.0)).max(TIGHT_BUDGET_INTERVAL)
    })?;
    if services.store.is_some() {
        repeat("write-behind", durability, Durability::write_behind)?;
    }
    // This can take as long as copying a disk image or a volume does.
    let store = services.store.clone();
    repeat("housekeeping", goldens, move |goldens| {
        goldens.volumes.tidy();
        goldens.collect();
        store.iter().for_each(|store| store.pin_bases());
        TRIM_EVERY
    })?;

    let audit = services.network.audit.clone();
    let catalog = services.catalog.clone();
    let run_slots = services.run_slots.clone();
    let durability = Arc::downgrade(durability);
    let mut overdue = Vec::new();
    let mut trimmer = Trimmer {
        budget: services.budget.clone(),
        metrics: services.metrics.clone(),
        last: Instant::now(),
        operations: 0,
        owed: false,
    };
    repeat("maintenance", table, move |table| {
        audit.flush();
        expire(&catalog, table, &mut overdue);
        table.end_unclaimed_leases(limits.lease_grace);
        if let Some(durability) = durability.upgrade() {
            handle_idle_sandboxes(table, &durability, limits.idle_suspend);
            let began = Instant::now();
            while began.elapsed() < INTERVAL && run_slots.shed() {
                durability.make_room();
            }
        }
        trimmer.run();
        INTERVAL
    })
}

/// Does `job`, and sleeps for as long as it says, until `subject` is gone.
fn repeat<T: Send + Sync + 'static>(
    name: &str,
    subject: &Arc<T>,
    mut job: impl FnMut(&T) -> Duration + Send + 'static,
) -> Result<()> {
    let subject = Arc::downgrade(subject);
    let run = move || {
        while let Some(pause) = subject.upgrade().map(|subject| job(&subject)) {
            thread::sleep(pause);
        }
    };
    Role::Control.spawn(name, run).map(drop).map_err(host("start a thread"))
}

/// Stops the largest sandbox if the budget is exceeded.
fn enforce_budget(budget: &Budget, table: &SandboxTable) {
    for sandbox in table.running() {
        sandbox.measure();
    }
    let excess = budget.excess();
    if excess == 0 {
        return;
    }
    let running = table.running().into_iter();
    let sizes: Vec<_> = running.map(|sandbox| (sandbox.reclaimable_bytes(), sandbox)).collect();
    // If stopping them all would not be enough, they are not the cause.
    let would_help = sizes.iter().map(|(bytes, _)| bytes).sum::<u64>() >= excess;
    if would_help && let Some((bytes, sandbox)) = sizes.iter().max_by_key(|(bytes, _)| bytes) {
        sandbox.try_stop(&format!(
            "it was the largest, at {} MiB, when the memory budget of {} MiB ran out",
            bytes >> 20,
            budget.max_bytes >> 20
        ));
    }
}

/// A sandbox that is waiting for a disk, or for its calls to end, stays `overdue` until the next round.
fn expire(catalog: &Mutex<Catalog>, table: &SandboxTable, overdue: &mut Vec<SandboxId>) {
    loop {
        let mut catalog = catalog.lock();
        match catalog.next_expired() {
            None => break,
            Some(Expiring::Sandbox(id)) => overdue.push(id),
            Some(Expiring::Snapshot(id)) => {
                let freed = catalog.remove_snapshot(id);
                drop(catalog);
                drop(freed);
            }
        }
    }
    for sandbox in std::mem::take(overdue).into_iter().filter_map(|id| table.get(id)) {
        match sandbox.expired() {
            Some(OnExpiry::Delete) if !sandbox.is_held_up() => table.delete(&sandbox),
            Some(OnExpiry::Suspend) if sandbox.suspend_for_expiry() => {}
            Some(_) => overdue.push(sandbox.id),
            None => {}
        }
    }
}

fn handle_idle_sandboxes(table: &SandboxTable, durability: &Durability, limit: Option<Duration>) {
    for sandbox in table.running() {
        // This also takes the VM away from one whose worker has ended.
        sandbox.summary();
        let Some(idle) = sandbox.idle_for() else { continue };
        sandbox.capture_ahead(idle);
        if limit.is_some_and(|limit| idle >= limit) {
            // One that cannot be suspended runs on, and is tried again after another idle time.
            durability.make_room();
            let _ = sandbox.suspend_if_idle();
        } else {
            // If this fails it merely keeps its memory.
            let _ = sandbox.release_clean_pages(idle);
        }
    }
}

struct Trimmer {
    budget: Arc<Budget>,
    metrics: Arc<Metrics>,
    last: Instant,
    operations: u64,
    /// The heap has been used since it was last trimmed.
    owed: bool,
}

impl Trimmer {
    fn run(&mut self) {
        if self.last.elapsed() < TRIM_EVERY {
            return;
        }
        self.last = Instant::now();
        self.budget.trim();

        // Trimming the heap stalls whoever allocates, so it waits for a quiet second.
        let operations = self.metrics.operations();
        let active = std::mem::replace(&mut self.operations, operations) != operations;
        if std::mem::replace(&mut self.owed, active) && !active {
            // SAFETY: it only releases memory that is free.
            unsafe { libc::malloc_trim(0) };
        }
    }
}
