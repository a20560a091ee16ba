//! A tenant: one snapshot tree, the sandboxes on it, and what they share.

mod budget;
mod config;
mod golden;
mod image;
mod lease;
mod maintenance;
mod metrics;
mod registry;
mod run_slots;
mod vm_pool;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use coppice_devices::Metadata;
use coppice_snapshot::file::Paths;
use coppice_snapshot::{External, Memory, Node, PAGE_SIZE, SandboxId, Slabs, SnapshotId};
use parking_lot::Mutex;
use serde::Serialize;

use crate::audit::AuditLog;
use crate::boot::BootSource;
use crate::cancel::{GiveUp, PATIENT};
use crate::digests::Digests;
use crate::error::{ErrorKind, Result, cancelled, host};
use crate::kvm::Host;
use crate::machine::{Machine, MachineConfig};
use crate::network::NetworkHelper;
use crate::sandbox::{Options, Sandbox, SandboxInner, Tags, millis_until};
use crate::saved::Loader;
use crate::snapshot::{Moved, Pools, Snapshot};
use crate::store::{SnapshotHandle, Store};
use crate::threads::Role;
use crate::vm::HostEndpoints;
pub use config::{Config, Limits};
pub use image::ImageInfo;
pub use lease::Lease;
use metrics::Metrics;
pub(crate) use metrics::Operation;
pub(crate) use registry::{Entry, Registry, missing};
pub(crate) use run_slots::RunPermit;
use run_slots::RunSlots;
use vm_pool::VmPool;

/// A snapshot tree and its sandboxes. All of it ends when this and every [`Sandbox`] are dropped.
#[derive(Clone)]
pub struct Tenant(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub registry: Mutex<Registry>,
    pub run_slots: RunSlots,
    pub vm_pool: VmPool,
    pub pools: Pools,
    pub limits: Limits,
    pub metrics: Metrics,
    pub metadata: Arc<Metadata>,
    pub store: Option<Store>,
    pub audit: Arc<AuditLog>,
    pub network_helper: Option<NetworkHelper>,
    pub host: Arc<Host>,
    pub digests: Arc<Digests>,
    golden: PathBuf,
    slabs: Slabs,
    /// The size of the bases that are in memory, when last measured.
    base_bytes: AtomicU64,
    goldens: golden::Loaded,
    images: PathBuf,
    closing: AtomicBool,
    warn: fn(&dyn std::fmt::Display),
    pub time_scale: u32,
}

/// An image to start from, and the machine to run it on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Image {
    /// Its name in the tenant's folder of images.
    pub name: String,
    /// Instead of the image's own number of vCPUs.
    pub vcpus: Option<u32>,
    /// Instead of the image's own size of memory.
    pub memory_mib: Option<u64>,
    /// Instead of the image's own size of disk. It cannot be less than its file's.
    pub disk_mib: Option<u64>,
}

impl Image {
    /// The image of this name, as it is.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), vcpus: None, memory_mib: None, disk_mib: None }
    }
}

/// A description of a snapshot.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// Its id.
    pub id: SnapshotId,
    /// Its nearest ancestor that has not been deleted.
    pub parent: Option<SnapshotId>,
    /// Its name.
    pub name: Option<String>,
    /// The sandbox that took it, among whose names its own is.
    pub sandbox: Option<SandboxId>,
    /// How much it differs from its parent; nothing for a root.
    #[serde(flatten)]
    pub own: Moved,
    /// Whether it would outlive this process.
    pub durable: bool,
    /// The size of its own pages and blocks.
    pub own_bytes: u64,
    /// The size of the rest of its memory.
    pub shared_bytes: u64,
    /// The image that it descends from.
    pub image: Option<String>,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// How long it has left.
    pub expires_in_ms: Option<u64>,
}

