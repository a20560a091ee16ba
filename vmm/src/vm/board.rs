//! The devices and the call channel under one lock, which vCPUs, callers and pauses all take.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use coppice_devices::{Devices, Power, layout};
use coppice_protocol::Request;
use parking_lot::{Mutex, MutexGuard};

use super::channel::{Channel, End, Finished};
use super::vcpus::Throttle;
use super::{Event, Order, Wiring};
use crate::drive::Drive;
use crate::error::{ErrorKind, Result};

/// Why a guest no longer runs.
pub struct Stop {
    reason: String,
    failed: bool,
}

impl Stop {
    /// It reset the machine or turned it off.
    pub fn orderly(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), failed: false }
    }

    pub fn failed(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), failed: true }
    }
}

pub struct Board {
    circuit: Mutex<Circuit>,
    pub(super) throttle: Arc<Throttle>,
    pub(super) wiring: Arc<Wiring>,
}

pub(super) struct Circuit {
    pub devices: Devices<Drive>,
    pub channel: Channel,
    /// Why the guest cannot run until it is restored.
    pub stopped: Option<String>,
    /// The user has paused it.
    pub held: bool,
}

impl Board {
    pub(super) fn new(
        devices: Devices<Drive>,
        throttle: Arc<Throttle>,
        wiring: Arc<Wiring>,
    ) -> Self {
        let channel = Channel::new(wiring.clone());
        let stopped = Some("the guest has not been started".into());
        Self {
            circuit: Mutex::new(Circuit { devices, channel, stopped, held: false }),
            throttle,
            wiring,
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Circuit> {
        self.circuit.lock()
    }

    pub(super) fn port_read(&self, port: u16, data: &mut [u8]) {
        self.lock().devices.port_read(port, data);
    }

    pub(super) fn port_write(&self, port: u16, data: &[u8]) {
        let power = self.lock().devices.port_write(port, data);
        let reason = match power {
            None => return,
            Some(Power::Off) => "the guest powered off".into(),
            Some(Power::Reset) => match self.wiring.panic_message() {
                Some(message) => format!("the guest's kernel panicked: {message}"),
                None => "the guest rebooted".into(),
            },
        };
        self.stop(Stop::orderly(reason));
    }

    pub(super) fn mmio_read(&self, address: u64, data: &mut [u8]) {
        self.lock().devices.mmio_read(address, data);
    }

    pub(super) fn mmio_write(&self, address: u64, data: &[u8]) {
        if address == layout::BOOT_TIMER_ADDRESS && data == [layout::BOOTED] {
            return self.wiring.report(Event::Booted);
        }
        self.drive(&mut self.lock(), |devices| devices.mmio_write(address, data));
    }

    /// Lets the devices do something, then reads whatever that brought in on the call channel.
    pub(super) fn drive(
        &self,
        circuit: &mut Circuit,
        action: impl FnOnce(&mut Devices<Drive>) -> Result<(), coppice_devices::Error>,
    ) {
        let Circuit { devices, channel, .. } = circuit;
        let done = action(devices).map_err(Into::into);
        let done = self.check_memory().and(done).and_then(|()| channel.receive(devices));
        if let Err(error) = done {
            self.stop_locked(circuit, Stop::failed(error));
        }
    }

    /// Lets the devices finish what the guest has asked of them, and holds back the rest.
    pub(super) fn pause(&self, circuit: &mut Circuit) {
        if let Err(error) = circuit.devices.answer_doorbells() {
            self.stop_locked(circuit, Stop::failed(error));
        }
        circuit.devices.pause();
    }

    /// Fails if a page of the guest's memory could not be read, at any time so far.
    pub(super) fn check_memory(&self) -> Result<()> {
        self.throttle.ruined().map_or(Ok(()), |reason| Err(ErrorKind::Host.because(reason)))
    }

    pub(super) fn stop(&self, stop: Stop) {
        self.stop_locked(&mut self.lock(), stop);
    }

    fn stop_locked(&self, circuit: &mut Circuit, Stop { reason, failed }: Stop) {
        self.throttle.close();
        if circuit.stopped.is_some() {
            return;
        }
        if !failed {
            // It stops whatever comes of this.
            let _ = circuit.devices.answer_doorbells();
        }
        circuit.devices.pause();
        if !circuit.channel.has_atomic_call() {
            self.wiring.report(Event::Stopped { reason: &reason, failed });
        }
        circuit.channel.end_all(&End::GuestFailed(reason.clone()));
        circuit.stopped = Some(reason);
    }

    /// Stops a guest that the host cannot keep.
    pub fn fail(&self, reason: &str) {
        self.stop(Stop::failed(reason));
    }

    pub(super) fn shut_down(&self, end: End) {
        let mut circuit = self.lock();
        self.throttle.close();
        self.pause(&mut circuit);
        circuit.devices.unplug();
        circuit.channel.end_all(&end);
        circuit.stopped.get_or_insert_with(|| "its VM is gone".into());
    }

    pub fn stop_reason(&self) -> Option<String> {
        self.lock().stopped.clone()
    }

    pub fn is_held(&self) -> bool {
        self.lock().held
    }

    /// Types on the serial console, and returns how many bytes it took.
    pub fn console_input(&self, bytes: &[u8]) -> usize {
        self.lock().devices.console_input(bytes)
    }

    /// Whether init has connected. Fails if the guest is not running.
    pub fn accepts_calls(&self) -> Result<bool> {
        let circuit = self.lock();
        circuit.check_running().map(|()| circuit.devices.channel_open())
    }

    /// Starts a call. Returns its id, and where its end will arrive.
    pub fn start_call(self: &Arc<Self>, order: Order) -> Result<(u64, Receiver<Finished>)> {
        let circuit = &mut *self.lock();
        circuit.check_running()?;
        circuit.channel.start(&mut circuit.devices, order, self)
    }

    /// Has init freeze the guest's processes until the next pause is over. So in every copy of a
    /// snapshot they go on only after init has reseeded the kernel and set the clock.
    pub fn freeze(&self, patience: Duration) {
        let mut guard = self.lock();
        let circuit = &mut *guard;
        let running = circuit.check_running().ok();
        let answer = running.and_then(|()| circuit.channel.freeze(&mut circuit.devices));
        drop(guard);
        // A guest that does not answer is saved as it is.
        answer.map(|answer| answer.recv_timeout(patience));
    }

    /// A clock that runs only while the host lets the guest run. It must be read often.
    pub fn guest_time(&self, time_scale: u32) -> Duration {
        self.throttle.guest_time(time_scale)
    }

    /// Sends init a request about a call. Returns false if the call is over.
    pub(super) fn tell_call(&self, id: u64, request: Request) -> bool {
        let circuit = &mut *self.lock();
        circuit.channel.tell(&mut circuit.devices, id, request)
    }

    /// Ends a call on our side, and asks init to kill it.
    pub fn abandon_call(&self, id: u64, end: End) {
        let circuit = &mut *self.lock();
        circuit.channel.abandon(&mut circuit.devices, id, end);
    }

    /// How many frames init has sent, or `None` while the user has paused the guest.
    pub fn frames_heard(&self) -> Option<u64> {
        let circuit = self.lock();
        (!circuit.held).then(|| circuit.channel.heard())
    }

    /// Asks init for a sign of life. Returns whether there is an init to ask.
    pub fn ping(&self) -> bool {
        let circuit = &mut *self.lock();
        circuit.channel.ping(&mut circuit.devices).is_ok()
    }

    /// Takes init's answer to a ping since the last call: whether calls left processes behind.
    pub fn take_busy(&self) -> Option<bool> {
        self.lock().channel.take_busy()
    }
}

impl Circuit {
    pub fn check_alive(&self) -> Result<()> {
        self.stopped.as_deref().map_or(Ok(()), |reason| Err(crate::sandbox::stopped(reason)))
    }

    fn check_running(&self) -> Result<()> {
        self.check_alive()?;
        if self.held {
            return Err(ErrorKind::WrongState.because("the sandbox is paused; resume it first"));
        }
        Ok(())
    }
}
