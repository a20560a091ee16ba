//! The virtio-mmio transport, version 2.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK,
    VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

use super::queue::{self, Queue, Setup};
use super::vsock::Vsock;
use super::{Device, DeviceState, Reach, Wake};
use crate::error::require;
use crate::{Counters, Disk, Error, Fault, Interrupt};

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;

/// One virtio device, behind its registers.
pub(crate) struct Transport<D> {
    pub device: Device<D>,
    pub counters: Counters,
    /// When the device is to be served again, if nothing else happens.
    pub deadline: Option<Instant>,
    /// Whether the device has been told what the driver has agreed to.
    started: bool,
    registers: Registers,
    /// Empty unless the device is running.
    queues: Vec<Queue>,
    reach: Reach,
    interrupt: Interrupt,
    irq: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Registers {
    status: u32,
    interrupt_status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: u64,
    queue_select: u32,
    queues: Vec<Setup>,
    /// The device's configuration has changed, and the driver has yet to be interrupted for it.
    #[serde(default)]
    config_changed: bool,
    /// Lets the driver see that a change fell between two of its reads.
    #[serde(default)]
    config_generation: u32,
}

impl Registers {
    fn new(queues: usize) -> Self {
        Self { queues: vec![Setup::default(); queues], ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct State {
    registers: Registers,
    device: DeviceState,
}

/// A state that has been found fit to restore.
pub(crate) struct Checked<'a> {
    state: &'a State,
    queues: Vec<Queue>,
}

impl<D: Disk> Transport<D> {
    pub fn new(device: Device<D>, reach: Reach, interrupt: Interrupt, irq: u32) -> Self {
        let registers = Registers::new(device.queues_offered());
        Self {
            device,
            counters: Default::default(),
            deadline: Default::default(),
            started: Default::default(),
            registers,
            queues: Default::default(),
            reach,
            interrupt,
            irq,
        }
    }

    pub fn vsock(&self) -> Option<&Vsock> {
        match &self.device {
            Device::Vsock(vsock) => Some(vsock),
            _ => None,
        }
    }

    pub fn vsock_mut(&mut self) -> Option<&mut Vsock> {
        match &mut self.device {
            Device::Vsock(vsock) => Some(vsock),
            _ => None,
        }
    }

    /// Leaves `data` as it is where there is nothing to read.
    pub fn read(&self, offset: u32, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            self.device.read_config(offset as usize, data);
        } else if let Ok(word) = <&mut [u8; 4]>::try_from(data) {
            *word = self.register(offset).to_le_bytes();
        }
    }

    fn register(&self, offset: u32) -> u32 {
        let registers = &self.registers;
        let queue = registers.queues.get(registers.queue_select as usize);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.device.id(),
            VIRTIO_MMIO_DEVICE_FEATURES => match registers.device_features_select {
                half @ (0 | 1) => (self.device.features() >> (32 * half)) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |_| queue::MAX_SIZE.into()),
            VIRTIO_MMIO_QUEUE_READY => queue.map_or(0, |queue| queue.ready.into()),
            VIRTIO_MMIO_INTERRUPT_STATUS => registers.interrupt_status,
            VIRTIO_MMIO_STATUS => registers.status,
            VIRTIO_MMIO_CONFIG_GENERATION => registers.config_generation,
            // A length of all ones says that there is no shared memory.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        }
    }

    /// Writes a register, and says whether that gives the device something to serve.
    pub fn write(&mut self, offset: u32, value: u32) -> Result<Option<Wake>, Error> {
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => return Ok(Some(Wake::Notified(value))),
            VIRTIO_MMIO_INTERRUPT_ACK => registers.interrupt_status &= !value,
            VIRTIO_MMIO_STATUS if value == 0 => self.reset(),
            VIRTIO_MMIO_STATUS => return self.add_status(value).map_err(|fault| self.fail(fault)),
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES if registers.status & FEATURES_OK == 0 => {
                set_half(&mut registers.driver_features, registers.driver_features_select, value);
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue_select = value,
            VIRTIO_MMIO_CONFIG.. => self.device.write_config(offset - VIRTIO_MMIO_CONFIG, value),
            _ if registers.status & DRIVER_OK == 0 => self.set_up_queue(offset, value),
            VIRTIO_MMIO_QUEUE_READY
                if value == 0 && (registers.queue_select as usize) < self.queues.len() =>
            {
                self.set_up_queue(offset, value);
                return Err(self.fail(Fault::Invalid("its driver stopped a virtqueue in use")));
            }
            _ => {}
        }
        Ok(None)
    }

    fn set_up_queue(&mut self, offset: u32, value: u32) {
        let Some(queue) = self.registers.queues.get_mut(self.registers.queue_select as usize)
        else {
            return;
        };
        match offset {
            VIRTIO_MMIO_QUEUE_NUM => queue.size = value,
            VIRTIO_MMIO_QUEUE_READY => queue.ready = value == 1,
            VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut queue.descriptors, 0, value),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut queue.descriptors, 1, value),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut queue.available, 0, value),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut queue.available, 1, value),
            VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut queue.used, 0, value),
            VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut queue.used, 1, value),
            _ => {}
        }
    }

    /// Only a reset takes a bit of the status away.
    fn add_status(&mut self, status: u32) -> Result<Option<Wake>, Fault> {
        let mut added = status & !self.registers.status & !NEEDS_RESET;
        if !self.offers(self.registers.driver_features) {
            added &= !FEATURES_OK;
        }
        self.registers.status |= added;
        if added & DRIVER_OK == 0 {
            return Ok(None);
        }
        self.queues = self.open_queues(&self.registers)?;
        Ok(Some(Wake::Resumed))
    }

    fn offers(&self, features: u64) -> bool {
        features & !self.device.features() == 0
    }

    /// The queues that the device has with these registers.
    fn open_queues(&self, registers: &Registers) -> Result<Vec<Queue>, Fault> {
        if registers.status & (DRIVER_OK | NEEDS_RESET) != DRIVER_OK {
            return Ok(Vec::new());
        }
        require(
            registers.status & FEATURES_OK != 0 && self.offers(registers.driver_features),
            "its driver started without agreeing on features that it offers",
        )?;
        let event_idx = registers.driver_features & (1 << VIRTIO_RING_F_EVENT_IDX) != 0;
        let setups =
            registers.queues.iter().take(self.device.queues_used(registers.driver_features));
        setups.map(|setup| Queue::new(setup, event_idx, &self.reach)).collect()
    }

    /// Lets the device work, then raises at most one interrupt for all of its queues.
    pub fn serve(&mut self, wake: Wake) -> Result<(), Error> {
        self.try_serve(wake).map_err(|fault| {
            let error = self.fail(fault);
            self.raise(VIRTIO_MMIO_INT_CONFIG);
            error
        })
    }

    fn try_serve(&mut self, wake: Wake) -> Result<(), Fault> {
        self.deadline = None;
        if self.queues.is_empty() {
            return Ok(());
        }
        if !std::mem::replace(&mut self.started, true) {
            self.device.start(self.registers.driver_features, &self.registers.queues)?;
        }
        self.deadline = self.device.serve(&mut self.queues, wake, &mut self.counters)?;
        let mut wanted = match &mut self.device {
            Device::Remote(remote) => std::mem::take(&mut remote.completed),
            _ => false,
        };
        for queue in &mut self.queues {
            wanted |= queue.wants_interrupt()?;
        }
        let changed = std::mem::take(&mut self.registers.config_changed);
        let reasons = (u32::from(wanted) * VIRTIO_MMIO_INT_VRING)
            | (u32::from(changed) * VIRTIO_MMIO_INT_CONFIG);
        if reasons != 0 {
            self.raise(reasons);
        }
        Ok(())
    }

    /// Has the driver told, when the device is next served, to read its configuration again.
    pub fn config_changed(&mut self) {
        self.registers.config_changed = true;
        self.registers.config_generation = self.registers.config_generation.wrapping_add(1);
    }

    fn raise(&mut self, reason: u32) {
        self.registers.interrupt_status |= reason;
        (self.interrupt)(self.irq);
    }

    fn fail(&mut self, fault: Fault) -> Error {
        self.registers.status |= NEEDS_RESET;
        self.queues.clear();
        self.device.reset();
        self.counters.failures += 1;
        Error::Failed { device: self.device.name().to_string(), fault }
    }

    fn reset(&mut self) {
        self.registers = Registers::new(self.device.queues_offered());
        self.started = false;
        self.queues.clear();
        self.device.reset();
    }

    pub fn save(&self) -> State {
        let mut registers = self.registers.clone();
        for (setup, queue) in registers.queues.iter_mut().zip(&self.queues) {
            setup.next = queue.position();
        }
        State { registers, device: self.device.save() }
    }

    pub fn check<'a>(&self, state: &'a State) -> Result<Checked<'a>, Error> {
        let check = || {
            self.device.check(&state.device)?;
            require(
                state.registers.queues.len() == self.device.queues_offered(),
                "it has the wrong number of virtqueues",
            )?;
            Ok(Checked { state, queues: self.open_queues(&state.registers)? })
        };
        check().map_err(|fault| Error::Restore { device: self.device.name().to_string(), fault })
    }

    pub fn restore(&mut self, Checked { state, queues }: Checked) {
        self.registers.clone_from(&state.registers);
        self.queues = queues;
        self.started = false;
        if self.device.restore(&state.device) {
            self.config_changed();
        }
    }
}

/// Sets the low (0) or high (1) half of a register.
fn set_half(register: &mut u64, half: u32, value: u32) {
    if half < 2 {
        let shift = 32 * half;
        *register = *register & !(u64::from(u32::MAX) << shift) | u64::from(value) << shift;
    }
}
