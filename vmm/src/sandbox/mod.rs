//! A sandbox: a cursor on the snapshot tree, which borrows a VM while it runs.
//!
//! ```text
//!   Starting ──boot──► Running ──suspend, evict──► Suspended ◄── create, fork, load
//!                       │   ▲                          │
//!                       │   └──────────wake────────────┘
//!                       └──guest ends, over budget──► Stopped
//!
//!   A rollback leads from any of them to Running or Suspended, and a delete to Deleted.
//! ```
//!
//! It knows no other sandbox, and writes nothing to the store but the mark of a stale record.
//! `docs/architecture.md` has the order
//! of locks.

mod backlog;
mod bundle;
mod call;
mod call_gate;
mod devices;
mod exec;
mod idle;
mod lifecycle;
mod loss;
mod moves;
mod options;
mod record;
mod recovery;
mod retirement;
mod state;
mod terms;
mod undo;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::{
    Error, ErrorKind, LeaseId, Numbering, Result, SandboxId, SandboxInfo, VolumeMount,
};
use coppice_confine::monitor::Role;
use coppice_devices::Metadata;
use coppice_machine::{Digests, HostEndpoints, Loader, Machine, Snapshot, check_cwd, check_env};
use coppice_snapshot::Base;
use coppice_store::{AutoSuspend, SnapshotHandle, Store};
use coppice_uplink::Policy;
use coppice_vm::{CancelToken, HostResources, Hypervisor, Identity, random};
use parking_lot::Mutex;

use crate::budget::Budget;
use crate::catalog::{Catalog, Member};
use crate::metrics::Metrics;
use crate::network::{Network, NetworkHost};
use crate::run_slots::RunSlots;
use crate::tags::millis_until;
use backlog::Backlog;
pub(crate) use backlog::Change;
pub use call::{Call, Outcome};
pub(crate) use call::{Work, milliseconds};
use call_gate::{CallGate, Claim, GatePass};
pub use options::{CheckpointOptions, Options, RollbackOptions};
use record::Stored;
pub(crate) use record::{Provenance, Running, Unwritten};
use retirement::Retirement;
pub(crate) use retirement::{Failures, LastState};
use state::{Lifecycle, State, StateLock, Summary};
use terms::Terms;
pub(crate) use undo::Undoer;

/// All that a sandbox uses of its tenant.
pub(crate) struct Services {
    pub catalog: Arc<Mutex<Catalog>>,
    /// Its name in a fleet.
    pub node: Option<String>,
    pub numbering: Numbering,
    pub hypervisor: Arc<dyn Hypervisor>,
    pub budget: Arc<Budget>,
    pub run_slots: Arc<RunSlots<SandboxInner>>,
    /// Only to read from, and to mark records as stale.
    pub store: Option<Arc<Store>>,
    pub digests: Arc<Digests>,
    pub network: Arc<NetworkHost>,
    pub metadata: Arc<Metadata>,
    pub metrics: Arc<Metrics>,
    pub undoer: Undoer,
    pub shutdown: CancelToken,
    pub time_scale: u32,
}

pub(crate) struct SandboxInner {
    pub id: SandboxId,
    pub name: Option<String>,
    /// Shared with its forks.
    pub env: Arc<BTreeMap<String, String>>,
    pub cwd: Option<Arc<str>>,
    pub resources: Arc<HostResources>,
    /// Those whose writer or reader it is.
    pub volumes: Arc<[VolumeMount]>,
    pub retirement: Retirement,
    terms: Mutex<Terms>,
    /// The lease that it was made under. The catalog knows whether it still is.
    lease: Option<LeaseId>,
    auto_suspend: AutoSuspend,
    pub ephemeral: bool,
    in_process: bool,
    network: Arc<Network>,
    gate: CallGate,
    state: StateLock,
    stored: Mutex<Stored>,
    backlog: Mutex<Backlog>,
    services: Arc<Services>,
}

/// What a new sandbox is at first.
pub(crate) enum Origin {
    /// It has yet to boot this machine.
    Boot(Arc<Machine>),
    /// It is suspended there.
    Snapshot(Arc<SnapshotHandle>),
}

impl Services {
    pub fn check_open(&self) -> Result<()> {
        if self.shutdown.is_cancelled() {
            return Err(ErrorKind::WrongState.because("the monitor is shutting down"));
        }
        Ok(())
    }

    /// A built-in limit on a guest, for this host.
    pub fn scaled(&self, limit: Duration) -> Duration {
        limit.saturating_mul(self.time_scale)
    }

    /// For reading a snapshot's two files.
    pub fn loader(&self) -> Loader<'_> {
        let check_cpu = Box::new(|cpu: &_| self.hypervisor.check_can_run(cpu));
        Loader { check_cpu, pools: &self.budget.pools, digests: &self.digests }
    }

    /// Works out a file's digest in the background. If that fails, whoever needs it meets the cause.
    pub fn learn_digest(&self, base: &Base) {
        if base.known_digest().is_none()
            && let Ok(base) = base.try_clone()
        {
            let digests = self.digests.clone();
            let _ = Role::Control.spawn("digest", move || drop(digests.of(&base)));
        }
    }

    /// The snapshot, from the store if it has left memory.
    fn load(&self, handle: &SnapshotHandle) -> Result<Arc<Snapshot>> {
        match &self.store {
            Some(store) => store.load(handle),
            None => {
                handle.resident().ok_or_else(|| Error::missing("layer", &handle.id.to_string()))
            }
        }
    }
}

