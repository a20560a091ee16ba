//! What happens by itself: the audit log, expiry, idle suspends, returning memory, and the budget.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::Shared;
use super::registry::Expiring;
use crate::error::{Result, host};
use crate::threads::Role;

const INTERVAL: Duration = Duration::from_millis(100);
const TRIM_EVERY: Duration = Duration::from_secs(1);
/// Pages that are given back cost a fault each in the next call.
const RELEASE_PAGES_AFTER: Duration = Duration::from_secs(10);
/// A guest dirties up to some tens of MiB in this time.
const TIGHT_BUDGET_INTERVAL: Duration = Duration::from_millis(20);

/// Starts the threads. The budget has its own, since a large suspend can hold up the rest.
pub fn start(tenant: &Arc<Shared>) -> Result<()> {
    repeat("budget", tenant, |tenant| {
        if tenant.enforce_budget() { TIGHT_BUDGET_INTERVAL } else { INTERVAL }
    })?;
    if tenant.store.is_some() {
        repeat("write-behind", tenant, Shared::write_behind)?;
    }
    let mut trimmer = Trimmer { last: Instant::now(), operations: 0, owed: false };
    repeat("maintenance", tenant, move |tenant| {
        tenant.audit.flush();
        expire(tenant);
        handle_idle_sandboxes(tenant);
        trimmer.run(tenant);
        INTERVAL
    })
}

/// Does `job`, and sleeps for as long as it says, until the tenant is gone.
fn repeat(
    name: &str,
    tenant: &Arc<Shared>,
    mut job: impl FnMut(&Arc<Shared>) -> Duration + Send + 'static,
) -> Result<()> {
    let tenant = Arc::downgrade(tenant);
    let run = move || {
        while let Some(pause) = tenant.upgrade().map(|tenant| job(&tenant)) {
            thread::sleep(pause);
        }
    };
    Role::Control.spawn(name, run).map(drop).map_err(host("start a thread"))
}

fn expire(tenant: &Arc<Shared>) {
    loop {
        let expired = tenant.registry.lock().next_expired();
        match expired {
            None => return,
            Some(Expiring::Snapshot(id)) => tenant.remove_snapshot(id),
            Some(Expiring::Sandbox(id)) => {
                let inner = tenant.registry.lock().sandbox_by_id(id);
                inner.into_iter().for_each(|inner| tenant.handle(inner).discard());
            }
        }
    }
}

fn handle_idle_sandboxes(tenant: &Arc<Shared>) {
    for sandbox in tenant.running() {
        let Some(idle) = sandbox.idle_for() else { continue };
        if tenant.limits.idle_suspend.is_some_and(|limit| idle >= limit) {
            // One that cannot be suspended runs on, and is tried again after another idle time.
            tenant.make_room();
            let _ = sandbox.suspend_if_idle();
        } else if idle >= RELEASE_PAGES_AFTER {
            // If this fails it merely keeps its memory.
            let _ = sandbox.release_clean_pages();
        }
    }
}

struct Trimmer {
    last: Instant,
    operations: u64,
    /// The heap has been used since it was last trimmed.
    owed: bool,
}

impl Trimmer {
    fn run(&mut self, tenant: &Shared) {
        if self.last.elapsed() < TRIM_EVERY {
            return;
        }
        self.last = Instant::now();
        tenant.vm_pool.trim();
        tenant.slabs.trim();
        tenant.pools.memory.trim();
        tenant.pools.disk.trim();

        // Trimming the heap stalls whoever allocates, so it waits for a quiet second.
        let operations = tenant.metrics.operations();
        let active = std::mem::replace(&mut self.operations, operations) != operations;
        if std::mem::replace(&mut self.owed, active) && !active {
            // SAFETY: it only releases memory that is free.
            unsafe { libc::malloc_trim(0) };
        }
    }
}
