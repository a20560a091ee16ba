//! The Unix socket through which users reach a guest's vsock ports, and the thread that serves it.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

use super::Board;
use crate::error::{ErrorKind, Result, host};
use crate::threads::Role;

/// Dropping it ends the thread and removes the socket.
pub struct HostSocket {
    path: PathBuf,
    quit: Arc<EventFd>,
    thread: Option<JoinHandle<()>>,
}

struct Connections {
    board: Arc<Board>,
    /// Readable whenever the device has something to do.
    ready: OwnedFd,
    quit: Arc<EventFd>,
    done: bool,
}

impl HostSocket {
    pub fn bind(path: &Path, board: &Arc<Board>) -> Result<Self> {
        let quit = Arc::new(EventFd::new(EFD_CLOEXEC).map_err(host("create an eventfd"))?);
        let mut events = EventManager::new().map_err(host("create an event loop"))?;
        let listener = UnixListener::bind(path).map_err(|error| {
            ErrorKind::BadRequest
                .because(format_args!("cannot create the vsock socket {path:?}: {error}"))
        })?;
        let mut this = Self { path: path.into(), quit: quit.clone(), thread: None };

        let ready = board.lock().devices.attach_vsock(listener, path.into())?;
        let id =
            events.add_subscriber(Connections { board: board.clone(), ready, quit, done: false });
        let board = board.clone();
        let serve = move || {
            while events.subscriber_mut(id).is_ok_and(|connections| !connections.done) {
                if let Err(error) = events.run() {
                    return board.fail(&format!("cannot wait for vsock connections: {error}"));
                }
            }
        };
        let thread = Role::Device.spawn("vsock", serve);
        this.thread = Some(thread.map_err(host("start the vsock thread"))?);
        Ok(this)
    }
}

impl MutEventSubscriber for Connections {
    fn init(&mut self, ops: &mut EventOps) {
        let sources =
            [Events::new(&self.ready, EventSet::IN), Events::new(&*self.quit, EventSet::IN)];
        if let Err(error) = sources.into_iter().try_for_each(|source| ops.add(source)) {
            self.board.fail(&format!("cannot watch for vsock connections: {error}"));
            self.done = true;
        }
    }

    fn process(&mut self, events: Events, _: &mut EventOps) {
        if events.fd() == std::os::fd::AsRawFd::as_raw_fd(&*self.quit) {
            self.done = true;
        } else {
            self.board.drive(&mut self.board.lock(), |devices| devices.serve_vsock());
        }
    }
}

impl Drop for HostSocket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
        if let (Some(thread), Ok(())) = (self.thread.take(), self.quit.write(1)) {
            let _ = thread.join();
        }
    }
}
