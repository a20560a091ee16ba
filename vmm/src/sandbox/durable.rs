//! A sandbox as the store sees it.

use std::sync::Arc;

use super::{Core, Life, Options, Sandbox, Tags};
use crate::error::Result;
use crate::store::{Contents, LayerId, Receipt, SandboxRecord, Settings};
use crate::tenant::Shared;

/// A sandbox that has no VM: its record, and the snapshots that that names.
pub struct Dormant {
    pub record: SandboxRecord,
    pub contents: Arc<Contents>,
    pub home: Option<Arc<Contents>>,
}

impl Sandbox {
    /// What to write, unless it is running, or nothing of it is left.
    pub(crate) fn dormant(&self) -> Option<Dormant> {
        let (core, state) = (&self.core, self.core.state.lock());
        let (contents, stop_reason) = match &state.life {
            Life::Suspended(contents) => (contents.clone(), None),
            // The state that was last written is worth more than the news that it has stopped.
            Life::Stopped(_) if state.receipt.is_some() => return None,
            Life::Stopped(reason) => (state.home.clone()?, Some(reason.clone())),
            Life::Running(_) | Life::Deleted => return None,
        };
        state.machine.check_can_roll_back().ok()?;
        let settings = Settings {
            name: core.tags.name.clone(),
            labels: core.tags.labels.clone(),
            // No lease outlasts this process.
            expires_ms: if core.is_leased() { Some(0) } else { Settings::wall_ms(core.expiry) },
            auto_suspend: core.auto_suspend,
            machine_id: core.wiring.machine_id,
            vsock_path: core.wiring.plugs.vsock_path.clone(),
            taps: core.wiring.plugs.taps.clone(),
            limits: core.wiring.limits.lock().clone().into_iter().collect(),
            env: (*core.env).clone(),
            network: core.network(),
            frozen: core.wiring.frozen,
        };
        let registry = self.tenant.registry.lock();
        let record = SandboxRecord {
            id: core.id,
            order: registry.sandbox_order(core.id)?,
            settings,
            layer: contents.id,
            stop_reason,
            home: state.home.as_ref().map(|home| home.id),
            cursor: registry.tree.cursor(core.id),
        };
        Some(Dormant { record, contents, home: state.home.clone() })
    }

    /// Ties its record's life to its own.
    pub(crate) fn keep_receipt(&self, receipt: impl FnOnce() -> Receipt) {
        let mut state = self.core.state.lock();
        match state.life {
            Life::Deleted => drop(receipt()),
            _ => drop(state.receipt.get_or_insert_with(receipt)),
        }
    }

    /// The snapshot that its next one will be written against.
    pub(crate) fn home_layer(&self) -> Option<LayerId> {
        self.core.state.lock().home.as_ref().map(|home| home.id)
    }
}

impl Core {
    /// The sandbox of a record.
    pub fn recovered(
        tenant: &Shared,
        record: SandboxRecord,
        contents: Arc<Contents>,
        home: Option<Arc<Contents>>,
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
        let core = Self::with_identity(
            tenant,
            record.id,
            machine_id,
            options,
            contents.machine.clone(),
            Some(contents),
        )?;
        core.wiring.limits.lock().extend(limits);
        let mut state = core.state.lock();
        if let Some(reason) = record.stop_reason {
            state.life = Life::Stopped(reason);
        }
        (state.home, state.receipt) = (home, Some(receipt()));
        drop(state);
        Ok(core)
    }
}
