//! A tenant: one snapshot tree, the sandboxes on it, and what they share.

mod budget;
mod config;
mod fleet;
mod garage;
mod golden;
mod image;
mod janitor;
mod metrics;
mod registry;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coppice_snapshot::file::Paths;
use coppice_snapshot::{Layers, Node, PAGE_SIZE, Pool, SandboxId, SnapshotId};
use parking_lot::Mutex;
use serde::Serialize;

use crate::boot::BootSource;
use crate::error::{ErrorKind, Result};
use crate::kvm::Host;
use crate::machine::{Machine, MachineConfig};
use crate::sandbox::{Core, Options, Sandbox, Tags, millis_until};
use crate::snapshot::{Moved, Pools, Snapshot};
pub use config::{Config, Limits};
use fleet::Fleet;
pub(crate) use fleet::Seat;
use garage::Garage;
use metrics::Metrics;
pub(crate) use metrics::Operation;
use registry::{Entry, Registry};

/// A snapshot tree and its sandboxes. All of it ends when this and every [`Sandbox`] are dropped.
#[derive(Clone)]
pub struct Tenant(Arc<Shared>);

pub(crate) struct Shared {
    pub registry: Mutex<Registry>,
    pub fleet: Fleet,
    pub garage: Garage,
    pub pools: Pools,
    pub limits: Limits,
    pub metrics: Metrics,
    layers: Layers,
    goldens: golden::Loaded,
    host: Arc<Host>,
    images: PathBuf,
    golden: PathBuf,
    time_scale: u32,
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
}

impl Image {
    /// The image of this name, as it is.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), vcpus: None, memory_mib: None }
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
    /// Opens `/dev/kvm`, and starts the tenant's background threads.
    ///
    /// The library takes the signal `SIGRTMIN` for itself, to interrupt vCPUs.
    pub fn new(Config { images, golden, limits, spares, time_scale }: Config) -> Result<Self> {
        if limits.max_running == 0 || time_scale == 0 {
            return Err(ErrorKind::BadRequest
                .because("the cap on running sandboxes and the time scale must be at least 1"));
        }
        let host = Arc::new(Host::open()?);
        let pools = Pools {
            memory: Pool::new("memory", limits.max_memory_bytes)?,
            disk: Pool::new("disk", limits.max_disk_bytes)?,
        };
        let shared = Arc::new(Shared {
            registry: Mutex::new(Registry::new(limits)),
            fleet: Fleet::new(limits.max_running),
            garage: Garage::new(host.clone(), spares)?,
            pools,
            limits,
            metrics: Metrics::default(),
            layers: Layers::default(),
            goldens: golden::Loaded::default(),
            host,
            images,
            golden,
            time_scale,
        });
        janitor::start(&shared)?;
        Ok(Self(shared))
    }

    /// A new sandbox at an image's golden snapshot. The first use of an image in a machine shape
    /// boots it, to make that snapshot.
    pub fn create(&self, image: &Image, options: Options) -> Result<Sandbox> {
        options.tags.check()?;
        let (id, snapshot) = self.0.golden(image)?;
        self.start(Some(id), snapshot, options, false)
    }

    /// A new sandbox at a snapshot, given by id or name.
    pub fn create_from(&self, snapshot: &str, options: Options) -> Result<Sandbox> {
        let (id, snapshot) = self.0.registry.lock().snapshot(snapshot)?;
        self.start(Some(id), snapshot, options, false)
    }

    /// A new sandbox that boots a kernel. It can be checkpointed and forked whatever it runs.
    pub fn boot(
        &self,
        machine: MachineConfig,
        source: &BootSource,
        options: Options,
    ) -> Result<Sandbox> {
        let machine = Machine::new(machine, self.0.host.cpu.clone(), None)?;
        let sandbox = self.add(Core::new(options, machine, None)?, None)?;
        sandbox.boot(source).inspect_err(|_| sandbox.delete())?;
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
        mut options: Options,
        paused: bool,
    ) -> Result<Sandbox> {
        let (snapshot, plugs) =
            Snapshot::load(Paths { state, memory }, &self.0.host, &self.0.pools)?;
        options.fall_back_on(plugs);
        self.start(None, Arc::new(snapshot), options, paused)
    }

    fn start(
        &self,
        at: Option<SnapshotId>,
        snapshot: Arc<Snapshot>,
        options: Options,
        paused: bool,
    ) -> Result<Sandbox> {
        let (timer, suspended) = (self.0.metrics.start(Operation::Create), options.suspended);
        let sandbox =
            self.add(Core::new(options, snapshot.machine.clone(), Some(snapshot))?, at)?;
        if !suspended {
            sandbox.start(paused).inspect_err(|_| sandbox.delete())?;
        }
        timer.finish(0);
        Ok(sandbox)
    }

