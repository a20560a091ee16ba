//! Putting secrets in a guest's requests. `docs/secrets.md` has the rules.
//!
//! Only an HTTPS connection to a secret's host is opened. A thread of its own then stands between the
//! two: it is the guest's server, under a certificate of the tenant's authority, and the host's client.

mod mask;
mod relay;
mod request;
mod tls;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use coppice_uplink::link::{Link, Message, Note, Report};
use coppice_uplink::{Authority, Secret};
use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;

pub use tls::{is_https_to, new_authority};

/// A host's name and port.
#[derive(Clone)]
pub struct Site {
    pub name: String,
    pub port: u16,
}

/// A sandbox's secrets.
pub struct Secrets {
    shared: Arc<Shared>,
    /// It starts with the first relay.
    thread: OnceCell<Handle>,
}

struct Shared {
    all: Mutex<BTreeMap<String, Secret>>,
    authority: Mutex<Option<Authority>>,
    link: &'static Link,
}

/// One connection's, which ends when this is dropped.
pub struct Relay(AbortHandle);

impl Secrets {
    pub fn new(link: &'static Link) -> Self {
        let shared = Shared { all: Mutex::default(), authority: Mutex::default(), link };
        Self { shared: shared.into(), thread: OnceCell::new() }
    }

    /// It holds for every request from now on, on any connection.
    pub fn set(&self, name: String, secret: Option<Secret>) {
        let mut all = self.shared.all.lock();
        all.remove(&name);
        all.extend(secret.map(|secret| (name, secret)));
    }

    pub fn set_authority(&self, authority: Authority) {
        *self.shared.authority.lock() = Some(authority);
    }

    /// On that port, or with `None` on some port.
    pub fn has_any_for(&self, name: &str, port: Option<u16>) -> bool {
        self.shared.all.lock().values().any(|secret| secret.hosts.lists_name(name, port))
    }

    /// Takes `socket`, which leads to `site`, and leaves in its place one that leads to the relay.
    pub fn relay(&self, site: Site, socket: &mut OwnedFd) -> io::Result<Relay> {
        let thread = match self.thread.get() {
            Some(thread) => thread,
            None => start_thread().map(|thread| self.thread.get_or_init(|| thread))?,
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, guest) = socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        let server = std::mem::replace(socket, ours);
        let task = thread.spawn(relay::run(self.shared.clone(), site, guest, server));
        Ok(Relay(task.abort_handle()))
    }
}

impl Shared {
    /// Those that may be sent there, by name.
    fn secrets_for(&self, site: &Site) -> Vec<(String, Secret)> {
        let all = self.all.lock();
        let wanted = all.iter().filter(|(_, it)| it.hosts.lists_name(&site.name, Some(site.port)));
        wanted.map(|(name, secret)| (name.clone(), secret.clone())).collect()
    }

    fn report(&self, report: Report) -> io::Result<()> {
        self.link.send(&Message::Note(Note::Report(report)))
    }
}

impl Site {
    fn label(&self) -> String {
        format!("{}:{}", self.name, self.port)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn start_thread() -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_io().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
