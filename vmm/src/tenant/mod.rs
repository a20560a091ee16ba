//! A tenant: one snapshot tree and the sandboxes on it. This is where the parts are put together.

mod bundles;
mod create;
mod diff;
mod lease;
mod maintenance;
mod metrics;
mod secrets;
mod snapshots;
mod store;
mod volumes;

use std::sync::Arc;

use coppice_api::{AuditEntry, ErrorKind, ImageInfo, NodeNumber, Numbering, Result};
use coppice_devices::Metadata;
use coppice_machine::Digests;
use coppice_store::{Store, StoreConfig, StoreFolder};
use coppice_vm::{CancelToken, Hypervisor, Kvm, KvmConfig};
use parking_lot::Mutex;

use crate::audit::AuditLog;
use crate::budget::Budget;
use crate::catalog::Catalog;
use crate::config::Config;
use crate::durability::Durability;
use crate::handle::Sandbox;
use crate::images::{Goldens, ImageFolder};
use crate::metrics::Metrics;
use crate::network::NetworkHost;
use crate::run_slots::RunSlots;
use crate::sandbox::{SandboxInner, Services, Undoer};
use crate::secrets::Secrets;
use crate::table::SandboxTable;
use crate::volumes::Volumes;
pub use lease::Lease;

/// A snapshot tree and its sandboxes. All of it ends when this and every [`Sandbox`] are dropped.
#[derive(Clone)]
pub struct Tenant {
    services: Arc<Services>,
    table: Arc<SandboxTable>,
    durability: Arc<Durability>,
    volumes: Arc<Volumes>,
    goldens: Arc<Goldens>,
    /// The tenant's shutdown cancels it too.
    cancel: CancelToken,
}

impl Tenant {
    /// Opens `/dev/kvm`, finds what is in the store, and starts the tenant's background threads.
    ///
    /// The library takes the signal `SIGRTMIN` for itself, to interrupt vCPUs.
    pub fn new(config: Config) -> Result<Self> {
        let kvm = Kvm::open(KvmConfig {
            cpu_baseline: config.cpu_baseline,
            allow_missing_cpu_features: config.allow_missing_cpu_features,
            spares: config.spares,
            time_scale: config.time_scale,
            workers: config.workers.clone(),
        })?;
        Self::with_hypervisor(config, Arc::new(kvm))
    }

    /// As [`Self::new`], with VMs that come from elsewhere than this process's KVM.
    pub fn with_hypervisor(config: Config, hypervisor: Arc<dyn Hypervisor>) -> Result<Self> {
        let images = ImageFolder { path: config.images.clone(), hypervisor: hypervisor.clone() };
        let images = Arc::new(images);
        let services = Arc::new(open_services(&config, hypervisor, &images)?);
        let table = Arc::new(SandboxTable::new(services.clone()));
        let durability = Arc::new(Durability::new(
            services.store.clone(),
            services.catalog.clone(),
            table.clone(),
            services.budget.clone(),
            config.time_scale,
        ));
        let volumes = Arc::new(Volumes::new(services.clone(), table.clone(), durability.clone()));
        let goldens = Arc::new(Goldens {
            folder: config.golden,
            images,
            services: services.clone(),
            table: table.clone(),
            durability: durability.clone(),
            volumes: volumes.clone(),
            loaded: Mutex::default(),
            swept: Mutex::default(),
        });
        durability.recover()?;
        let cancel = services.shutdown.clone();
        let tenant = Self { services, table, durability, volumes, goldens, cancel };
        maintenance::start(&tenant, config.limits)?;
        Ok(tenant)
    }

    /// The same tenant, whose methods stop waiting when `cancel` is cancelled. The sandboxes that
    /// they return are not affected.
    pub fn with_cancel(&self, cancel: &CancelToken) -> Self {
        Self { cancel: CancelToken::child_of(&[&self.cancel, cancel]), ..self.clone() }
    }

    /// What every sandbox with a [`MachineConfig::mmds`](crate::MachineConfig::mmds) reads from its
    /// metadata service.
    pub fn metadata(&self) -> &Metadata {
        &self.services.metadata
    }

    /// The sandbox with this id or name.
    pub fn sandbox(&self, id_or_name: &str) -> Result<Sandbox> {
        self.table.find(id_or_name).map(|inner| self.handle(inner))
    }

