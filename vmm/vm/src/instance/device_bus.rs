//! The devices and the call channel under one lock, which vCPUs, callers and pauses all take.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use coppice_api::{Error, ErrorKind, Fault, Result};
use coppice_devices::{Power, layout};
use parking_lot::{Mutex, MutexGuard};

use super::channel::{Channel, Devices};
use super::console::Console;
use super::vcpus::{ExitHandler, Stop, VcpuGate};
use crate::call::{Opening, Tell};
use crate::messages::Activity;
use crate::owner::{Condition, Notice, Owner};

/// How long a message waits for the vCPUs and the devices, before the time scale.
pub const PAUSE_LIMIT: Duration = Duration::from_secs(20);
/// How long init has to freeze the guest's processes, before the time scale.
const FREEZE_LIMIT: Duration = Duration::from_secs(1);
/// No device holds the bus for this long, unless it waits for the host.
const STALL: Duration = Duration::from_millis(50);

pub struct DeviceBus {
    bus_state: Mutex<BusState>,
    /// Readable while a device, waiting for a slow disk, holds the bus.
    published: Mutex<Condition>,
    /// A pause has timed out, and so has not thawed the processes that were frozen for it.
    thaw_owed: AtomicBool,
    /// For init, once the bus is free.
    untold: Mutex<Vec<Tell>>,
    time_scale: u32,
    pub(super) gate: Arc<VcpuGate>,
    pub(super) owner: Arc<dyn Owner>,
    pub(super) console: Console,
}

pub(super) struct BusState {
    pub devices: Devices,
    pub channel: Channel,
    /// Why the guest cannot run until it is restored.
    pub stopped: Option<String>,
    /// The user has paused it.
    pub user_paused: bool,
    pub timeline: u64,
}

impl DeviceBus {
    pub(super) fn new(
        devices: Devices,
        channel: Channel,
        console: Console,
        gate: Arc<VcpuGate>,
        owner: Arc<dyn Owner>,
        time_scale: u32,
    ) -> Self {
        let stopped = Some("the guest has not been started".into());
        let bus_state = BusState { devices, channel, stopped, user_paused: false, timeline: 0 };
        Self {
            bus_state: Mutex::new(bus_state),
            published: Mutex::default(),
            thaw_owed: AtomicBool::new(false),
            untold: Mutex::default(),
            time_scale,
            gate,
            owner,
            console,
        }
    }

