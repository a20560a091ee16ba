//! A sandbox: a cursor on the snapshot tree, which borrows a VM while it runs.
//!
//! Locks are taken in this order: a turn, the sandbox's state, then either its VM's or the
//! tenant's. Nothing waits for a guest, or for a place to run, while it holds the state.

mod call;
mod call_gate;
mod code;
mod defaults;
mod devices;
mod durable;
mod exec;
mod files;
mod lifecycle;
mod moves;
mod options;
mod ports;
mod processes;
mod stream;
mod throwaway;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use coppice_snapshot::{LeaseId, Memory, SandboxId, SnapshotId};
use parking_lot::Mutex;
use serde::Serialize;

use crate::NetworkPolicy;
use crate::error::{Error, ErrorKind, Result};
use crate::machine::Machine;
use crate::network::Network;
use crate::store::{Receipt, SnapshotHandle};
use crate::tenant::{Operation, RunPermit, Shared, SnapshotInfo};
use crate::vm::{CallEnd, HostEndpoints, HostResources, Vm, random};
pub use call::{Call, CallLimits, Outcome};
use call_gate::{Access, CallGate, Claim, GatePass, Pace};
pub use code::{Cell, CellError, CellResult, Language};
pub(crate) use defaults::{Defaults, check_env};
pub use files::{GuestPath, Upload};
pub use moves::{Checkpoint, Fork, Rollback};
pub use options::{AutoSuspend, Options, Tags};
pub(crate) use options::{check_name, millis_until};
pub use stream::{Chunk, Stream};

/// How often anything that waits looks whether its caller has given up.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// Says whether the caller has stopped waiting.
pub(crate) type GiveUp<'a> = &'a dyn Fn() -> bool;
pub(crate) const PATIENT: GiveUp<'static> = &|| false;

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
    state: Mutex<State>,
}

struct State {
    lifecycle: Lifecycle,
    machine: Arc<Machine>,
    /// The snapshot that it last took or moved to, where a rollback goes by default.
    rollback_target: Option<Arc<SnapshotHandle>>,
    /// How many rollbacks there have been.
    timeline: u64,
    /// Its memory when it was last saved to files, or loaded from them.
    saved: Option<Memory>,
    /// It has a record in the store.
    receipt: Option<Receipt>,
}

enum Lifecycle {
    Running(Box<Running>),
    Suspended(Arc<SnapshotHandle>),
    /// It has no VM and no present state, for this reason. A rollback revives it.
    Stopped(String),
    Deleted,
}

struct Running {
    vm: Vm,
    _permit: RunPermit,
}

/// What a sandbox is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It has a VM, which runs.
    Running,
    /// It has a VM, which [`Sandbox::set_paused`] holds still.
    Paused,
    /// It is only a snapshot, until its next call.
    Suspended,
    /// Its guest has ended. It can still be rolled back.
    Stopped,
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
            state: Mutex::new(State {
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
        let state = self.inner.state.lock();
        let (status, stop_reason) = state.status().ok_or_else(deleted)?;
        Ok(SandboxInfo {
            id: self.id(),
            name: self.inner.tags.name.clone(),
            state: status,
            stop_reason,
            snapshot: self.tenant.registry.lock().tree.position(self.id()),
            image: state.machine.image.clone(),
            vcpus: state.machine.config.vcpus,
            memory_mib: state.machine.config.memory_mib,
            disk_mib: state.machine.config.disk_mib(),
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
        self.inner.state.lock().status().map(|(status, _)| status)
    }

    fn enter_gate(&self, claim: Claim, give_up: GiveUp<'_>) -> Result<GatePass<'_>> {
        let pass = self.inner.gate.take(claim, give_up, self.tenant.run_slots.vacancy());
        self.tenant.check_open().and(pass)
    }
}

impl State {
    /// What it is doing and why it stopped, unless it is deleted.
    fn status(&self) -> Option<(Status, Option<String>)> {
        Some(match &self.lifecycle {
            Lifecycle::Running(running) => match running.vm.bus().stop_reason() {
                None if running.vm.bus().is_user_paused() => (Status::Paused, None),
                None => (Status::Running, None),
                reason => (Status::Stopped, reason),
            },
            Lifecycle::Suspended(_) => (Status::Suspended, None),
            Lifecycle::Stopped(reason) => (Status::Stopped, Some(reason.clone())),
            Lifecycle::Deleted => return None,
        })
    }

    fn vm(&mut self) -> Result<&mut Vm> {
        match &mut self.lifecycle {
            Lifecycle::Running(running) => Ok(&mut running.vm),
            Lifecycle::Suspended(_) => {
                Err(ErrorKind::WrongState.because("the sandbox is suspended"))
            }
            Lifecycle::Stopped(reason) => Err(stopped(reason)),
            Lifecycle::Deleted => Err(deleted()),
        }
    }
}

pub(crate) fn stopped(reason: &str) -> Error {
    ErrorKind::WrongState
        .because(format_args!("the sandbox has stopped ({reason}); roll it back or delete it"))
}

pub(crate) fn cancelled() -> Error {
    ErrorKind::Cancelled.because("the caller gave up")
}

fn deleted() -> Error {
    ErrorKind::NotFound.because("the sandbox has been deleted")
}
