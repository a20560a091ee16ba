//! Giving a VM its devices, and changing them while it runs.

use std::sync::Arc;

use coppice_api::{ErrorKind, Result};
use coppice_devices::{
    BalloonReport, Config, Counters, DeviceId, Interface, Link, Mmds, RemoteDrive, UplinkConfig,
};
use coppice_machine::{DriveConfig, InterfaceConfig, MachineConfig};

use super::channel::{Channel, Devices};
use super::console::Console;
use super::device_bus::DeviceBus;
use super::events::EventThread;
use super::vhost::VhostDrive;
use super::{BareVm, Instance};
use crate::equipment::{Endpoints, Equipment, Update};
use crate::kvm;
use crate::owner::{DiskInfo, Notice, Owner, OwnersDisk};
use crate::tap::Tap;

impl BareVm {
    /// Gives it devices, once its RAM is mapped. Its guest does not run yet.
    pub fn equip(
        mut self,
        owner: Arc<dyn Owner>,
        equipment: &Equipment,
        Endpoints { mut taps, vsock, image }: Endpoints,
    ) -> Result<Instance> {
        let machine = &equipment.config;
        let ram = self.ram.for_devices().clone();
        let image = self.image.as_mut().zip(image);
        let readable = image.map(|(slot, file)| slot.show(&file, machine.shared_image_bytes, &ram));
        let spares = machine.spare_drive_ids().map(|id| DriveConfig { id, ..Default::default() });
        let drives = machine.own_drives().cloned().chain(spares);
        let drives = drives.zip(DiskInfo::and_spares(&equipment.disks)).map(|(config, info)| {
            let DriveConfig { id, read_only, flush, limit, .. } = config;
            let disk = OwnersDisk { owner: owner.clone(), info };
            coppice_devices::Drive { id, read_only, flush, limit, disk }
        });
        let interfaces = machine.interfaces.iter().map(|config| {
            let tap = taps.extract_if(.., |(id, _)| *id == config.id).next();
            let link = tap.map(|(_, tap)| Arc::new(Tap::from(tap)) as Arc<dyn Link>);
            Interface { link, ..interface(config, equipment, &owner) }
        });
        let console = Console::new(owner.clone());
        let config = Config {
            drives: drives.collect(),
            remote_drives: self.connect_drives(machine)?,
            vsock_cid: machine.vsock_cid,
            rng: machine.rng.then_some(machine.rng_limit),
            interfaces: interfaces.collect(),
            balloon: machine.balloon.map(|config| (config, self.ram.discarder())),
            console: Box::new(console.clone()),
            readable: readable.transpose()?,
        };
        // Unlike an irqfd, this has been delivered when it returns, so a pause has nothing to flush.
        let fd = self.fd.clone();
        let interrupt = Arc::new(move |line| {
            let _ = fd.set_irq_line(line, true).and_then(|()| fd.set_irq_line(line, false));
        });
        let mut devices = Devices::new(config, ram, interrupt)?;
        devices.install_doorbells(|bell, at, value| kvm::ioeventfd(&self.fd, bell, at, value))?;
        if let Some(listener) = vsock {
            let owner = owner.clone();
            devices.attach_vsock(listener, Box::new(move |port| owner.dial(port)))?;
        }
        let is_watched = devices.needs_watching();
        let channel = Channel::new(owner.clone(), equipment.identity.clone());
        let gate = self.vcpus.gate();
        let bus = DeviceBus::new(devices, channel, console, gate, owner, equipment.time_scale);
        let bus = Arc::new(bus);
        let events = is_watched.then(|| EventThread::spawn(&bus)).transpose()?;
        Ok(Instance { events, bus, parts: self })
    }

    fn connect_drives(&self, machine: &MachineConfig) -> Result<Vec<RemoteDrive>> {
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
        let drives = machine.drives.iter().enumerate();
        drives.filter(|(_, drive)| drive.vhost_user).map(connect).collect()
    }
}

/// One with no TAP.
fn interface(config: &InterfaceConfig, equipment: &Equipment, owner: &Arc<dyn Owner>) -> Interface {
    let mmds = equipment.config.mmds.as_ref().filter(|mmds| mmds.interfaces.contains(&config.id));
    let opener = owner.clone();
    let reporter = owner.clone();
    let uplink = UplinkConfig {
        has_network: equipment.has_network,
        open: Box::new(move || opener.open_link().map(Into::into)),
        report: Box::new(move |report| reporter.notify(Notice::Audit(report))),
    };
    Interface {
        id: config.id.clone(),
        mac: config.mac,
        mtu: config.mtu,
        link: None,
        uplink: config.uplink.then_some(uplink),
        responder: mmds.map(|mmds| Box::new(Mmds::new(mmds, owner.clone().metadata())) as _),
        receive_limit: config.receive_limit,
        transmit_limit: config.transmit_limit,
    }
}

impl Instance {
    pub fn update(&mut self, update: Update) -> Result<()> {
        if matches!(update, Update::Limit(..) | Update::Network(true)) {
            self.watch()?;
        }
        let bus = &self.bus;
        match update {
            Update::Limit(limited, limit) => bus.change(|it| it.set_limit(&limited, limit)),
            // It holds even for a guest that has stopped, since a rollback may revive it in this VM.
            Update::Network(has_network) => {
                bus.drive(&mut *bus.enter()?, |devices| devices.set_network(has_network));
                Ok(())
            }
            Update::Balloon(balloon) => bus.change(|devices| devices.set_balloon(balloon)),
            Update::Disk(id, info) => {
                let disk = OwnersDisk { owner: bus.owner.clone(), info };
                bus.change(|devices| devices.replace_disk(&id, disk))
            }
            Update::CtrlAltDel => bus.change(|devices| devices.press_ctrl_alt_del()),
        }
    }

    /// Starts the devices' thread, unless there is one.
    pub(super) fn watch(&mut self) -> Result<()> {
        if self.events.is_none() {
            self.events = Some(EventThread::spawn(&self.bus)?);
        }
        Ok(())
    }
}

impl DeviceBus {
    /// Lets the host do something to the devices of a guest that has not stopped.
    fn change<T>(
        &self,
        change: impl FnOnce(&mut Devices) -> Result<T, coppice_devices::Error>,
    ) -> Result<T> {
        let bus_state = &mut *self.enter()?;
        bus_state.condition().check_alive()?;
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

    pub fn balloon_report(&self) -> Result<BalloonReport> {
        self.change(|devices| devices.balloon_report())
    }

    /// What the devices have done since this last worked.
    pub fn take_counters(&self) -> Result<Vec<(DeviceId, Counters)>> {
        Ok(self.enter()?.devices.take_counters().collect())
    }
}
