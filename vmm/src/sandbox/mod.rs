//! A sandbox: a cursor on the snapshot tree, which borrows a VM while it runs.
//!
//! Locks are taken in this order: the call gate, the sandbox's state, then either its VM's or the
//! tenant's. Nothing waits for a run slot while it holds the state, nor for a guest, except to freeze it.

mod call;
mod call_gate;
mod code;
mod devices;
mod durable;
mod exec;
mod files;
mod lifecycle;
mod moves;
mod options;
mod ports;
mod processes;
mod state;
mod stream;
mod throwaway;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use coppice_snapshot::{LeaseId, SandboxId, SnapshotId};
use serde::Serialize;

use crate::NetworkPolicy;
use crate::cancel::{GiveUp, PATIENT, TICK};
use crate::defaults::check_env;
use crate::error::{ErrorKind, Result, cancelled, deleted};
use crate::machine::Machine;
use crate::network::Network;
use crate::store::SnapshotHandle;
use crate::tenant::{Operation, Shared, SnapshotInfo};
use crate::vm::{CallEnd, HostEndpoints, HostResources, random};
pub use call::{Call, CallLimits, Outcome};
use call_gate::{Access, CallGate, Claim, GatePass, Pace};
pub use code::{Cell, CellError, CellResult, Language};
pub use files::{GuestPath, Upload};
pub use moves::{Checkpoint, Fork, Rollback};
pub use options::{AutoSuspend, Options, Tags};
pub(crate) use options::{check_name, millis_until};
pub use state::Status;
use state::{Lifecycle, Running, State, StateGuard, StateLock, Summary};
pub use stream::{Chunk, Stream};

/// A handle on a sandbox, for any number of threads. Dropping it does not delete the sandbox.
#[derive(Clone)]
pub struct Sandbox {
    pub(crate) tenant: Arc<Shared>,
    pub(crate) inner: Arc<SandboxInner>,
}

pub(crate) struct SandboxInner {
    pub id: SandboxId,
    pub tags: Tags,
    pub expiry: Option<Instant>,
    /// The lease that it was made under, and whether it has been freed from that.
    pub lease: Option<LeaseId>,
    pub detached: AtomicBool,
    /// Shared with its forks.
    env: Arc<BTreeMap<String, String>>,
    auto_suspend: AutoSuspend,
    resources: Arc<HostResources>,
    gate: CallGate,
    state: StateLock,
}

/// A description of a sandbox.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Its id.
    pub id: SandboxId,
    /// Its name.
    pub name: Option<String>,
    /// What it is doing.
    pub state: Status,
    /// Why it is stopped.
    pub stop_reason: Option<String>,
    /// The snapshot that it stands on, unless there is none yet or that was deleted.
    pub snapshot: Option<SnapshotId>,
    /// The image that it descends from.
    pub image: Option<String>,
    /// How many vCPUs it has.
    pub vcpus: u32,
    /// How much memory it has.
    pub memory_mib: u64,
    /// How large its root disk is, if its image or its creator said.
    pub disk_mib: Option<u64>,
    /// Where it may connect.
    pub network: NetworkPolicy,
    /// Whether it ends with a lease.
    pub leased: bool,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// How long it has left.
    pub expires_in_ms: Option<u64>,
}

impl SandboxInner {
    /// A sandbox that is suspended at `snapshot`, or has yet to boot.
    pub fn new(
        tenant: &Shared,
        options: Options,
        machine: Arc<Machine>,
        snapshot: Option<Arc<SnapshotHandle>>,
    ) -> Result<Arc<Self>> {
        Self::with_identity(tenant, SandboxId::random(), random()?, options, machine, snapshot)
    }

