//! Looking at a sandbox's devices, and changing them. Most changes wake a suspended sandbox.

use std::collections::BTreeMap;
use std::path::Path;

use coppice_devices::{BalloonConfig, BalloonReport, Counters, DeviceId, Limited, RateLimit};

use super::{Access, Claim, Lifecycle, PATIENT, Sandbox};
use crate::NetworkPolicy;
use crate::error::{ErrorKind, Result};
use crate::machine::MachineConfig;
use crate::vm::Vm;

impl Sandbox {
    /// Its machine as it is now.
    pub fn machine(&self) -> Result<MachineConfig> {
        let state = self.inner.state.lock();
        let machine = match &state.lifecycle {
            Lifecycle::Running(running) => running.vm.machine(),
            Lifecycle::Suspended(snapshot) => &snapshot.machine,
            Lifecycle::Stopped(_) => &state.machine,
            Lifecycle::Deleted => return Err(super::deleted()),
        };
        Ok(self.inner.resources.limited(machine)?.config.clone())
    }

    /// Its [`Options::vsock_path`](super::Options::vsock_path), or the saved one.
    pub fn vsock_path(&self) -> Option<&Path> {
        self.inner.resources.endpoints.vsock_path.as_deref()
    }

    /// Its [`Options::taps`](super::Options::taps), and the saved ones.
    pub fn taps(&self) -> &BTreeMap<String, String> {
        &self.inner.resources.endpoints.taps
    }

    /// What its devices have done since it was made, in every timeline.
    pub fn counters(&self) -> BTreeMap<DeviceId, Counters> {
        if let Ok(vm) = self.inner.state.lock().vm() {
            vm.bus().collect_counters();
        }
        self.inner.resources.counters.lock().clone()
    }

    /// Changes a rate limit. No rollback undoes this, and later snapshots record it.
    pub fn set_rate_limit(&self, limited: Limited, limit: RateLimit) -> Result<()> {
        self.with_vm(|vm| vm.set_limit(limited, limit))
    }

    /// Changes where it may connect, and ends the connections that this no longer allows. It does
    /// not wake the sandbox, and neither a rollback nor a crash brings the old policy back.
    pub fn set_network(&self, policy: NetworkPolicy) -> Result<()> {
        self.change_network(|_| Ok(policy))
    }

    /// As [`Self::set_network`], keeping what it may reach at that moment.
    pub fn add_network(&self, more: &NetworkPolicy) -> Result<()> {
        self.change_network(|old| {
            old.and(more).map_err(|error| ErrorKind::BadRequest.because(error))
        })
    }

    fn change_network(
        &self,
        change: impl FnOnce(NetworkPolicy) -> Result<NetworkPolicy>,
    ) -> Result<()> {
        let mut state = self.inner.state.lock();
        let policy = change(self.inner.network())?;
        self.tenant.check_network(Some(&policy), &state.machine)?;
        match &mut state.lifecycle {
            Lifecycle::Running(running) => running.vm.set_network(&policy)?,
            Lifecycle::Suspended(_) | Lifecycle::Stopped(_) => {}
            Lifecycle::Deleted => return Err(super::deleted()),
        }
        *self.inner.resources.network.policy.lock() = policy;
        drop(state);
        let stored = self.tenant.persist_network(self);
        stored.map_err(|error| error.context("the network has changed, but not in the store"))
    }

    /// Changes the balloon's target or the interval of its statistics, until a rollback.
    pub fn set_balloon(&self, balloon: BalloonConfig) -> Result<()> {
        self.with_vm(|vm| vm.set_balloon(balloon))
    }

    /// What the guest has last told its balloon.
    pub fn balloon_report(&self) -> Result<BalloonReport> {
        self.with_vm(|vm| vm.bus().change(|devices| devices.balloon_report()))
    }

    /// Puts another file behind a drive, and tells the guest of its size. A copy-on-write drive
    /// starts a new overlay. A rollback to an earlier snapshot brings back the earlier disk.
    pub fn replace_drive(&self, id: &str, path: &Path) -> Result<()> {
        self.with_vm(|vm| vm.replace_drive(id, path, &self.tenant.pools.disk))
    }

    /// Writes a read-only or copy-on-write drive, as it is at this moment, to a new sparse file.
    /// What the guest has cached and not yet written is not in it.
    pub fn export_drive(&self, id: &str, path: &Path) -> Result<()> {
        let drive = self.with_vm(|vm| vm.bus().change(|devices| devices.disk(id).cloned()))?;
        drive.export(path).map_err(|error| error.context(format_args!("drive {id:?}")))
    }

    /// Presses Ctrl-Alt-Del, which most inits take as a request to shut down and reboot.
    pub fn send_ctrl_alt_del(&self) -> Result<()> {
        self.with_vm(|vm| vm.bus().change(|devices| devices.press_ctrl_alt_del()))
    }

    fn with_vm<T>(&self, action: impl FnOnce(&mut Vm) -> Result<T>) -> Result<T> {
        let _pass = self.enter_gate(Claim::new(Access::Shared, "a change to a device"), PATIENT)?;
        action(self.wake(PATIENT)?.vm()?)
    }
}