    fn add(&self, core: Arc<Core>, at: Option<SnapshotId>) -> Result<Sandbox> {
        let mut registry = self.0.registry.lock();
        registry.check_new_sandboxes([&core].into_iter())?;
        registry.add_sandbox(&core, at);
        Ok(self.0.handle(core))
    }

    /// The sandbox with this id or name.
    pub fn sandbox(&self, id_or_name: &str) -> Result<Sandbox> {
        self.0.registry.lock().sandbox(id_or_name).map(|core| self.0.handle(core))
    }

    /// Every sandbox, oldest first.
    pub fn sandboxes(&self) -> Vec<Sandbox> {
        let cores = self.0.registry.lock().sandboxes();
        cores.into_iter().map(|core| self.0.handle(core)).collect()
    }

    /// Describes the snapshot with this id or name.
    pub fn snapshot(&self, id_or_name: &str) -> Result<SnapshotInfo> {
        let registry = self.0.registry.lock();
        let (id, node) = registry
            .tree
            .find(id_or_name)
            .ok_or_else(|| registry::missing("snapshot", id_or_name))?;
        let describe = describe(&registry, id, node);
        drop(registry);
        Ok(describe())
    }

    /// Describes every snapshot, oldest first.
    pub fn snapshots(&self) -> Vec<SnapshotInfo> {
        let registry = self.0.registry.lock();
        let all: Vec<_> = registry
            .tree
            .nodes()
            .into_iter()
            .map(|(id, node)| describe(&registry, id, node))
            .collect();
        drop(registry);
        all.into_iter().map(|describe| describe()).collect()
    }

    /// Takes a snapshot out of the tree, and frees the pages that nothing else needs. Its children
    /// and the sandboxes on it are unharmed.
    pub fn delete_snapshot(&self, id_or_name: &str) -> Result<()> {
        let timer = self.0.metrics.start(Operation::Delete);
        let mut registry = self.0.registry.lock();
        let (id, _) = registry.snapshot(id_or_name)?;
        let freed = registry.tree.remove(id);
        drop((registry, freed));
        timer.finish(0);
        Ok(())
    }
}

/// Notes what needs the lock, and leaves the comparing for after it.
fn describe(
    registry: &Registry,
    id: SnapshotId,
    node: &Node<Entry>,
) -> impl FnOnce() -> SnapshotInfo + use<> {
    let Entry { snapshot, labels, expiry } = &node.value;
    let (snapshot, labels, expires_in_ms) =
        (snapshot.clone(), labels.clone(), millis_until(*expiry));
    let (parent, name) = (node.parent(), node.name().map(String::from));
    let above = parent.and_then(|id| registry.tree.get(id)).map(|node| node.value.snapshot.clone());
    move || {
        let own = above.map(|above| snapshot.difference(&above)).unwrap_or_default();
        let bytes = |pages| (pages * PAGE_SIZE) as u64;
        let own_bytes = bytes(own.pages + own.blocks);
        let shared_bytes = snapshot.machine.shape.memory_bytes() - bytes(own.pages);
        let image = snapshot.machine.image.clone();
        SnapshotInfo {
            id,
            parent,
            name,
            own,
            durable: false,
            own_bytes,
            shared_bytes,
            image,
            labels,
            expires_in_ms,
        }
    }
}

impl Shared {
    pub fn handle(self: &Arc<Self>, core: Arc<Core>) -> Sandbox {
        Sandbox { tenant: self.clone(), core }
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
        snapshot: &Arc<Snapshot>,
        children: impl Iterator<Item = Options>,
    ) -> Result<(SnapshotId, Vec<(Sandbox, bool)>)> {
        let children = children.map(|options| {
            let suspended = options.suspended;
            Ok((
                self.handle(Core::new(options, snapshot.machine.clone(), Some(snapshot.clone()))?),
                suspended,
            ))
        });
        let children = children.collect::<Result<Vec<_>>>()?;
        let mut registry = self.registry.lock();
        registry.check_new_sandboxes(children.iter().map(|(child, _)| &child.core))?;
        let id = registry.add_snapshot(Some(parent), snapshot.clone(), Tags::default())?;
        children.iter().for_each(|(child, _)| registry.add_sandbox(&child.core, Some(id)));
        Ok((id, children))
    }
}
