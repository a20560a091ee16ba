//! Looking at a sandbox's devices, and changing them. Most changes wake a suspended sandbox.

use std::collections::BTreeMap;
use std::path::Path;

use coppice_devices::{BalloonConfig, BalloonReport, Counters, DeviceId, Limited, RateLimit};

use coppice_api::{ErrorKind, Result};
use coppice_machine::MachineConfig;
use coppice_uplink::Policy;
use coppice_vm::{DeviceChange, Vm};

use super::Sandbox;

impl Sandbox {
    /// Its machine as it is now.
    pub fn machine(&self) -> Result<MachineConfig> {
        self.inner.machine()
    }

    /// The last 64 KiB that its guest wrote to the serial console, in any timeline.
    pub fn console(&self) -> Vec<u8> {
        self.inner.resources.console()
    }

    /// Types on the serial console. Returns how many bytes the guest had room for, which is none
    /// unless it is running.
    pub fn type_on_console(&self, bytes: &[u8]) -> Result<usize> {
        self.inner.type_on_console(bytes)
    }

    /// Its [`Options::vsock_path`](crate::Options::vsock_path), or the saved one.
    pub fn vsock_path(&self) -> Option<&Path> {
        self.inner.resources.endpoints.vsock_path.as_deref()
    }

    /// Its [`Options::taps`](crate::Options::taps), and the saved ones.
    pub fn taps(&self) -> &BTreeMap<String, String> {
        &self.inner.resources.endpoints.taps
    }

    /// What its devices have done since it was made, in every timeline.
    pub fn counters(&self) -> BTreeMap<DeviceId, Counters> {
        self.inner.counters()
    }

    /// Changes a rate limit. No rollback undoes this, and later snapshots record it.
    pub fn set_rate_limit(&self, limited: Limited, limit: RateLimit) -> Result<()> {
        self.with_vm(|vm| vm.change_device(DeviceChange::Limit(limited, limit)))
    }

    /// Changes where it may connect, and ends the connections that this no longer allows. It does
    /// not wake the sandbox, and neither a rollback nor a crash brings the old policy back.
    pub fn set_network(&self, policy: Policy) -> Result<()> {
        self.change_network(|_| Ok(policy))
    }

    /// As [`Self::set_network`], keeping what it may reach at that moment.
    pub fn add_network(&self, more: &Policy) -> Result<()> {
        self.change_network(|old| {
            old.and(more).map_err(|error| ErrorKind::BadRequest.caused_by(error))
        })
    }

    fn change_network(&self, change: impl FnOnce(Policy) -> Result<Policy>) -> Result<()> {
        self.inner.change_network(change)?;
        let stored =
            self.durability.amend(&self.inner, |settings| settings.network = self.inner.network());
        stored.map_err(|error| error.context("the network has changed, but not in the store"))
    }

    /// Changes the balloon's target or the interval of its statistics, until a rollback.
    pub fn set_balloon(&self, balloon: BalloonConfig) -> Result<()> {
        self.with_vm(|vm| vm.change_device(DeviceChange::Balloon(balloon)))
    }

    /// What the guest has last told its balloon.
    pub fn balloon_report(&self) -> Result<BalloonReport> {
        self.with_vm(|vm| vm.balloon_report())
    }

    /// Puts another file behind a drive, and tells the guest of its size. A copy-on-write drive
    /// starts a new overlay. A rollback to an earlier snapshot brings back the earlier disk.
    pub fn replace_drive(&self, id: &str, path: &Path) -> Result<()> {
        self.with_vm(|vm| vm.change_device(DeviceChange::Drive(id.into(), path.into())))
    }

    /// Writes a read-only or copy-on-write drive, as it is at this moment, to a new sparse file.
    /// What the guest has cached and not yet written is not in it.
    pub fn export_drive(&self, id: &str, path: &Path) -> Result<()> {
        let drive = self.with_vm(|vm| vm.drive(id))?;
        drive.export(path).map_err(|error| error.context(format_args!("drive {id:?}")))
    }

    /// Presses Ctrl-Alt-Del, which most inits take as a request to shut down and reboot.
    pub fn send_ctrl_alt_del(&self) -> Result<()> {
        self.with_vm(|vm| vm.change_device(DeviceChange::CtrlAltDel))
    }

    fn with_vm<T>(&self, send: impl FnOnce(&mut dyn Vm) -> Result<T>) -> Result<T> {
        let _change = self.begin_change()?;
        self.durability.make_room();
        self.inner.with_vm(&self.cancel, send)
    }
}
