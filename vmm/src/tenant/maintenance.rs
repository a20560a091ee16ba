//! What happens by itself: the audit log, expiry, idle suspends, returning memory, and the budget.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use coppice_api::{Result, SandboxId, host};
use coppice_confine::monitor::Role;
use parking_lot::Mutex;

use super::Tenant;
use crate::budget::Budget;
use crate::catalog::{Catalog, Expiring};
use crate::durability::Durability;
use crate::metrics::Metrics;
use crate::run_slots::Occupant;
use crate::table::SandboxTable;

const INTERVAL: Duration = Duration::from_millis(100);
const TRIM_EVERY: Duration = Duration::from_secs(1);
/// Pages that are given back cost a fault each in the next call.
const RELEASE_PAGES_AFTER: Duration = Duration::from_secs(10);
/// A guest dirties up to some tens of MiB in this time.
const TIGHT_BUDGET_INTERVAL: Duration = Duration::from_millis(20);

/// Starts the threads. The budget has its own, since a large suspend can hold up the rest.
pub fn start(tenant: &Tenant, idle_suspend: Option<Duration>) -> Result<()> {
    let Tenant { services, table, durability, .. } = tenant;
    let budget = services.budget.clone();
    let run_slots = services.run_slots.clone();
    repeat("budget", table, move |table| {
        budget.measure_bases();
        if budget.stored_bytes() + run_slots.memory_bytes() <= budget.max_bytes {
            return INTERVAL;
        }
        enforce_budget(&budget, table);
        TIGHT_BUDGET_INTERVAL
    })?;
    if services.store.is_some() {
        repeat("write-behind", durability, Durability::write_behind)?;
    }

    let audit = services.network.audit.clone();
    let catalog = services.catalog.clone();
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
        if let Some(durability) = durability.upgrade() {
            handle_idle_sandboxes(table, &durability, idle_suspend);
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

/// A sandbox that is waiting for a disk stays `overdue` until the next round.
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
        if sandbox.is_held_up() {
            overdue.push(sandbox.id);
        } else {
            table.delete(&sandbox);
        }
    }
}

fn handle_idle_sandboxes(table: &SandboxTable, durability: &Durability, limit: Option<Duration>) {
    for sandbox in table.running() {
        let Some(idle) = sandbox.idle_for() else { continue };
        if limit.is_some_and(|limit| idle >= limit) {
            // One that cannot be suspended runs on, and is tried again after another idle time.
            durability.make_room();
            let _ = sandbox.suspend_if_idle();
        } else if idle >= RELEASE_PAGES_AFTER {
            // If this fails it merely keeps its memory.
            let _ = sandbox.release_clean_pages();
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