    /// Waits for as long as a device takes. It is for the VM's own threads.
    pub(super) fn lock(&self) -> MutexGuard<'_, BusState> {
        self.bus_state.lock()
    }

    /// As [`Self::lock`], for a message, whose sender holds its sandbox's state.
    pub(super) fn enter(&self) -> Result<MutexGuard<'_, BusState>> {
        let mut bus_state = self.lock_until(self.deadline()).ok_or_else(|| self.too_slow())?;
        self.pay_debts(&mut bus_state);
        Ok(bus_state)
    }

    pub(super) fn lock_until(&self, deadline: Instant) -> Option<MutexGuard<'_, BusState>> {
        self.bus_state.try_lock_until(deadline)
    }

    /// When a message that is sent now gives up.
    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.scaled(PAUSE_LIMIT)
    }

    pub(super) fn scaled(&self, limit: Duration) -> Duration {
        limit.saturating_mul(self.time_scale)
    }

    fn too_slow(&self) -> Error {
        ErrorKind::Host.because(format_args!(
            "the VM has waited {:?} for the host, most likely for a disk; it goes on when that answers",
            self.scaled(PAUSE_LIMIT)
        ))
    }

    /// Lets the guest go on as it was, after a pause that did not come about in time.
    pub(super) fn give_up_pause(self: &Arc<Self>) -> Error {
        self.thaw_owed.store(true, Ordering::Relaxed);
        let is_held = || self.condition().check_running().is_err();
        if !is_held() {
            self.gate.resume(self.clone());
        }
        // It may have stopped itself just then.
        if is_held() {
            self.gate.kick();
        }
        self.too_slow()
    }

    /// Tells init what it could not be told while the bus was taken.
    fn pay_debts(&self, BusState { devices, channel, .. }: &mut BusState) {
        if self.thaw_owed.swap(false, Ordering::Relaxed) {
            channel.thaw(devices);
        }
        let untold = std::mem::take(&mut *self.untold.lock());
        untold.into_iter().for_each(|tell| channel.tell(devices, tell));
    }

    pub(super) fn publish(&self, condition: Condition) {
        let mut published = self.published.lock();
        let condition = Condition { number: published.number, ..condition };
        if condition != *published {
            *published = Condition { number: condition.number + 1, ..condition };
            let notice = Notice::Condition(published.clone());
            drop(published);
            self.owner.notify(notice);
        }
    }

    /// Whether a device is in the middle of something slow, which a pause would have to wait for.
    pub fn is_stalled(&self) -> bool {
        self.bus_state.try_lock_for(STALL).is_none()
    }

    /// Lets the devices do something, then reads whatever that brought in on the call channel.
    pub(super) fn drive(
        &self,
        bus_state: &mut BusState,
        action: impl FnOnce(&mut Devices) -> Result<(), coppice_devices::Error>,
    ) {
        let BusState { devices, channel, .. } = bus_state;
        let done = action(devices).map_err(Into::into);
        let done = self.check_memory().and(done).and_then(|()| channel.receive(devices));
        if let Err(error) = done {
            self.stop_locked(bus_state, Stop::failed(error));
        }
        self.pay_debts(bus_state);
        self.publish(bus_state.condition());
    }

    /// Lets the devices finish what the guest has asked of them, and holds back the rest.
    pub(super) fn pause(&self, bus_state: &mut BusState) {
        if let Err(error) = bus_state.devices.answer_doorbells() {
            self.stop_locked(bus_state, Stop::failed(error));
        }
        bus_state.devices.pause();
    }

    /// Fails if a page of the guest's memory could not be read, at any time so far.
    pub fn check_memory(&self) -> Result<()> {
        self.gate.poisoned().map_or(Ok(()), |reason| Err(ErrorKind::Host.because(reason)))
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
        self.publish(bus_state.condition());
        // A pause that gave up may have let the vCPUs go on, not having heard yet.
        self.gate.kick();
        bus_state.channel.forget_calls();
        self.owner.notify(Notice::Stopped { timeline: bus_state.timeline, reason, failed });
    }

    /// Stops a guest that the host cannot keep.
    pub fn fail(&self, reason: &str) {
        self.stop(Stop::failed(reason));
    }

    pub(super) fn shut_down(&self) {
        let mut bus_state = self.lock();
        bus_state.channel.forget_calls();
        self.gate.kick();
        self.pause(&mut bus_state);
        bus_state.devices.unplug();
        bus_state.stopped.get_or_insert_with(|| "its VM is gone".into());
    }

    pub fn condition(&self) -> Condition {
        self.published.lock().clone()
    }

    /// Types on the serial console, and returns how many bytes it took.
    pub fn console_input(&self, bytes: &[u8]) -> Result<usize> {
        Ok(self.enter()?.devices.console_input(bytes))
    }

    pub fn start_call(&self, opening: Opening) -> Result<()> {
        self.enter()?.start_call(opening)
    }

    /// The same for a caller that does not wait to hear.
    pub fn start_call_or_notify(&self, opening: Opening) {
        self.notify_if_refused(opening.id, self.start_call(opening));
    }

    pub(super) fn notify_if_refused(&self, id: u64, started: Result<()>) {
        if let Err(error) = started {
            self.owner.notify(Notice::CallNotStarted(id, Fault::from(&error)));
        }
    }

    /// This never waits for long. A device that holds the bus passes it on when it is done.
    pub fn tell(&self, tell: Tell) {
        self.untold.lock().push(tell);
        if let Some(mut bus_state) = self.bus_state.try_lock_for(STALL) {
            self.pay_debts(&mut bus_state);
        }
    }

    /// Has init freeze the guest's processes until the next pause is over. So in every copy of a
    /// snapshot they go on only after init has reseeded the kernel and set the clock.
    pub fn freeze(&self) -> Result<()> {
        let mut guard = self.enter()?;
        let bus_state = &mut *guard;
        let running = bus_state.condition().check_running().ok();
        let answer = running.and_then(|()| bus_state.channel.freeze(&mut bus_state.devices));
        drop(guard);
        // A guest that does not answer is saved as it is.
        answer.map(|answer| answer.recv_timeout(self.scaled(FREEZE_LIMIT)));
        Ok(())
    }

    /// A clock that runs only while the host lets the guest run. It must be read often.
    pub fn guest_time(&self) -> Duration {
        self.gate.guest_time(self.time_scale)
    }

    /// Takes init's answer to a ping since the last call, or else pings it.
    pub fn activity(&self) -> Result<Activity> {
        let BusState { devices, channel, .. } = &mut *self.enter()?;
        Ok(match channel.take_busy() {
            Some(false) => Activity::Quiet,
            None if channel.ping(devices).is_ok() => Activity::Unknown,
            Some(true) | None => Activity::Busy,
        })
    }
}

impl ExitHandler for DeviceBus {
    fn port_read(&self, port: u16, data: &mut [u8]) {
        self.lock().devices.port_read(port, data);
    }

    fn port_write(&self, port: u16, data: &[u8]) {
        let power = self.lock().devices.port_write(port, data);
        let reason = match power {
            None => return,
            Some(Power::Off) => "the guest powered off".into(),
            Some(Power::Reset) => match self.console.panic_message() {
                Some(message) => format!("the guest's kernel panicked: {message}"),
                None => "the guest rebooted".into(),
            },
        };
        self.stop(Stop::orderly(reason));
    }

    fn mmio_read(&self, address: u64, data: &mut [u8]) {
        self.lock().devices.mmio_read(address, data);
    }

    fn mmio_write(&self, address: u64, data: &[u8]) {
        if address == layout::BOOT_TIMER_ADDRESS && data == [layout::BOOTED] {
            return self.owner.notify(Notice::Booted);
        }
        self.drive(&mut self.lock(), |devices| devices.mmio_write(address, data));
    }

    fn stop(&self, stop: Stop) {
        self.stop_locked(&mut self.lock(), stop);
    }
}

impl BusState {
    pub fn start_call(&mut self, opening: Opening) -> Result<()> {
        self.condition().check_running()?;
        self.channel.start(&mut self.devices, opening)
    }

    pub fn condition(&self) -> Condition {
        Condition {
            number: 0,
            stop_reason: self.stopped.clone(),
            paused: self.user_paused,
            connected: self.devices.channel_open(),
        }
    }
}