    /// Every sandbox, oldest first.
    pub fn sandboxes(&self) -> Vec<Sandbox> {
        self.table.all().into_iter().map(|inner| self.handle(inner)).collect()
    }

    /// Describes every image, by name.
    pub fn images(&self) -> Vec<ImageInfo> {
        self.goldens.images.describe_all()
    }

    /// The last `limit` lines of the audit log, up to 10,000 and oldest first: of every sandbox, or
    /// of the one with this id or name, which may have been deleted.
    pub fn audit(&self, sandbox: Option<&str>, limit: usize) -> Result<Vec<AuditEntry>> {
        // A name may have been another's before.
        let id = sandbox.and_then(|name| Some(self.table.find(name).ok()?.id.to_string()));
        self.services.network.audit.tail(id.as_deref().or(sandbox), limit)
    }

    /// Ends every call, takes every VM away, and refuses all further work. With a store, it then
    /// writes every sandbox and snapshot, except sandboxes that are ephemeral, or have a
    /// write-through drive.
    pub fn shut_down(&self) -> Result<()> {
        self.services.budget.lift();
        self.services.shutdown.cancel();
        let mut kept = Ok(());
        for sandbox in self.table.all() {
            if sandbox.ephemeral {
                self.table.delete(&sandbox);
                continue;
            }
            self.durability.make_room();
            kept = kept.and(sandbox.wind_down(self.services.store.is_some()));
        }
        self.services.network.audit.flush();
        kept.and(self.durability.write_everything())
    }

    /// A token that is cancelled when the tenant begins to shut down.
    pub fn shutting_down(&self) -> CancelToken {
        CancelToken::child_of(&[&self.services.shutdown])
    }

    fn handle(&self, inner: Arc<SandboxInner>) -> Sandbox {
        Sandbox::new(inner, self.table.clone(), self.durability.clone(), self.volumes.clone())
    }
}

fn open_services(
    config: &Config,
    hypervisor: Arc<dyn Hypervisor>,
    images: &Arc<ImageFolder>,
) -> Result<Services> {
    let Config { limits, time_scale, .. } = *config;
    if limits.max_running == 0 || time_scale == 0 {
        return Err(ErrorKind::BadRequest
            .because("the cap on running sandboxes and the time scale must be at least 1"));
    }
    let folder = config.store.as_deref().map(StoreFolder::open).transpose()?;
    let audit = match &config.audit_log {
        Some(path) => AuditLog::checked(path)?,
        None => {
            AuditLog::new(config.store.clone().unwrap_or_else(Config::home).join("audit.jsonl"))
        }
    };
    let budget = Arc::new(Budget::new(config, folder.as_ref(), hypervisor.clone())?);
    let for_slots = budget.clone();
    let has_room = move || for_slots.used_bytes() < for_slots.max_bytes / 2;
    let digests = Arc::new(Digests::new(config.golden.clone()));
    let store = folder.map(|folder| {
        let config = StoreConfig {
            lazy: config.lazy_loading && can_page_in(),
            pools: budget.pools.clone(),
            digests: digests.clone(),
            host: images.clone(),
            max_bytes: limits.max_store_bytes,
            supplier: config.supplier.clone(),
        };
        Arc::new(Store::new(folder, config))
    });
    let secrets = Secrets::read(store.as_ref())?;
    let numbering = Numbering(config.node.as_deref().map(NodeNumber::of_name));
    Ok(Services {
        catalog: Arc::new(Mutex::new(Catalog::new(limits, store.is_some(), numbering))),
        node: config.node.clone(),
        numbering,
        hypervisor,
        budget,
        run_slots: Arc::new(RunSlots::new(limits.max_running, has_room)),
        store,
        digests,
        network: Arc::new(NetworkHost {
            helper: config.network_helper.clone(),
            audit: audit.into(),
            secrets,
        }),
        metadata: Arc::default(),
        metrics: Arc::new(Metrics::new()),
        undoer: Undoer::start()?,
        shutdown: CancelToken::default(),
        time_scale,
    })
}

fn can_page_in() -> bool {
    let warn = |error: &_| tracing::warn!("stored memory will be loaded eagerly: {error}");
    coppice_snapshot::check_userfaultfd().inspect_err(warn).is_ok()
}
