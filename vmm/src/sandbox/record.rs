//! A sandbox as the store sees it.

use std::sync::Arc;
use std::time::Instant;

use coppice_api::{ErrorKind, Result};
use coppice_store::{
    FoundSandbox, Key, Receipt, SandboxRecord, SandboxWrite, Settings, SnapshotHandle, Store,
    ToldLoss, time_left, wall_ms,
};
use coppice_vm::CallEnd;

use super::backlog::Backlog;
use super::loss::Loss;
use super::options::Options;
use super::state::{Lifecycle, State};
use super::terms::Terms;
use super::{Origin, SandboxInner, Services};
use crate::tags::Tags;

/// Whether a sandbox has a record in the store.
pub(super) enum Stored {
    No,
    Yes {
        _receipt: Receipt,
    },
    /// It has been deleted, so any record is to go.
    Never,
}

/// What a write does about a sandbox that has a VM.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Running {
    #[default]
    PassOver,
    /// One that cannot be captured is left for later.
    Capture,
    /// That is an error. It is [`ErrorKind::Unavailable`] if the sandbox is only waiting for a disk.
    Insist,
}

/// A sandbox's state, on its way to the store.
pub(crate) struct Unwritten {
    pub write: SandboxWrite,
    /// The tenant is shutting down, and the sandbox can change no more.
    pub is_last: bool,
}

/// Where a sandbox's record has come from.
pub(crate) enum Provenance {
    Store,
    Bundle { ephemeral: bool, loss: Option<ToldLoss> },
}

impl SandboxInner {
    /// The sandbox of a record.
    pub fn recover(
        services: &Arc<Services>,
        found: FoundSandbox,
        provenance: Provenance,
    ) -> Result<Arc<Self>> {
        let FoundSandbox { record, handle, rollback_target, is_stale } = found;
        let mut settings = record.settings;
        // Another may have been given a volume at a start at which this one could not be used.
        let is_writer = |name| services.store.iter().any(|store| store.is_writer(name, record.id));
        let held = settings.volumes.iter().filter(|it| it.read_only || is_writer(&it.name));
        settings.volumes = held.cloned().collect();
        let ttl = time_left(settings.expires_ms);
        let options = Options {
            tags: Tags { name: settings.name, labels: settings.labels, ttl, lease: None },
            env: Some(Arc::new(settings.env)),
            cwd: settings.cwd.map(Into::into),
            on_expiry: settings.on_expiry,
            lease: settings.lease,
            network: Some(settings.network),
            volumes: settings.volumes,
            secrets: settings.secrets.into(),
            frozen: settings.frozen,
            auto_suspend: settings.auto_suspend,
            vsock_path: settings.vsock_path,
            taps: settings.taps,
            ephemeral: matches!(provenance, Provenance::Bundle { ephemeral: true, .. }),
            ..Options::default()
        };
        let origin = Origin::Snapshot(handle);
        let this = Self::with_identity(services, record.id, settings.machine_id, options, origin)?;
        this.resources.limits.lock().extend(settings.limits);
        let mut state = this.state.lock();
        if let Some(reason) = record.stop_reason {
            state.transition(Lifecycle::Stopped(reason), CallEnd::Cancelled);
        }
        state.rollback_target = rollback_target;
        state.written = Some(record.layer);
        drop(state);
        *this.state.loss.lock() = match provenance {
            Provenance::Store => {
                *this.backlog.lock() = Backlog::recovered(is_stale);
                is_stale.then(|| Loss::of_monitor(record.written_ms))
            }
            Provenance::Bundle { loss, .. } => loss.map(Into::into),
        };
        Ok(this)
    }

    /// Whether it is captured for the store while it runs. One that is never evicted is never paused
    /// unasked either.
    pub fn is_written_while_running(&self) -> bool {
        !self.ephemeral && !self.is_never_evicted()
    }