impl Tenant {
    /// Opens `/dev/kvm`, finds what is in the store, and starts the tenant's background threads.
    ///
    /// The library takes the signal `SIGRTMIN` for itself, to interrupt vCPUs.
    pub fn new(config: Config) -> Result<Self> {
        let Config {
            images, golden, store, lazy_loading, warn, limits, spares, time_scale, ..
        } = config;
        if limits.max_running == 0 || time_scale == 0 {
            return Err(ErrorKind::BadRequest
                .because("the cap on running sandboxes and the time scale must be at least 1"));
        }
        let lazy = || {
            let say =
                |error: &_| warn(&format_args!("stored memory will be loaded eagerly: {error}"));
            lazy_loading && coppice_snapshot::check_userfaultfd().inspect_err(say).is_ok()
        };
        let default_log = store.clone().unwrap_or_else(Config::home).join("audit.jsonl");
        let store = store.map(|folder| Store::open(&folder, lazy())).transpose()?;
        let audit = config.audit_log.map(|path| AuditLog::checked(&path, warn)).transpose()?;
        let host =
            Arc::new(Host::open()?.with(config.cpu_baseline, config.allow_missing_cpu_features)?);
        let pools = Pools::new(&limits, store.as_ref())?;
        let shared = Arc::new(Shared {
            registry: Mutex::new(Registry::new(limits)),
            run_slots: RunSlots::new(limits.max_running),
            vm_pool: VmPool::new(host.clone(), spares)?,
            pools,
            limits,
            metrics: Metrics::default(),
            metadata: Arc::default(),
            store,
            audit: Arc::new(audit.unwrap_or_else(|| AuditLog::new(default_log, warn))),
            network_helper: config.network_helper,
            slabs: Slabs::default(),
            base_bytes: AtomicU64::new(0),
            closing: AtomicBool::new(false),
            warn,
            goldens: golden::Loaded::default(),
            digests: Arc::new(Digests::new(golden.clone())),
            host,
            images,
            golden,
            time_scale,
        });
        shared.recover()?;
        maintenance::start(&shared)?;
        Ok(Self(shared))
    }

    /// A new sandbox at an image's golden snapshot. The first use of an image in a machine shape
    /// boots it, to make that snapshot.
    pub fn create(&self, image: &Image, options: Options) -> Result<Sandbox> {
        self.create_unless(image, options, PATIENT)
    }

    /// As [`Self::create`], unless `give_up` says so after that boot, or while it waits for a place.
    pub fn create_unless(
        &self,
        image: &Image,
        options: Options,
        give_up: GiveUp<'_>,
    ) -> Result<Sandbox> {
        options.tags.check()?;
        let (id, snapshot) = self.0.golden(image)?;
        if give_up() {
            return Err(cancelled());
        }
        self.start(Some(id), snapshot, options, false, give_up)
    }

    /// A new sandbox at a snapshot, given by id or name, unless `give_up` says so while it waits.
    pub fn create_from(
        &self,
        snapshot: &str,
        options: Options,
        give_up: GiveUp<'_>,
    ) -> Result<Sandbox> {
        let (id, snapshot) = self.0.registry.lock().snapshot(snapshot, None)?;
        self.start(Some(id), snapshot, options, false, give_up)
    }

    /// A new sandbox that boots a kernel. It can be checkpointed and forked whatever it runs.
    pub fn boot(
        &self,
        machine: MachineConfig,
        source: &BootSource,
        options: Options,
    ) -> Result<Sandbox> {
        let template = machine.cpu_template.clone().unwrap_or_default();
        let cpu = self.0.host.shape_cpu(&template, machine.smt)?;
        let machine = Machine::new(machine, cpu, None)?;
        self.0.check_network(options.network.as_ref(), &machine)?;
        let sandbox = self.add(SandboxInner::new(&self.0, options, machine, None)?, None)?;
        sandbox.boot(source).inspect_err(|_| sandbox.discard())?;
        Ok(sandbox)
    }

    /// A new sandbox from the files of [`Sandbox::save`], which starts out `paused` or not. Unless
    /// `options` has a vsock path it gets the saved one, and so for each TAP.
    /// The memory file is mapped, and must not be
    /// written afterwards.
    pub fn load(
        &self,
        state: &Path,
        memory: &Path,
        options: Options,
        paused: bool,
    ) -> Result<Sandbox> {
        let loaded = self.0.loader().load(Paths { state, memory })?;
        self.start_loaded(loaded, options, paused)
    }

    /// As [`Self::load`], but the memory comes, as it is touched, from the page fault handler that
    /// listens at `socket`, by Firecracker's protocol. If that stops answering, so does the sandbox.
    pub fn load_from_handler(
        &self,
        state: &Path,
        socket: &Path,
        options: Options,
        paused: bool,
    ) -> Result<Sandbox> {
        const PATIENCE: Duration = Duration::from_secs(10);
        let loaded = self.0.loader().load_with(Paths { state, memory: socket }, |bytes| {
            let (handler, reader) = External::connect(socket, bytes, self.0.scaled(PATIENCE))?;
            Role::Control.spawn("handler", reader).map_err(host("start a thread"))?;
            Ok(Memory::from_handler(handler, bytes, self.0.pools.memory.clone())?)
        });
        self.start_loaded(loaded?, options, paused)
    }

