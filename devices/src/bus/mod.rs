//! All the devices of one machine, and the routing of the guest's accesses to them.

mod host;

use std::io::Write;

use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress};

use crate::keyboard::Keyboard;
use crate::layout::*;
use crate::limiter::Limiter;
use crate::serial::{self, Serial};
use crate::virtio::balloon::Balloon;
use crate::virtio::block::Block;
use crate::virtio::mmio::{self, Transport};
use crate::virtio::net::Net;
use crate::virtio::remote::Remote;
use crate::virtio::vsock::Vsock;
use crate::virtio::{Device, Reach, Wake};
use crate::watch::Watch;
use crate::{
    BalloonConfig, DeviceId, Discard, Disk, Drive, Error, Fault, Interface, Interrupt, Ram,
    RateLimit, RemoteDrive, random,
};

const SERIAL_LAST_PORT: u16 = SERIAL_PORT + 7;
const SLEEP_ENABLE: u8 = 1 << 5;

/// Which devices a machine has.
pub struct Config<D> {
    /// The block devices, in the guest's order.
    pub drives: Vec<Drive<D>>,
    /// The block devices that other processes serve, in the guest's order.
    pub remote_drives: Vec<RemoteDrive>,
    /// The guest's vsock address, if it has vsock.
    pub vsock_cid: Option<u32>,
    /// The limit of its entropy device, if it has one.
    pub rng: Option<RateLimit>,
    /// The network devices, in the guest's order.
    pub interfaces: Vec<Interface>,
    /// Its balloon, with the means to give memory back.
    pub balloon: Option<(BalloonConfig, Discard)>,
    /// Takes the serial port's output. It must never block.
    pub console: Box<dyn Write + Send>,
    /// Where a buffer that a device only reads may lie, if that is more than RAM.
    pub readable: Option<Ram>,
}

impl<D> Default for Config<D> {
    fn default() -> Self {
        Self {
            drives: Default::default(),
            remote_drives: Default::default(),
            vsock_cid: Default::default(),
            rng: Default::default(),
            interfaces: Default::default(),
            balloon: Default::default(),
            console: Box::new(std::io::sink()),
            readable: Default::default(),
        }
    }
}

/// The guest's request to stop the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    /// It wants to reboot.
    Reset,
    /// It wants to power off.
    Off,
}

/// All that the devices hold outside guest RAM and the disks.
///
/// Snapshots store it by field name, so no field within it is ever renamed or given a new meaning.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    serial: serial::State,
    virtio: Vec<mmio::State>,
    #[serde(default)]
    keyboard: Keyboard,
    #[serde(default)]
    has_processes: Option<bool>,
}

impl State {
    /// Whether the guest is known to have had no processes of its users.
    pub fn is_idle(&self) -> bool {
        self.has_processes == Some(false)
    }

    /// For a guest with a call under way, whose program runs on in every copy of it.
    pub fn assume_processes(&mut self) {
        self.has_processes = self.has_processes.and(Some(true));
    }
}

/// The devices of one machine.
pub struct Devices<D> {
    ram: Ram,
    interrupt: Interrupt,
    serial: Serial,
    keyboard: Keyboard,
    virtio: Vec<Transport<D>>,
    watch: Option<Watch>,
    paused: bool,
    /// What the far end of the call channel last said of the guest's processes, if it says that. It
    /// is kept here since it must be saved and restored in step with the channel.
    pub has_processes: Option<bool>,
}

impl<D: Disk> Devices<D> {
    /// Makes the devices, paused. It opens no descriptor and writes no guest RAM.
    pub fn new(config: Config<D>, ram: Ram, interrupt: Interrupt) -> Result<Self, Error> {
        let vsock = config.vsock_cid.map(Vsock::new).transpose()?;
        let mut drives: Vec<_> =
            config.drives.into_iter().map(Block::new).map(Device::Block).collect();
        for drive in config.remote_drives {
            drives.insert(drive.index.min(drives.len()), Device::Remote(Remote::new(drive)));
        }
        let nets = config.interfaces.into_iter().map(Net::new).map(Box::new).map(Device::Net);
        let balloon = config.balloon.map(|(config, discard)| Balloon::new(config, discard));
        let readable = config.readable.unwrap_or_else(|| ram.clone());
        let reach = Reach { ram: ram.clone(), readable };
        let virtio: Vec<_> = drives
            .into_iter()
            .chain(vsock.map(|vsock| Device::Vsock(Box::new(vsock))))
            .chain(config.rng.map(Limiter::new).map(Device::Rng))
            .chain(nets)
            .chain(balloon.map(Box::new).map(Device::Balloon))
            .zip(VIRTIO_FIRST_IRQ..)
            .map(|(device, irq)| Transport::new(device, reach.clone(), interrupt.clone(), irq))
            .collect();
        if virtio.len() > MAX_VIRTIO {
            return Err(Error::TooManyDevices(virtio.len()));
        }
        let serial = Serial::new(config.console, interrupt.clone());
        let keyboard = Keyboard::default();
        Ok(Self {
            ram,
            interrupt,
            serial,
            keyboard,
            virtio,
            watch: None,
            paused: true,
            has_processes: None,
        })
    }

