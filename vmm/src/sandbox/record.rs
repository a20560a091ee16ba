//! A sandbox as the store sees it.

use std::sync::Arc;

use coppice_api::Result;
use coppice_store::{
    FoundSandbox, Key, Receipt, SandboxRecord, SandboxWrite, Settings, Store, time_left, wall_ms,
};
use coppice_vm::CallEnd;

use super::options::Options;
use super::state::Lifecycle;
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

impl SandboxInner {
    /// The sandbox of a record.
    pub fn recover(services: &Arc<Services>, found: FoundSandbox) -> Result<Arc<Self>> {
        let FoundSandbox { record, handle, rollback_target } = found;
        let settings = record.settings;
        let ttl = time_left(settings.expires_ms);
        let options = Options {
            tags: Tags { name: settings.name, labels: settings.labels, ttl, lease: None },
            env: Some(Arc::new(settings.env)),
            network: Some(settings.network),
            frozen: settings.frozen,
            auto_suspend: settings.auto_suspend,
            vsock_path: settings.vsock_path,
            taps: settings.taps,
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
        drop(state);
        Ok(this)
    }

    /// What to write, unless it is running, or nothing of it is left.
    pub fn to_write(&self) -> Option<SandboxWrite> {
        // One that runs may be waiting for a disk, with its state locked. When it gives its VM back,
        // that is noted as a change.
        if self.state.summary()?.has_vm {
            return None;
        }
        let state = self.state.lock();
        let (handle, stop_reason) = match state.lifecycle() {
            Lifecycle::Suspended(handle) => (handle.clone(), None),
            // The state that was last written is worth more than the news that it has stopped.
            Lifecycle::Stopped(_) if matches!(*self.stored.lock(), Stored::Yes { .. }) => {
                return None;
            }
            Lifecycle::Stopped(reason) => (state.rollback_target.clone()?, Some(reason.clone())),
            Lifecycle::Starting | Lifecycle::Running { .. } | Lifecycle::Deleted => return None,
        };
        state.machine.check_can_roll_back().ok()?;
        let mut settings = self.settings();
        let catalog = self.services.catalog.lock();
        if catalog.is_leased(self.id) {
            // No lease outlasts this process.
            settings.expires_ms = Some(0);
        }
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
        };
        Some(SandboxWrite {
            record,
            handle,
            rollback_target: state.rollback_target.clone(),
            stands_on: stands_on.map(|node| node.value.handle.clone()),
        })
    }

    fn settings(&self) -> Settings {
        let resources = &self.resources;
        Settings {
            name: self.tags.name.clone(),
            labels: self.tags.labels.clone(),
            expires_ms: wall_ms(self.expiry),
            auto_suspend: self.auto_suspend,
            machine_id: resources.identity.machine_id,
            vsock_path: resources.endpoints.vsock_path.clone(),
            taps: resources.endpoints.taps.clone(),
            limits: resources.limits.lock().clone().into_iter().collect(),
            env: (*self.env).clone(),
            network: self.network(),
            frozen: resources.identity.frozen,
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