    fn start_loaded(
        &self,
        (snapshot, endpoints): (Snapshot, HostEndpoints),
        mut options: Options,
        paused: bool,
    ) -> Result<Sandbox> {
        options.fall_back_on(endpoints);
        let memory = snapshot.memory.clone();
        let sandbox =
            self.start(None, SnapshotHandle::new(Arc::new(snapshot)), options, paused, PATIENT)?;
        sandbox.mark_saved(memory);
        Ok(sandbox)
    }

    fn start(
        &self,
        at: Option<SnapshotId>,
        snapshot: Arc<SnapshotHandle>,
        options: Options,
        paused: bool,
        give_up: GiveUp<'_>,
    ) -> Result<Sandbox> {
        self.0.check_network(options.network.as_ref(), &snapshot.machine)?;
        let (timer, suspended) = (self.0.metrics.start(Operation::Create), options.suspended);
        let sandbox = self.add(
            SandboxInner::new(&self.0, options, snapshot.machine.clone(), Some(snapshot))?,
            at,
        )?;
        if !suspended {
            sandbox.start(paused, give_up).inspect_err(|_| sandbox.discard())?;
        }
        timer.finish(0);
        Ok(sandbox)
    }

    fn add(&self, inner: Arc<SandboxInner>, at: Option<SnapshotId>) -> Result<Sandbox> {
        let mut registry = self.0.registry.lock();
        self.0.check_open()?;
        registry.check_new_sandboxes([&inner].into_iter())?;
        registry.add_sandbox(&inner, at);
        self.0.note_change(inner.id);
        Ok(self.0.handle(inner))
    }

    /// What every sandbox with a [`MachineConfig::mmds`] reads from its metadata service.
    pub fn metadata(&self) -> &Metadata {
        &self.0.metadata
    }

    /// The sandbox with this id or name.
    pub fn sandbox(&self, id_or_name: &str) -> Result<Sandbox> {
        self.0.registry.lock().sandbox(id_or_name).map(|inner| self.0.handle(inner))
    }

    /// Every sandbox, oldest first.
    pub fn sandboxes(&self) -> Vec<Sandbox> {
        let cores = self.0.registry.lock().sandboxes();
        cores.into_iter().map(|inner| self.0.handle(inner)).collect()
    }

    /// Describes the snapshot with this id or name.
    pub fn snapshot(&self, id_or_name: &str) -> Result<SnapshotInfo> {
        self.0.describe_snapshot(id_or_name, None)
    }

    /// Describes every snapshot, oldest first.
    pub fn snapshots(&self) -> Vec<SnapshotInfo> {
        let registry = self.0.registry.lock();
        let all: Vec<_> = registry
            .tree
            .nodes()
            .into_iter()
            .map(|(id, node)| describe(&self.0, &registry, id, node))
            .collect();
        drop(registry);
        all.into_iter().map(|describe| describe()).collect()
    }

    /// Takes a snapshot out of the tree, and frees the pages that nothing else needs. Its children
    /// and the sandboxes on it are unharmed.
    pub fn delete_snapshot(&self, id_or_name: &str) -> Result<()> {
        let timer = self.0.metrics.start(Operation::Delete);
        let (id, _) = self.0.registry.lock().snapshot(id_or_name, None)?;
        self.0.remove_snapshot(id);
        self.0.flush_deletions().map(|()| timer.finish(0))
    }

    /// Writes a snapshot and its ancestors to the store, and returns once they would survive power
    /// loss. From then on it stays until it is deleted.
    pub fn persist(&self, id_or_name: &str) -> Result<SnapshotInfo> {
        let (id, _) = self.0.registry.lock().snapshot(id_or_name, None)?;
        self.0.persist(id)?;
        self.snapshot(&id.to_string())
    }

    /// Ends every call, takes every VM away, and refuses all further work. With a store, it then
    /// writes every sandbox and snapshot, except sandboxes that have a write-through drive or a lease.
    pub fn shut_down(&self) -> Result<()> {
        let (tenant, keep) = (&self.0, self.0.store.is_some());
        let registry = tenant.registry.lock();
        tenant.closing.store(true, Ordering::SeqCst);
        let leased: Vec<_> = registry.leases.keys().copied().collect();
        drop(registry);
        leased.into_iter().for_each(|lease| tenant.end_lease(lease));
        let suspended = self
            .sandboxes()
            .iter()
            .map(|sandbox| sandbox.wind_down(keep))
            .fold(Ok(()), Result::and);
        tenant.audit.flush();
        suspended.and(tenant.write_everything())
    }
}

