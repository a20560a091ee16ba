//! The one thread that serves a VM's devices from the host's side: vsock's sockets, TAPs and timers.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use coppice_api::{Result, host};
use coppice_confine::monitor::Role;
use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

use super::device_bus::DeviceBus;

/// Dropping it ends the thread.
pub struct EventThread {
    quit: Arc<EventFd>,
    thread: Option<JoinHandle<()>>,
}

struct Server {
    bus: Arc<DeviceBus>,
    /// Readable whenever a device has something to do.
    ready: OwnedFd,
    quit: Arc<EventFd>,
    done: bool,
}

impl EventThread {
    pub fn spawn(bus: &Arc<DeviceBus>) -> Result<Self> {
        let quit = Arc::new(EventFd::new(EFD_CLOEXEC).map_err(host("create an eventfd"))?);
        let mut events = EventManager::new().map_err(host("create an event loop"))?;
        let ready = bus.lock().devices.watch()?;
        let bus = bus.clone();
        let server = Server { bus: bus.clone(), ready, quit: quit.clone(), done: false };
        let id = events.add_subscriber(server);
        let serve = move || {
            while events.subscriber_mut(id).is_ok_and(|server| !server.done) {
                if let Err(error) = events.run() {
                    return bus.fail(&format!("cannot wait for the devices' input: {error}"));
                }
            }
        };
        let thread = Role::Device.spawn("devices", serve);
        Ok(Self { quit, thread: Some(thread.map_err(host("start the devices' thread"))?) })
    }
}

impl MutEventSubscriber for Server {
    fn init(&mut self, ops: &mut EventOps) {
        let sources =
            [Events::new(&self.ready, EventSet::IN), Events::new(&*self.quit, EventSet::IN)];
        if let Err(error) = sources.into_iter().try_for_each(|source| ops.add(source)) {
            self.bus.fail(&format!("cannot watch for the devices' input: {error}"));
            self.done = true;
        }
    }

    fn process(&mut self, events: Events, _: &mut EventOps) {
        if events.fd() == self.quit.as_raw_fd() {
            self.done = true;
        } else {
            self.bus.drive(&mut self.bus.lock(), |devices| devices.serve_host());
        }
    }
}

impl Drop for EventThread {
    fn drop(&mut self) {
        if let (Some(thread), Ok(())) = (self.thread.take(), self.quit.write(1)) {
            let _ = thread.join();
        }
    }
}