    /// What to write, unless nothing of it is to be kept now. [`Self::finish_write`] or
    /// [`Self::postpone_write`] must follow.
    pub fn to_write(&self, running: Running) -> Result<Option<Unwritten>> {
        let may_capture = running != Running::PassOver && self.is_written_while_running();
        let Some(summary) = self.state.summary() else { return Ok(None) };
        if self.ephemeral || summary.machine.check_can_roll_back().is_err() {
            return Ok(None);
        }
        // One that runs may be waiting for a disk, with its state locked.
        let held_up = || ErrorKind::Unavailable.because("it is waiting for a disk");
        let mut state = match (summary.has_vm, may_capture) {
            (false, _) => self.state.lock(),
            (true, true) => self.state_soon().ok_or_else(held_up)?,
            (true, false) => return Ok(None),
        };
        let (known, stop_reason) = match state.lifecycle() {
            Lifecycle::Suspended(handle) => (Some(handle.clone()), None),
            // An atomic call may yet be undone, so nothing of it is written before it ends.
            Lifecycle::Running { vm, .. } if may_capture && vm.status().stop_reason.is_none() => {
                (state.before_atomic_call.clone(), None)
            }
            // For one that has a record, that state is worth more than the news that it has stopped.
            Lifecycle::Stopped(reason) if !self.has_record() && state.rollback_target.is_some() => {
                (state.rollback_target.clone(), Some(reason.clone()))
            }
            _ => return Ok(None),
        };
        let is_last = self.services.shutdown.is_cancelled() && state.vm().is_err();
        self.begin_write(is_last)?;
        let handle = match known {
            Some(handle) => handle,
            None if state.responsive_vm().is_none() => return Err(held_up()),
            None => self.capture(&mut state)?.handle,
        };
        let write = self.describe(&mut state, handle, stop_reason);
        Ok(write.map(|write| Unwritten { write, is_last }))
    }

    pub fn has_record(&self) -> bool {
        matches!(*self.stored.lock(), Stored::Yes { .. })
    }

    pub(super) fn describe(
        &self,
        state: &mut State,
        handle: Arc<SnapshotHandle>,
        stop_reason: Option<String>,
    ) -> Option<SandboxWrite> {
        let mut settings = self.settings();
        let catalog = self.services.catalog.lock();
        settings.lease = catalog.lease_of(self.id);
        let cursor = catalog.tree.cursor(self.id);
        let stands_on = cursor.at.and_then(|id| catalog.tree.get(id));
        let record = SandboxRecord {
            id: self.id,
            order: catalog.sandbox_order(self.id)?,
            settings,
            layer: handle.id,
            stop_reason,
            rollback_target: state.rollback_target.as_ref().map(|target| target.id),
            cursor,
            written_ms: wall_ms(Some(Instant::now())),
        };
        Some(SandboxWrite {
            record,
            previous: state.written.replace(handle.id),
            handle,
            rollback_target: state.rollback_target.clone(),
            stands_on: stands_on.map(|node| node.value.handle.clone()),
        })
    }

    fn settings(&self) -> Settings {
        let resources = &self.resources;
        let Terms { labels, expiry, on_expiry } = self.terms.lock().clone();
        Settings {
            name: self.name.clone(),
            labels,
            expires_ms: wall_ms(expiry),
            on_expiry,
            auto_suspend: self.auto_suspend,
            machine_id: resources.identity.machine_id,
            vsock_path: resources.endpoints.vsock_path.clone(),
            taps: resources.endpoints.taps.clone(),
            limits: resources.limits.lock().clone().into_iter().collect(),
            env: (*self.env).clone(),
            cwd: self.cwd.as_deref().map(Into::into),
            network: self.network(),
            volumes: self.volumes.to_vec(),
            secrets: self.secrets().to_vec(),
            frozen: resources.identity.frozen,
            lease: None,
        }
    }

    /// Ties the life of its record, which may now be in the store, to its own.
    pub fn keep_record(&self, store: &Store) {
        let receipt = || store.receipt(Key::Sandbox(self.id));
        let mut stored = self.stored.lock();
        match *stored {
            Stored::No => *stored = Stored::Yes { _receipt: receipt() },
            Stored::Yes { .. } => {}
            Stored::Never => drop(receipt()),
        }
    }

    pub(super) fn forget_record(&self) {
        *self.stored.lock() = Stored::Never;
    }
}
