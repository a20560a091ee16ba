//! One tenant on this node.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use coppice_api::routes::{
    DELETE_SANDBOX, DELETE_SNAPSHOT, GET_SANDBOX, GET_SNAPSHOT, INVENTORY, STORE_USAGE,
};
use coppice_api::{
    ErrorKind, Inventory, LeaseId, Result, SandboxId, SnapshotId, StoreUsage, Subject,
};
use coppice_gateway::Launcher;
use coppice_gateway::monitor::Monitor;
use lru::LruCache;
use parking_lot::Mutex;

use super::files::Folder;
use super::gates::Gates;
use super::ledger::Ledger;
use crate::depot::{Depot, LocalStore};
use crate::members::StoreId;

const DEPARTURES_REMEMBERED: NonZeroUsize = NonZeroUsize::new(1 << 17).unwrap();

pub struct Tenant {
    pub name: String,
    pub monitor: Monitor,
    pub store: LocalStore,
    pub gates: Gates<Subject>,
    /// For the golden snapshots that are being fetched.
    pub fetches: Gates<String>,
    pub ledger: Ledger,
    /// The moves away from here that may or may not have come about, by what moves.
    pub departures: Folder,
    /// The answer to each arrival, by its nonce.
    pub receipts: Folder,
    pub memory: Mutex<Memory>,
}

/// What need not outlast the process.
pub struct Memory {
    /// Where each sandbox has gone, by id and by name.
    pub forwarding: LruCache<String, StoreId>,
    pub last_departure: Option<Instant>,
    /// When each lease ends in the monitor.
    pub leases: HashMap<LeaseId, Instant>,
    /// For each image and shape: the fleet's golden snapshot unless the monitor's own serves, and when
    /// that was settled.
    pub goldens: HashMap<String, (Option<SnapshotId>, Instant)>,
    /// Those that were at rest at the last look.
    pub resting: HashSet<SandboxId>,
    /// As of the last look.
    pub inventory: Arc<Inventory>,
    pub usage: StoreUsage,
}

impl Tenant {
    pub fn open(
        name: &str,
        home: &Path,
        launcher: Arc<Launcher>,
        flags: Vec<String>,
        depot: &Depot,
    ) -> anyhow::Result<Self> {
        let socket = launcher.monitors.socket(name);
        let store = LocalStore { scratch: socket.with_file_name("bundles"), socket };
        // What a crash has left there is of no use.
        let _ = fs::remove_dir_all(&store.scratch);
        let folder = |kind| Folder::open(home.join("fleet").join(name).join(kind));
        let this = Self {
            name: name.into(),
            monitor: Monitor::new(launcher, name.into(), flags),
            gates: Gates::default(),
            fetches: Gates::default(),
            ledger: Ledger::open(folder("ledger")?)?,
            departures: folder("departures")?,
            receipts: folder("receipts")?,
            memory: Mutex::new(Memory {
                forwarding: crate::sparse_cache(DEPARTURES_REMEMBERED),
                last_departure: None,
                leases: HashMap::new(),
                goldens: HashMap::new(),
                resting: HashSet::new(),
                inventory: Arc::default(),
                usage: StoreUsage::default(),
            }),
            store,
        };
        depot.supply(&this.store)?;
        Ok(this)
    }

    pub async fn inventory(&self) -> Result<Arc<Inventory>> {
        let inventory = Arc::new(self.monitor.call(INVENTORY.at([]), &()).await?);
        self.memory.lock().inventory = inventory.clone();
        Ok(inventory)
    }

    /// Brings [`Memory::usage`] up to date.
    pub async fn measure(&self) -> Result<()> {
        let usage = self.monitor.call(STORE_USAGE.at([]), &()).await?;
        self.memory.lock().usage = usage;
        Ok(())
    }

    /// One that the store has but cannot give back is an error.
    pub async fn has(&self, subject: Subject) -> Result<bool> {
        let id = subject.to_string();
        let found = match subject {
            Subject::Sandbox(_) => self.monitor.call(GET_SANDBOX.at([&id]), &()).await.map(drop),
            Subject::Snapshot(_) => self.monitor.call(GET_SNAPSHOT.at([&id]), &()).await.map(drop),
        };
        Ok(optional(found)?.is_some())
    }

    /// Deletes this node's copy, if it has one.
    pub async fn delete(&self, subject: Subject) -> Result<()> {
        let id = subject.to_string();
        let deleted = match subject {
            Subject::Sandbox(_) => self.monitor.call(DELETE_SANDBOX.at([&id]), &()).await,
            Subject::Snapshot(_) => self.monitor.call(DELETE_SNAPSHOT.at([&id]), &()).await,
        };
        optional(deleted).map(drop)
    }
}

/// `None` for what is not found.
pub fn optional<T>(found: Result<T>) -> Result<Option<T>> {
    match found {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

pub fn sandboxes(inventory: &Inventory) -> impl Iterator<Item = Subject> {
    inventory.active.iter().chain(&inventory.resting).map(|&id| Subject::Sandbox(id))
}

/// Those that stay when no sandbox holds them.
pub fn snapshots(inventory: &Inventory) -> impl Iterator<Item = Subject> {
    inventory.lasting.iter().chain(&inventory.leased).map(|&id| Subject::Snapshot(id))
}