    /// Reads an I/O port once for each byte of `data`. An unclaimed port reads as `0xff`.
    pub fn port_read(&mut self, port: u16, data: &mut [u8]) {
        data.fill_with(|| match port {
            SERIAL_PORT..=SERIAL_LAST_PORT => self.serial.read((port - SERIAL_PORT) as u8),
            SLEEP_PORT => 0,
            KEYBOARD_PORT => self.keyboard.read_data(),
            RESET_PORT => self.keyboard.status(),
            _ => 0xff,
        });
        self.serve_keyboard();
    }

    /// Writes each byte of `data` to an I/O port.
    pub fn port_write(&mut self, port: u16, data: &[u8]) -> Option<Power> {
        for &byte in data {
            match port {
                SERIAL_PORT..=SERIAL_LAST_PORT => {
                    self.serial.write((port - SERIAL_PORT) as u8, byte)
                }
                SLEEP_PORT if byte & SLEEP_ENABLE != 0 && (byte >> 2) & 0b111 == SLEEP_TYPE_OFF => {
                    return Some(Power::Off);
                }
                RESET_PORT if byte == RESET_VALUE => return Some(Power::Reset),
                RESET_PORT => self.keyboard.write_command(byte),
                KEYBOARD_PORT => self.keyboard.write_data(byte),
                _ => {}
            }
        }
        self.serve_keyboard();
        None
    }

    /// Presses and releases Ctrl-Alt-Del.
    pub fn press_ctrl_alt_del(&mut self) -> Result<(), Error> {
        let pressed = self.keyboard.press_ctrl_alt_del();
        self.serve_keyboard();
        pressed.then_some(()).ok_or(Error::KeyboardFull)
    }

    fn serve_keyboard(&mut self) {
        if !self.paused && self.keyboard.take_interrupt() {
            (self.interrupt)(KEYBOARD_IRQ);
        }
    }

    /// Reads a device's registers. An unclaimed address reads as zeros.
    pub fn mmio_read(&mut self, address: u64, data: &mut [u8]) {
        data.fill(0);
        if let Some((index, offset)) = self.virtio_at(address) {
            self.virtio[index].read(offset, data);
        }
    }

    /// Writes a device's register, and serves the requests that this announces. While the devices
    /// are paused, the requests wait for [`resume`](Self::resume).
    ///
    /// An error means that the guest has broken the device.
    pub fn mmio_write(&mut self, address: u64, data: &[u8]) -> Result<(), Error> {
        let (Some((index, offset)), Ok(word)) = (self.virtio_at(address), data.try_into()) else {
            return Ok(());
        };
        let wake = self.virtio[index].write(offset, u32::from_le_bytes(word))?;
        wake.map_or(Ok(()), |wake| self.serve(index, wake))
    }

    /// The drives' disks, in the order of the configuration.
    pub fn disks(&mut self) -> impl Iterator<Item = &mut D> {
        self.virtio.iter_mut().filter_map(|transport| match &mut transport.device {
            Device::Block(block) => Some(block.disk()),
            _ => None,
        })
    }

    /// Holds back requests and input, so that guest RAM and the interrupt lines stay as they are.
    pub fn pause(&mut self) {
        self.paused = true;
    }

    /// Serves all that was held back, including requests whose notification a restore has lost.
    pub fn resume(&mut self) -> Result<(), Error> {
        self.paused = false;
        self.serve_keyboard();
        // One broken device does not keep the others waiting.
        let served = (0..self.virtio.len()).map(|index| self.serve(index, Wake::Resumed));
        served.fold(Ok(()), Result::and)
    }