/// Notes what needs the lock, and leaves the comparing for after it.
fn describe<'a>(
    tenant: &'a Shared,
    registry: &Registry,
    id: SnapshotId,
    node: &Node<Entry>,
) -> impl FnOnce() -> SnapshotInfo + use<'a> {
    let Entry { handle, labels, expiry, durable, .. } = &node.value;
    let (snapshot, labels, expires_in_ms, durable) =
        (handle.clone(), labels.clone(), millis_until(*expiry), *durable);
    let (parent, name) = (node.parent(), node.name().map(String::from));
    let sandbox = node.owner();
    let above = parent.and_then(|id| registry.tree.get(id)).map(|node| node.value.handle.clone());
    move || {
        let compared =
            |above: Arc<SnapshotHandle>| snapshot.resident()?.difference(&*above.resident()?);
        let stored = || tenant.store.as_ref()?.own(snapshot.id);
        let own = above.and_then(|above| compared(above).or_else(stored)).unwrap_or_default();
        let bytes = |pages| (pages * PAGE_SIZE) as u64;
        let own_bytes = bytes(own.pages + own.blocks);
        let shared_bytes = snapshot.machine.shape.memory_bytes().saturating_sub(bytes(own.pages));
        let image = snapshot.machine.image.clone();
        SnapshotInfo {
            id,
            parent,
            name,
            sandbox,
            own,
            durable,
            own_bytes,
            shared_bytes,
            image,
            labels,
            expires_in_ms,
        }
    }
}

impl Shared {
    pub fn handle(self: &Arc<Self>, inner: Arc<SandboxInner>) -> Sandbox {
        Sandbox { tenant: self.clone(), inner }
    }

    fn loader(&self) -> Loader<'_> {
        Loader { host: &self.host, pools: &self.pools, digests: &self.digests }
    }

    /// The snapshot that an id or a name means to `asker`.
    pub fn describe_snapshot(
        &self,
        id_or_name: &str,
        asker: Option<SandboxId>,
    ) -> Result<SnapshotInfo> {
        let registry = self.registry.lock();
        let (id, node) = registry.node(id_or_name, asker)?;
        let describe = describe(self, &registry, id, node);
        drop(registry);
        Ok(describe())
    }

    fn remove_snapshot(&self, id: SnapshotId) {
        let mut registry = self.registry.lock();
        let displaced = registry.tree.get(id).into_iter().flat_map(Node::standing);
        displaced.for_each(|sandbox| self.note_change(sandbox));
        let freed = registry.tree.remove(id);
        drop((registry, freed));
    }

    pub fn warn(&self, trouble: impl std::fmt::Display) {
        (self.warn)(&trouble);
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(Ordering::SeqCst)
    }

    pub fn check_open(&self) -> Result<()> {
        if self.is_closing() {
            Err(ErrorKind::WrongState.because("the monitor is shutting down"))
        } else {
            Ok(())
        }
    }

    /// A built-in limit on a guest, for this host.
    pub fn scaled(&self, limit: Duration) -> Duration {
        limit.saturating_mul(self.time_scale)
    }

    /// Adds a fork's snapshot and all its children, suspended, or nothing. Returns each child with
    /// whether it is to stay suspended.
    pub fn add_fork(
        self: &Arc<Self>,
        parent: SandboxId,
        snapshot: &Arc<SnapshotHandle>,
        children: impl Iterator<Item = Options>,
    ) -> Result<(SnapshotId, Vec<(Sandbox, bool)>)> {
        let children = children.map(|options| {
            let suspended = options.suspended;
            Ok((
                self.handle(SandboxInner::new(
                    self,
                    options,
                    snapshot.machine.clone(),
                    Some(snapshot.clone()),
                )?),
                suspended,
            ))
        });
        let children = children.collect::<Result<Vec<_>>>()?;
        let mut registry = self.registry.lock();
        self.check_open()?;
        registry.check_new_sandboxes(children.iter().map(|(child, _)| &child.inner))?;
        let id = registry.add_snapshot(parent, snapshot.clone(), &Tags::default())?;
        for (child, _) in &children {
            registry.add_sandbox(&child.inner, Some(id));
            self.note_change(child.id());
        }
        Ok((id, children))
    }
}
