//! Looking at a sandbox's devices, and changing them.

use std::collections::BTreeMap;
use std::sync::Arc;

use coppice_api::{Error, Result};
use coppice_devices::{Counters, DeviceId};
use coppice_machine::MachineConfig;
use coppice_uplink::Policy;
use coppice_vm::{CancelToken, DeviceChange, Vm};

use super::SandboxInner;
use super::call_gate::{Access, Claim};
use super::lifecycle::Wake;

impl SandboxInner {
    pub fn machine(&self) -> Result<MachineConfig> {
        let summary = self.state.summary().ok_or_else(Error::deleted)?;
        Ok(self.resources.limited(&summary.machine)?.config.clone())
    }

    pub fn counters(&self) -> BTreeMap<DeviceId, Counters> {
        if let Ok(vm) = self.state.lock().vm() {
            vm.collect_counters();
        }
        self.resources.counters.lock().clone()
    }

    pub fn type_on_console(&self, bytes: &[u8]) -> Result<usize> {
        let mut state = self.state.lock();
        state.check_exists()?;
        state.vm().map_or(Ok(0), |vm| vm.type_on_console(bytes))
    }

    /// This does not wake it.
    pub fn change_network(&self, change: impl FnOnce(Policy) -> Result<Policy>) -> Result<()> {
        let mut state = self.state.lock();
        state.check_exists()?;
        let policy = change(self.network())?;
        self.services.network.check(Some(&policy), &state.machine)?;
        let change = DeviceChange::Network(policy.clone());
        let sent = state.vm().map_or(Ok(()), |vm| vm.change_device(change));
        // If its worker has ended, the next one starts with the new policy.
        if !state.recover_from_worker() {
            sent?;
        }
        *self.network.policy.lock() = policy;
        Ok(())
    }

    /// Wakes it, and sends its VM a message about a device.
    pub fn with_vm<T>(
        self: &Arc<Self>,
        cancel: &CancelToken,
        send: impl FnOnce(&mut dyn Vm) -> Result<T>,
    ) -> Result<T> {
        let _pass = self.enter_gate(Claim::new(Access::Shared, "a change to a device"), cancel)?;
        let mut state = self.wake(Wake::default(), cancel)?;
        self.try_in_vm(&mut state, |state| send(state.vm()?))
    }
}
