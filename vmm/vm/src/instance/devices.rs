//! Giving a VM its devices, and changing them while it runs.

use std::path::Path;
use std::sync::Arc;

use coppice_api::{ErrorKind, Result};
use coppice_devices::{
    BalloonConfig, Config, Devices, Interface, Limited, Mmds, RateLimit, RemoteDrive,
};
use coppice_machine::{Drive, DriveConfig, InterfaceConfig, Machine};
use coppice_uplink::Policy;

use super::device_bus::DeviceBus;
use super::events::{EventThread, HostSocket};
use super::vhost::VhostDrive;
use super::{BareVm, Instance};
use crate::host_resources::HostResources;
use crate::kvm;
use crate::messages::{DeviceChange, Launch};

impl BareVm {
    pub(super) fn equip(
        mut self,
        Launch { resources, pools, .. }: Launch,
        machine: &Arc<Machine>,
        drives: Vec<Drive>,
        time_scale: u32,
    ) -> Result<Instance> {
        let machine = resources.limited(machine)?;
        let drives = machine.config.own_drives().zip(drives).map(|(config, disk)| {
            let id = config.id.clone();
            let read_only = config.read_only;
            let flush = config.flush;
            coppice_devices::Drive { id, read_only, flush, limit: config.limit, disk }
        });
        let interfaces =
            machine.config.interfaces.iter().map(|config| interface(config, &machine, &resources));
        let config = Config {
            drives: drives.collect(),
            remote_drives: self.connect_drives(&machine)?,
            vsock_cid: machine.config.vsock_cid,
            rng: machine.config.rng.then_some(machine.config.rng_limit),
            interfaces: interfaces.collect(),
            balloon: machine.config.balloon.map(|config| (config, self.ram.discarder())),
            console: resources.console_writer(),
        };
        // Unlike an irqfd, this has been delivered when it returns, so a pause has nothing to flush.
        let fd = self.fd.clone();
        let interrupt = Arc::new(move |line| {
            let _ = fd.set_irq_line(line, true).and_then(|()| fd.set_irq_line(line, false));
        });
        let mut devices = Devices::new(config, self.ram.for_devices().clone(), interrupt)?;
        devices.install_doorbells(|bell, at, value| kvm::ioeventfd(&self.fd, bell, at, value))?;
        let bus =
            Arc::new(DeviceBus::new(devices, self.vcpus.gate(), resources.clone(), time_scale));
        let socket =
            resources.endpoints.vsock_path.as_deref().map(|path| HostSocket::bind(path, &bus));
        let socket = socket.transpose()?;
        let watched = bus.lock().devices.needs_watching();
        let events = watched.then(|| EventThread::spawn(&bus)).transpose()?;
        Ok(Instance { socket, events, bus, parts: self, machine, pools, dirty_baseline: None })
    }

    fn connect_drives(&self, machine: &Machine) -> Result<Vec<RemoteDrive>> {
        let connect = |(index, DriveConfig { id, path, .. }): (usize, &DriveConfig)| {
            let backend = self
                .ram
                .share()
                .and_then(|(file, extents)| VhostDrive::connect(path, file, extents));
            let backend = backend.map_err(|error| {
                ErrorKind::blame(&error).because(format_args!(
                    "drive {id:?}: cannot use the vhost-user backend at {path:?}: {error}"
                ))
            })?;
            Ok(RemoteDrive { id: id.clone(), index, backend: Box::new(backend) })
        };
        let drives = machine.config.drives.iter().enumerate();
        drives.filter(|(_, drive)| drive.vhost_user).map(connect).collect()
    }
}

fn interface(config: &InterfaceConfig, machine: &Machine, resources: &HostResources) -> Interface {
    let mmds = machine.config.mmds.as_ref().filter(|mmds| mmds.interfaces.contains(&config.id));
    Interface {
        id: config.id.clone(),
        mac: config.mac,
        mtu: config.mtu,
        link: resources.link(&config.id),
        uplink: config.uplink.then(|| resources.uplink.clone().config()),
        responder: mmds.map(|mmds| Box::new(Mmds::new(mmds, resources.metadata.clone())) as _),
        receive_limit: config.receive_limit,
        transmit_limit: config.transmit_limit,
    }
}

impl Instance {
    pub fn change_device(&mut self, change: DeviceChange) -> Result<()> {
        match change {
            DeviceChange::Limit(limited, limit) => self.set_limit(limited, limit),
            DeviceChange::Network(policy) => self.set_network(&policy),
            DeviceChange::Balloon(balloon) => self.set_balloon(balloon),
            DeviceChange::Drive(id, path) => self.replace_drive(&id, &path),
            DeviceChange::CtrlAltDel => self.bus.change(|devices| devices.press_ctrl_alt_del()),
        }
    }

    fn set_limit(&mut self, limited: Limited, limit: RateLimit) -> Result<()> {
        let machine =
            self.machine.changed(|config| config.limit(&limited).map(|to| *to = limit))?;
        self.watch()?;
        self.bus.change(|devices| devices.set_limit(&limited, limit))?;
        self.bus.resources.limits.lock().insert(limited, limit);
        self.machine = machine;
        Ok(())
    }

    /// It holds even for a guest that has stopped, since a rollback may revive it in this VM.
    fn set_network(&mut self, policy: &Policy) -> Result<()> {
        if !policy.is_closed() {
            self.watch()?;
        }
        self.bus.drive(&mut *self.bus.enter()?, |devices| devices.set_policy(policy));
        Ok(())
    }

    fn set_balloon(&mut self, balloon: BalloonConfig) -> Result<()> {
        let machine = self.machine.changed(|config| {
            config.balloon = Some(balloon);
            config.check_balloon()
        })?;
        self.bus.change(|devices| devices.set_balloon(balloon))?;
        self.machine = machine;
        Ok(())
    }

    fn replace_drive(&mut self, id: &str, path: &Path) -> Result<()> {
        let mut config = self.machine.config.clone();
        let drive = config.drive(id)?;
        drive.path = path.into();
        let disk = Drive::open(drive, &self.pools.disk)?;
        self.bus.change(|devices| devices.replace_disk(id, disk))?;
        self.machine = self.machine.with(config);
        Ok(())
    }

    /// Starts the devices' thread, unless there is one.
    fn watch(&mut self) -> Result<()> {
        if self.events.is_none() {
            self.events = Some(EventThread::spawn(&self.bus)?);
        }
        Ok(())
    }
}

impl DeviceBus {
    /// Lets the host do something to the devices of a guest that has not stopped.
    pub fn change<T>(
        &self,
        change: impl FnOnce(&mut Devices<Drive>) -> Result<T, coppice_devices::Error>,
    ) -> Result<T> {
        let bus_state = &mut *self.enter()?;
        bus_state.check_alive()?;
        change(&mut bus_state.devices).map_err(|error| match error {
            coppice_devices::Error::Failed { .. } => {
                let failure = ErrorKind::GuestFailed.because(&error);
                self.drive(bus_state, |_| Err(error));
                failure
            }
            coppice_devices::Error::Missing(_) => ErrorKind::NotFound.because(error),
            _ => error.into(),
        })
    }

    /// Adds what the devices have done to the sandbox's totals, or leaves that for next time.
    pub fn collect_counters(&self) {
        let Ok(mut bus_state) = self.enter() else { return };
        for (device, counters) in bus_state.devices.take_counters() {
            *self.resources.counters.lock().entry(device).or_default() += counters;
        }
    }
}