    fn with_identity(
        tenant: &Shared,
        id: SandboxId,
        machine_id: [u8; 16],
        options: Options,
        machine: Arc<Machine>,
        snapshot: Option<Arc<SnapshotHandle>>,
    ) -> Result<Arc<Self>> {
        let Options { tags, auto_suspend, lease, env, vsock_path, taps, observer, .. } = options;
        let env = env.unwrap_or_default();
        tags.check().and_then(|()| check_env(&env))?;
        if vsock_path.is_some() && machine.config.vsock_cid.is_none() {
            return Err(
                ErrorKind::BadRequest.because("a vsock path needs a machine with a vsock device")
            );
        }

        let network =
            Network::new(tenant, id, tags.name.clone(), options.network.unwrap_or_default());
        let lifecycle = snapshot
            .clone()
            .map_or_else(|| Lifecycle::Stopped("it is starting".into()), Lifecycle::Suspended);
        let endpoints = HostEndpoints { vsock_path, taps };
        let metadata = tenant.metadata.clone();
        let mut resources = HostResources::new(
            id.to_string(),
            machine_id,
            &machine,
            endpoints,
            metadata,
            network,
            observer,
        )?;
        resources.frozen = options.frozen;
        Ok(Arc::new(Self {
            id,
            expiry: tags.expiry(),
            tags,
            lease,
            detached: AtomicBool::new(false),
            env,
            auto_suspend,
            resources: Arc::new(resources),
            gate: CallGate::new(),
            state: StateLock::new(State {
                lifecycle,
                machine,
                rollback_target: snapshot,
                timeline: 0,
                saved: None,
                receipt: None,
            }),
        }))
    }

    pub fn is_leased(&self) -> bool {
        self.lease.is_some() && !self.detached.load(Ordering::Relaxed)
    }

    pub fn network(&self) -> NetworkPolicy {
        self.resources.network.policy.lock().clone()
    }

    /// Gives a fork what it takes from its parent, unless it has its own.
    fn pass_settings_to(&self, mut child: Options) -> Options {
        child.env.get_or_insert_with(|| self.env.clone());
        child.network.get_or_insert_with(|| self.network());
        child
    }
}

impl Sandbox {
    /// Its id.
    pub fn id(&self) -> SandboxId {
        self.inner.id
    }

    /// Describes it.
    pub fn info(&self) -> Result<SandboxInfo> {
        let Summary { status, stop_reason, machine } =
            self.inner.state.summary().ok_or_else(deleted)?;
        Ok(SandboxInfo {
            id: self.id(),
            name: self.inner.tags.name.clone(),
            state: status,
            stop_reason,
            snapshot: self.tenant.registry.lock().tree.position(self.id()),
            image: machine.image.clone(),
            vcpus: machine.config.vcpus,
            memory_mib: machine.config.memory_mib,
            disk_mib: machine.config.disk_mib(),
            network: self.inner.network(),
            leased: self.inner.is_leased(),
            labels: self.inner.tags.labels.clone(),
            expires_in_ms: millis_until(self.inner.expiry),
        })
    }

    /// Describes the snapshot that an id or a name means to it: its own names come first, and then
    /// those of its ancestors.
    pub fn snapshot(&self, id_or_name: &str) -> Result<SnapshotInfo> {
        self.tenant.describe_snapshot(id_or_name, Some(self.id()))
    }

    /// The last 64 KiB that its guest wrote to the serial console, in any timeline.
    pub fn console(&self) -> Vec<u8> {
        self.inner.resources.console()
    }

    /// Types on the serial console. Returns how many bytes the guest had room for, which is none
    /// unless it is running.
    pub fn type_on_console(&self, bytes: &[u8]) -> Result<usize> {
        match &self.inner.state.lock().lifecycle {
            Lifecycle::Running(running) => Ok(running.vm.bus().console_input(bytes)),
            Lifecycle::Suspended(_) | Lifecycle::Stopped(_) => Ok(0),
            Lifecycle::Deleted => Err(deleted()),
        }
    }

    /// Ends it and its calls, and frees the unnamed snapshots that only it held. If this fails, it
    /// is gone all the same, but the store may still have it after a crash.
    pub fn delete(&self) -> Result<()> {
        let timer = self.tenant.metrics.start(Operation::Delete);
        self.discard();
        self.tenant.flush_deletions().map(|()| timer.finish(0))
    }

    /// As [`Self::delete`], leaving the store to catch up by itself.
    pub(crate) fn discard(&self) {
        let mut state = self.inner.state.lock();
        self.set_lifecycle(&mut state, Lifecycle::Deleted, CallEnd::Deleted);
        (state.rollback_target, state.saved, state.receipt) = (None, None, None);
        self.inner.resources.unplug();
        let freed = self.tenant.registry.lock().remove_sandbox(&self.inner);
        drop((state, freed));
    }

    pub(crate) fn status(&self) -> Option<Status> {
        self.inner.state.summary().map(|summary| summary.status)
    }

    fn enter_gate(&self, claim: Claim, give_up: GiveUp<'_>) -> Result<GatePass<'_>> {
        let pass = self.inner.gate.take(claim, give_up, self.tenant.run_slots.vacancy());
        self.tenant.check_open().and(pass)
    }
}