impl SandboxInner {
    pub fn new(services: &Arc<Services>, options: Options, origin: Origin) -> Result<Arc<Self>> {
        let id = options.id.unwrap_or_else(|| services.numbering.sandbox_id());
        Self::with_identity(services, id, random()?, options, origin)
    }

    fn with_identity(
        services: &Arc<Services>,
        id: SandboxId,
        machine_id: [u8; 16],
        options: Options,
        origin: Origin,
    ) -> Result<Arc<Self>> {
        let Options { tags, auto_suspend, lease, env, vsock_path, taps, observer, frozen, .. } =
            options;
        let mut state = match origin {
            Origin::Boot(machine) => State::new(Lifecycle::Starting, machine),
            Origin::Snapshot(handle) => State::suspended_at(handle),
        };
        if options.volumes.iter().any(|volume| !volume.read_only) {
            state.latest = state.rollback_target.clone();
        }
        let env = env.unwrap_or_default();
        tags.check()?;
        check_env(&env)?;
        options.cwd.as_deref().map(check_cwd).transpose()?;
        if vsock_path.is_some() && state.machine.config.vsock_cid.is_none() {
            let why = "a vsock path needs a machine with a vsock device";
            return Err(ErrorKind::BadRequest.because(why));
        }

        let policy = options.network.unwrap_or_default();
        let host = services.network.clone();
        let network = Arc::new(Network::new(host, id, tags.name.clone(), policy, options.secrets));
        let resources = HostResources::new(
            Identity { hostname: id.to_string(), machine_id, frozen },
            &state.machine,
            HostEndpoints { vsock_path, taps },
            services.metadata.clone(),
            network.clone(),
            observer,
        )?;
        let expiry = tags.expiry();
        let terms = Terms { labels: tags.labels, expiry, on_expiry: options.on_expiry };
        Ok(Arc::new(Self {
            id,
            name: tags.name,
            terms: Mutex::new(terms),
            env,
            cwd: options.cwd,
            resources: Arc::new(resources),
            volumes: options.volumes.into(),
            retirement: Retirement::default(),
            lease,
            auto_suspend,
            ephemeral: options.ephemeral,
            in_process: options.in_process,
            network,
            gate: CallGate::new(),
            state: StateLock::new(id, state, services.clone()),
            stored: Mutex::new(Stored::No),
            backlog: Mutex::default(),
            services: services.clone(),
        }))
    }

    pub fn services(&self) -> &Services {
        &self.services
    }

    /// Its entry for the catalog.
    pub fn member(&self) -> Member {
        let expiry = self.terms.lock().expiry;
        let volumes = self.volumes.clone();
        Member { id: self.id, name: self.name.clone(), lease: self.lease, expiry, volumes }
    }

    pub fn network(&self) -> Policy {
        self.network.policy.lock().clone()
    }

    pub fn secrets(&self) -> &Arc<[String]> {
        &self.network.secrets
    }

    /// Describes it as it was at the end of its last operation, and so never waits.
    pub fn info(&self) -> Result<SandboxInfo> {
        let Summary { status, stop_reason, pid, machine, .. } =
            self.state.summary().ok_or_else(Error::deleted)?;
        let network = self.network().into();
        let is_there = |volume: &&VolumeMount| {
            let mut copies = machine.config.drives.iter().filter_map(|drive| drive.volume.as_ref());
            volume.read_only || copies.any(|it| it.name == volume.name && it.writer == self.id)
        };
        let Terms { labels, expiry, .. } = self.terms.lock().clone();
        let catalog = self.services.catalog.lock();
        Ok(SandboxInfo {
            id: self.id,
            name: self.name.clone(),
            state: status,
            stop_reason,
            pid,
            node: self.services.node.clone(),
            created_us: catalog.sandbox_order(self.id).and_then(|order| catalog.created_us(order)),
            snapshot: catalog.tree.position(self.id),
            image: machine.image.clone(),
            vcpus: machine.config.vcpus,
            memory_mib: machine.config.memory_mib,
            disk_mib: machine.config.disk_mib(),
            cwd: self.cwd.as_deref().map(Into::into),
            network,
            volumes: self.volumes.iter().filter(is_there).cloned().collect(),
            secrets: self.secrets().to_vec(),
            leased: catalog.lease_of(self.id).is_some(),
            labels,
            expires_in_ms: millis_until(expiry),
        })
    }

    /// The same for its status alone, and its machine. `None` once it is deleted.
    pub fn summary(&self) -> Option<Summary> {
        self.state.summary()
    }

    fn enter_gate(&self, claim: Claim, cancel: &CancelToken) -> Result<GatePass<'_>> {
        let pass = self.gate.take(claim, cancel, &self.services.run_slots.vacancy);
        self.services.check_open().and(pass)
    }
}