    /// The devices' present state.
    pub fn save(&self) -> State {
        State {
            serial: self.serial.save(),
            virtio: self.virtio.iter().map(Transport::save).collect(),
            keyboard: self.keyboard.clone(),
            has_processes: self.has_processes,
        }
    }

    /// Moves the devices to `state` and leaves them paused, or fails and changes nothing. It
    /// touches no guest RAM and raises no interrupt.
    ///
    /// Users' vsock connections end: on the host now, and in the guest on resuming.
    pub fn restore(&mut self, state: &State) -> Result<(), Error> {
        let refused = |device: &str, fault| Error::Restore { device: device.into(), fault };
        if state.virtio.len() != self.virtio.len() {
            let fault = Fault::Invalid("the saved machine has a different number of them");
            return Err(refused("the virtio devices", fault));
        }
        let checked = (self.virtio.iter().zip(&state.virtio))
            .map(|(transport, state)| transport.check(state))
            .collect::<Result<Vec<_>, _>>()?;
        self.serial.restore(&state.serial).map_err(|fault| refused("the serial port", fault))?;
        for (transport, checked) in self.virtio.iter_mut().zip(checked) {
            transport.restore(checked);
        }
        self.keyboard.clone_from(&state.keyboard);
        self.has_processes = state.has_processes;
        self.paused = true;
        Ok(())
    }

    /// Gives the guest a new VM generation id and tells it so, even while paused.
    pub fn new_generation(&mut self) -> Result<(), Error> {
        let mut id = [0; 16];
        random::fill(&mut id)
            .and_then(|()| Ok(self.ram.write_slice(&id, GuestAddress(GENERATION_ID_ADDRESS))?))
            .map_err(|fault| Error::Failed { device: "VMGenID".into(), fault })?;
        (self.interrupt)(GENERATION_ID_IRQ);
        Ok(())
    }

    /// Types on the console, and returns how many of the bytes it took.
    pub fn console_input(&mut self, bytes: &[u8]) -> usize {
        if self.paused { 0 } else { self.serial.input(bytes) }
    }

    /// How many bytes [`console_input`](Self::console_input) would take.
    pub fn console_room(&self) -> usize {
        if self.paused { 0 } else { self.serial.room() }
    }

    /// Whether the guest has the call channel open.
    pub fn channel_open(&self) -> bool {
        self.vsock().is_some_and(|vsock| vsock.channel.is_open())
    }

    /// Queues all of `bytes` on the call channel, and delivers as much as the guest has room for.
    pub fn channel_send(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.with_vsock(|vsock| vsock.channel.send(bytes))
    }

    /// How many bytes are queued for the guest. The caller is to keep this bounded.
    pub fn channel_backlog(&self) -> usize {
        self.vsock().map_or(0, |vsock| vsock.channel.backlog())
    }

    /// The unread bytes from the guest, 256 KiB at most. They outlast the channel's closing, until
    /// it is opened again.
    ///
    /// More arrive only in [`mmio_write`](Self::mmio_write) and [`resume`](Self::resume).
    pub fn channel_received(&self) -> &[u8] {
        self.vsock().map_or(&[], |vsock| vsock.channel.received())
    }

    /// Drops up to `len` bytes from the front of the received ones, so the guest may send more.
    pub fn channel_consume(&mut self, len: usize) -> Result<(), Error> {
        self.with_vsock(|vsock| {
            vsock.channel.consume(len);
            Ok(())
        })
    }

    fn virtio_at(&self, address: u64) -> Option<(usize, u32)> {
        let offset = address.checked_sub(VIRTIO_BASE)?;
        let index = (offset / VIRTIO_SIZE) as usize;
        (index < self.virtio.len()).then_some((index, (offset % VIRTIO_SIZE) as u32))
    }

    fn vsock(&self) -> Option<&Vsock> {
        self.virtio.iter().find_map(Transport::vsock)
    }

    /// Changes the host's side of vsock, then tells the guest what follows from that.
    fn with_vsock(
        &mut self,
        change: impl FnOnce(&mut Vsock) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for (index, transport) in self.virtio.iter_mut().enumerate() {
            if let Some(vsock) = transport.vsock_mut() {
                change(vsock)?;
                return self.serve(index, Wake::Host);
            }
        }
        Err(Error::Missing(DeviceId::Vsock))
    }
}
