//! A worker's way to the host: the service socket, at whose other end is its attendant.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use coppice_devices::Metadata;
use parking_lot::Mutex;

use crate::owner::{DiskChange, DiskId, Notice, Owner};
use crate::worker::protocol::{Served, ToOwner};
use crate::worker::wire::Wire;

pub struct RemoteOwner {
    wire: Mutex<Wire>,
    has_started: AtomicBool,
}

impl RemoteOwner {
    pub fn new(wire: Wire) -> Self {
        Self { wire: wire.into(), has_started: AtomicBool::new(false) }
    }

    /// For just before the guest's start is answered. That answer has its condition, so until
    /// then a notice of one would only wake another thread.
    pub fn note_start(&self) {
        self.has_started.store(true, SeqCst);
    }

    fn send(&self, notices: impl IntoIterator<Item = Notice>) {
        // This fails only if the monitor has let go, and then we are about to be killed.
        let _ = self.wire.lock().send_all(notices.into_iter().map(ToOwner::Notice));
    }

    fn ask_for_file(&self, request: &ToOwner<'_>) -> io::Result<OwnedFd> {
        let mut wire = self.wire.lock();
        ask(&mut wire, request)?;
        wire.take_file()
    }
}

fn ask<'a>(wire: &'a mut Wire, request: &ToOwner<'_>) -> io::Result<&'a [u8]> {
    wire.send(request, &[])?;
    wire.receive::<Served<'_>>()?.map(|bytes| &**bytes).map_err(io::Error::other)
}

impl Owner for RemoteOwner {
    fn notify(&self, notice: Notice) {
        if self.has_started.load(SeqCst) || !matches!(notice, Notice::Condition(_)) {
            self.send([notice]);
        }
    }

    fn notify_all(&self, notices: Vec<Notice>) {
        self.send(notices);
    }

    fn read_disk(&self, disk: DiskId, offset: u64, buf: &mut [u8]) -> io::Result<()> {
        let request = ToOwner::ReadDisk { disk, offset, len: buf.len() };
        ask(&mut self.wire.lock(), &request).map(|bytes| buf.copy_from_slice(bytes))
    }

    fn change_disk(&self, disk: DiskId, change: DiskChange<'_>) -> io::Result<()> {
        ask(&mut self.wire.lock(), &ToOwner::ChangeDisk(disk, change)).map(drop)
    }

    fn open_link(&self) -> io::Result<OwnedFd> {
        self.ask_for_file(&ToOwner::OpenLink)
    }

    fn dial(&self, port: u32) -> io::Result<OwnedFd> {
        self.ask_for_file(&ToOwner::Dial(port))
    }

    fn metadata(self: Arc<Self>) -> Arc<Metadata> {
        Arc::new(Metadata::fetched_by(move || {
            let mut wire = self.wire.lock();
            let json = ask(&mut wire, &ToOwner::Metadata).unwrap_or_default();
            serde_json::from_slice(json).unwrap_or_default()
        }))
    }
}
