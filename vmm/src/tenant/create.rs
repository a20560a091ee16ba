//! The ways to make a sandbox.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::{Error, Result, SnapshotId, bad_request, host};
use coppice_confine::monitor::Role;
use coppice_machine::{HostEndpoints, Machine, MachineConfig, Snapshot};
use coppice_snapshot::file::Paths;
use coppice_snapshot::{External, Memory};
use coppice_store::SnapshotHandle;
use coppice_uplink::Secret;
use coppice_vm::BootSource;

use super::Tenant;
use crate::handle::Sandbox;
use crate::images::Image;
use crate::metrics::Operation;
use crate::sandbox::{CheckpointOptions, Options, Origin};
use crate::volumes::{Attachment, Workshop};

/// How long a page fault handler may take to answer, before the tenant's time scale.
const HANDLER_LIMIT: Duration = Duration::from_secs(10);

/// Where a new sandbox goes on from.
struct Start {
    snapshot: Arc<SnapshotHandle>,
    /// That snapshot's node, if it has one.
    node: Option<SnapshotId>,
    paused: bool,
}

impl Tenant {
    /// A new sandbox at an image's golden snapshot. The first use of an image in a machine shape
    /// boots it, to make that snapshot.
    pub fn create(&self, image: &Image, options: Options) -> Result<Sandbox> {
        options.tags.check()?;
        let (id, snapshot) = self.goldens.get(image)?;
        self.services.check_open()?;
        if self.cancel.is_cancelled() {
            return Err(Error::cancelled());
        }
        self.start(Start { snapshot, node: Some(id), paused: false }, options)
    }

    /// A new sandbox at a snapshot, given by id or name.
    pub fn create_at(&self, snapshot: &str, options: Options) -> Result<Sandbox> {
        let (id, snapshot) = self.services.catalog.lock().snapshot(snapshot, None)?;
        self.start(Start { snapshot, node: Some(id), paused: false }, options)
    }

    /// A new sandbox that boots a kernel. It can be checkpointed and forked whatever it runs.
    pub fn boot(
        &self,
        machine: MachineConfig,
        source: &BootSource,
        options: Options,
    ) -> Result<Sandbox> {
        if !options.volumes.is_empty() || !options.mounts.is_empty() || !options.secrets.is_empty()
        {
            return Err(bad_request("volumes, mounts and secrets need an image or a snapshot"));
        }
        let template = machine.cpu_template.clone().unwrap_or_default();
        let cpu = self.services.hypervisor.shape_cpu(&template, machine.smt)?;
        let sandbox =
            self.table.add(options, Origin::Boot(Machine::new(machine, cpu, None)?), None)?;
        sandbox.boot(source, &self.cancel).inspect_err(|_| self.table.delete(&sandbox))?;
        Ok(self.handle(sandbox))
    }

    /// A new sandbox from the files of [`Sandbox::save`], which starts out `paused` or not. Unless
    /// `options` has a vsock path it gets the saved one, and so for each TAP. The memory file is
    /// mapped, and must not be written afterwards.
    pub fn load(
        &self,
        state: &Path,
        memory: &Path,
        options: Options,
        paused: bool,
    ) -> Result<Sandbox> {
        let loaded = self.services.loader().load(Paths { state, memory })?;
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
        let services = &self.services;
        let loaded = services.loader().load_with(Paths { state, memory: socket }, |bytes| {
            let (handler, reader) =
                External::connect(socket, bytes, services.scaled(HANDLER_LIMIT))?;
            Role::Control.spawn("handler", reader).map_err(host("start a thread"))?;
            Ok(Memory::from_handler(handler, bytes, services.budget.pools.memory.clone())?)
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
        let snapshot = SnapshotHandle::new(Arc::new(snapshot));
        let sandbox = self.start(Start { snapshot, node: None, paused }, options)?;
        sandbox.inner.mark_saved(memory);
        Ok(sandbox)
    }

    fn start(&self, start: Start, mut options: Options) -> Result<Sandbox> {
        let Start { mut snapshot, node, paused } = start;
        let timer = self.services.metrics.start(Operation::Create);
        let is_to_run = !options.suspended;
        let (attachments, versions) = self.volumes.open(&mut options, &snapshot.machine)?;
        let is_prepared = !attachments.is_empty() || !options.secrets.is_empty();
        if is_prepared {
            snapshot = self.prepare(snapshot, attachments, &mut options)?;
        }
        let add = || self.table.add(options, Origin::Snapshot(snapshot), node);
        let sandbox = self.volumes.hand_over(&versions, add)?;
        let remove = |_: &_| self.table.remove(&sandbox);
        if is_prepared {
            // So that the snapshot which it stands on has all that it was given.
            sandbox.checkpoint(CheckpointOptions::default(), &self.cancel).inspect_err(remove)?;
        }
        if is_to_run {
            self.durability.make_room();
            sandbox.start(paused, &self.cancel).inspect_err(remove)?;
        }
        timer.finish(0);
        Ok(self.handle(sandbox))
    }

    /// The snapshot with these disks mounted, and ready for the secrets of `options`, which gets their
    /// variables.
    fn prepare(
        &self,
        snapshot: Arc<SnapshotHandle>,
        attachments: Vec<Attachment>,
        options: &mut Options,
    ) -> Result<Arc<SnapshotHandle>> {
        self.durability.make_room();
        let workshop = Workshop::at(&self.table, snapshot, &self.cancel)?;
        if !options.secrets.is_empty() {
            let certificate = self.services.network.secrets.certificate_for(&options.secrets)?;
            let placeholders =
                options.secrets.iter().map(|it| (it.clone(), Secret::placeholder(it)));
            let env = Arc::make_mut(options.env.get_or_insert_default());
            for (name, value) in placeholders.chain(workshop.trust(certificate)?) {
                env.entry(name).or_insert(value);
            }
        }
        attachments.into_iter().try_for_each(|attachment| workshop.mount(attachment))?;
        workshop.finish()
    }
}
