//! The devices and the call channel under one lock, which vCPUs, callers and pauses all take.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use coppice_devices::{Devices, Power, layout};
use coppice_protocol::Request;
use parking_lot::{Mutex, MutexGuard};

use super::channel::{CallEnd, Channel, Finished};
use super::vcpus::VcpuGate;
use super::{CallRequest, Event, HostResources};
use crate::drive::Drive;
use crate::error::{ErrorKind, Result, stopped};

/// No device holds the bus for this long, unless it waits for the host.
const STALL: Duration = Duration::from_millis(50);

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

pub struct DeviceBus {
    bus_state: Mutex<BusState>,
    /// Readable while a device, waiting for a slow disk, holds the bus.
    published: Mutex<RunState>,
    pub(super) gate: Arc<VcpuGate>,
    pub(super) resources: Arc<HostResources>,
}

#[derive(Default)]
struct RunState {
    stopped: Option<String>,
    user_paused: bool,
}

pub(super) struct BusState {
    pub devices: Devices<Drive>,
    pub channel: Channel,
    /// Why the guest cannot run until it is restored.
    pub stopped: Option<String>,
    /// The user has paused it.
    pub user_paused: bool,
}

impl DeviceBus {
    pub(super) fn new(
        devices: Devices<Drive>,
        gate: Arc<VcpuGate>,
        resources: Arc<HostResources>,
    ) -> Self {
        let channel = Channel::new(resources.clone());
        let stopped = Some("the guest has not been started".into());
        Self {
            bus_state: Mutex::new(BusState { devices, channel, stopped, user_paused: false }),
            published: Mutex::default(),
            gate,
            resources,
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, BusState> {
        self.bus_state.lock()
    }

    pub(super) fn publish(&self, bus_state: &BusState) {
        let stopped = bus_state.stopped.clone();
        *self.published.lock() = RunState { stopped, user_paused: bus_state.user_paused };
    }

    /// Whether a device is in the middle of something slow, which a pause would have to wait for.
    pub fn is_stalled(&self) -> bool {
        self.bus_state.try_lock_for(STALL).is_none()
    }

    pub(super) fn port_read(&self, port: u16, data: &mut [u8]) {
        self.lock().devices.port_read(port, data);
    }

    pub(super) fn port_write(&self, port: u16, data: &[u8]) {
        let power = self.lock().devices.port_write(port, data);
        let reason = match power {
            None => return,
            Some(Power::Off) => "the guest powered off".into(),
            Some(Power::Reset) => match self.resources.panic_message() {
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
            return self.resources.report(Event::Booted);
        }
        self.drive(&mut self.lock(), |devices| devices.mmio_write(address, data));
    }

    /// Lets the devices do something, then reads whatever that brought in on the call channel.
    pub(super) fn drive(
        &self,
        bus_state: &mut BusState,
        action: impl FnOnce(&mut Devices<Drive>) -> Result<(), coppice_devices::Error>,
    ) {
        let BusState { devices, channel, .. } = bus_state;
        let done = action(devices).map_err(Into::into);
        let done = self.check_memory().and(done).and_then(|()| channel.receive(devices));
        if let Err(error) = done {
            self.stop_locked(bus_state, Stop::failed(error));
        }
    }

    /// Lets the devices finish what the guest has asked of them, and holds back the rest.
    pub(super) fn pause(&self, bus_state: &mut BusState) {
        if let Err(error) = bus_state.devices.answer_doorbells() {
            self.stop_locked(bus_state, Stop::failed(error));
        }
        bus_state.devices.pause();
    }

    /// Fails if a page of the guest's memory could not be read, at any time so far.
    pub(super) fn check_memory(&self) -> Result<()> {
        self.gate.poisoned().map_or(Ok(()), |reason| Err(ErrorKind::Host.because(reason)))
    }

    pub(super) fn stop(&self, stop: Stop) {
        self.stop_locked(&mut self.lock(), stop);
    }

    fn stop_locked(&self, bus_state: &mut BusState, Stop { reason, failed }: Stop) {
        self.gate.kick();
        if bus_state.stopped.is_some() {
            return;
        }
        if !failed {
            // It stops whatever comes of this.
            let _ = bus_state.devices.answer_doorbells();
        }
        bus_state.devices.pause();
        bus_state.stopped = Some(reason.clone());
        self.publish(bus_state);
        if !bus_state.channel.has_atomic_call() {
            self.resources.report(Event::Stopped { reason: &reason, failed });
        }
        bus_state.channel.end_all(&CallEnd::GuestFailed(reason));
    }

    /// Stops a guest that the host cannot keep.
    pub fn fail(&self, reason: &str) {
        self.stop(Stop::failed(reason));
    }

    pub(super) fn shut_down(&self, end: CallEnd) {
        let mut bus_state = self.lock();
        self.gate.kick();
        self.pause(&mut bus_state);
        bus_state.devices.unplug();
        bus_state.channel.end_all(&end);
        bus_state.stopped.get_or_insert_with(|| "its VM is gone".into());
    }

    pub fn stop_reason(&self) -> Option<String> {
        self.published.lock().stopped.clone()
    }

    pub fn is_user_paused(&self) -> bool {
        self.published.lock().user_paused
    }

    /// Types on the serial console, and returns how many bytes it took.
    pub fn console_input(&self, bytes: &[u8]) -> usize {
        self.lock().devices.console_input(bytes)
    }

    /// Whether init has connected. Fails if the guest is not running.
    pub fn accepts_calls(&self) -> Result<bool> {
        let bus_state = self.lock();
        bus_state.check_running().map(|()| bus_state.devices.channel_open())
    }

    /// Starts a call. Returns its id, and where its end will arrive.
    pub fn start_call(
        self: &Arc<Self>,
        call_request: CallRequest,
    ) -> Result<(u64, Receiver<Finished>)> {
        let bus_state = &mut *self.lock();
        bus_state.check_running()?;
        bus_state.channel.start(&mut bus_state.devices, call_request, self)
    }

    /// Has init freeze the guest's processes until the next pause is over. So in every copy of a
    /// snapshot they go on only after init has reseeded the kernel and set the clock.
    pub fn freeze(&self, patience: Duration) {
        let mut guard = self.lock();
        let bus_state = &mut *guard;
        let running = bus_state.check_running().ok();
        let answer = running.and_then(|()| bus_state.channel.freeze(&mut bus_state.devices));
        drop(guard);
        // A guest that does not answer is saved as it is.
        answer.map(|answer| answer.recv_timeout(patience));
    }

    /// A clock that runs only while the host lets the guest run. It must be read often.
    pub fn guest_time(&self, time_scale: u32) -> Duration {
        self.gate.guest_time(time_scale)
    }

    /// Sends init a request about a call. Returns false if the call is over.
    pub(super) fn tell_call(&self, id: u64, request: Request) -> bool {
        let bus_state = &mut *self.lock();
        bus_state.channel.tell(&mut bus_state.devices, id, request)
    }

    /// Ends a call on our side, and asks init to kill it.
    pub fn abandon_call(&self, id: u64, end: CallEnd) {
        let bus_state = &mut *self.lock();
        bus_state.channel.abandon(&mut bus_state.devices, id, end);
    }

    /// How many frames init has sent, or `None` while the user has paused the guest.
    pub fn frames_heard(&self) -> Option<u64> {
        let bus_state = self.lock();
        (!bus_state.user_paused).then(|| bus_state.channel.heard())
    }

    /// Asks init for a sign of life. Returns whether there is an init to ask.
    pub fn ping(&self) -> bool {
        let bus_state = &mut *self.lock();
        bus_state.channel.ping(&mut bus_state.devices).is_ok()
    }

    /// Takes init's answer to a ping since the last call: whether calls left processes behind.
    pub fn take_busy(&self) -> Option<bool> {
        self.lock().channel.take_busy()
    }
}

impl BusState {
    pub fn check_alive(&self) -> Result<()> {
        self.stopped.as_deref().map_or(Ok(()), |reason| Err(stopped(reason)))
    }

    fn check_running(&self) -> Result<()> {
        self.check_alive()?;
        if self.user_paused {
            return Err(ErrorKind::WrongState.because("the sandbox is paused; resume it first"));
        }
        Ok(())
    }
}
