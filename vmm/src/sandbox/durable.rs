//! A sandbox as the store sees it.

use std::sync::Arc;

use super::{Lifecycle, Options, Sandbox, SandboxInner, Tags};
use crate::error::Result;
use crate::layer_id::LayerId;
use crate::store::{Receipt, SandboxRecord, Settings, SnapshotHandle};
use crate::tenant::Shared;

/// A sandbox that has no VM: its record, and the snapshots that that names.
pub struct Dormant {
    pub record: SandboxRecord,
    pub handle: Arc<SnapshotHandle>,
    pub rollback_target: Option<Arc<SnapshotHandle>>,
}

impl Sandbox {
    /// What to write, unless it is running, or nothing of it is left.
    pub(crate) fn dormant(&self) -> Option<Dormant> {
        let (inner, state) = (&self.inner, self.inner.state.lock());
        let (handle, stop_reason) = match &state.lifecycle {
            Lifecycle::Suspended(handle) => (handle.clone(), None),
            // The state that was last written is worth more than the news that it has stopped.
            Lifecycle::Stopped(_) if state.receipt.is_some() => return None,
            Lifecycle::Stopped(reason) => (state.rollback_target.clone()?, Some(reason.clone())),
            Lifecycle::Running(_) | Lifecycle::Deleted => return None,
        };
        state.machine.check_can_roll_back().ok()?;
        let settings = Settings {
            name: inner.tags.name.clone(),
            labels: inner.tags.labels.clone(),
            // No lease outlasts this process.
            expires_ms: if inner.is_leased() { Some(0) } else { Settings::wall_ms(inner.expiry) },
            auto_suspend: inner.auto_suspend,
            machine_id: inner.resources.machine_id,
            vsock_path: inner.resources.endpoints.vsock_path.clone(),
            taps: inner.resources.endpoints.taps.clone(),
            limits: inner.resources.limits.lock().clone().into_iter().collect(),
            env: (*inner.env).clone(),
            network: inner.network(),
            frozen: inner.resources.frozen,
        };
        let registry = self.tenant.registry.lock();
        let record = SandboxRecord {
            id: inner.id,
            order: registry.sandbox_order(inner.id)?,
            settings,
            layer: handle.id,
            stop_reason,
            rollback_target: state
                .rollback_target
                .as_ref()
                .map(|rollback_target| rollback_target.id),
            cursor: registry.tree.cursor(inner.id),
        };
        Some(Dormant { record, handle, rollback_target: state.rollback_target.clone() })
    }

    /// Ties its record's life to its own.
    pub(crate) fn keep_receipt(&self, receipt: impl FnOnce() -> Receipt) {
        let mut state = self.inner.state.lock();
        match state.lifecycle {
            Lifecycle::Deleted => drop(receipt()),
            _ => drop(state.receipt.get_or_insert_with(receipt)),
        }
    }

    /// The snapshot that its next one will be written against.
    pub(crate) fn rollback_layer(&self) -> Option<LayerId> {
        self.inner.state.lock().rollback_target.as_ref().map(|rollback_target| rollback_target.id)
    }
}

impl SandboxInner {
    /// The sandbox of a record.
    pub fn recovered(
        tenant: &Shared,
        record: SandboxRecord,
        handle: Arc<SnapshotHandle>,
        rollback_target: Option<Arc<SnapshotHandle>>,
        receipt: impl FnOnce() -> Receipt,
    ) -> Result<Arc<Self>> {
        let Settings {
            name,
            labels,
            expires_ms,
            auto_suspend,
            machine_id,
            vsock_path,
            taps,
            limits,
            env,
            network,
            frozen,
        } = record.settings;
        let tags = Tags { name, labels, ttl: Settings::time_left(expires_ms), lease: None };
        let (env, network) = (Some(Arc::new(env)), Some(network));
        let options = Options {
            tags,
            env,
            network,
            frozen,
            auto_suspend,
            vsock_path,
            taps,
            ..Options::default()
        };
        let inner = Self::with_identity(
            tenant,
            record.id,
            machine_id,
            options,
            handle.machine.clone(),
            Some(handle),
        )?;
        inner.resources.limits.lock().extend(limits);
        let mut state = inner.state.lock();
        if let Some(reason) = record.stop_reason {
            state.lifecycle = Lifecycle::Stopped(reason);
        }
        (state.rollback_target, state.receipt) = (rollback_target, Some(receipt()));
        drop(state);
        Ok(inner)
    }
}
