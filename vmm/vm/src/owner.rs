//! All that a VM asks of, and tells, whoever runs it. From a worker, none of it is trusted.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use coppice_api::{Error, ErrorKind, Fault, Result};
use coppice_devices::{Disk, Metadata};
use coppice_protocol::{Logged, Reply};
use coppice_uplink::link::Report;
use serde::{Deserialize, Serialize};

/// The host's side of a VM. Its methods are called while the guest waits.
pub trait Owner: Send + Sync {
    /// Notices are heard in the order in which they are given.
    fn notify(&self, notice: Notice);

    /// The same for several, for which nobody need be woken more than once.
    fn notify_all(&self, notices: Vec<Notice>) {
        notices.into_iter().for_each(|notice| self.notify(notice));
    }

    fn read_disk(&self, disk: DiskId, offset: u64, buf: &mut [u8]) -> io::Result<()>;

    fn change_disk(&self, disk: DiskId, change: DiskChange<'_>) -> io::Result<()>;

    /// A new link to the network helper, which ends the last one.
    fn open_link(&self) -> io::Result<OwnedFd>;

    /// Connects to whoever listens for the guest on a vsock port.
    fn dial(&self, port: u32) -> io::Result<OwnedFd>;

    fn metadata(self: Arc<Self>) -> Arc<Metadata>;
}

#[derive(Serialize, Deserialize)]
pub enum Notice {
    Condition(Condition),
    /// It follows the condition that says so, and every reply that came before.
    Stopped {
        timeline: u64,
        reason: String,
        failed: bool,
    },
    Console(Vec<u8>),
    Booted,
    /// Init's word on a call.
    Reply(u64, Reply),
    /// A background process has written this.
    Logged(Logged),
    /// The background process with this id has been removed.
    Forgotten(u64),
    /// Init has said something else.
    Heard,
    CallNotStarted(u64, Fault),
    /// A call cannot go on, for this reason.
    CallFailed(u64, String),
    Audit(Report),
}

/// What a guest is doing.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    /// Higher for a later one, since they come by two ways.
    pub number: u64,
    pub stop_reason: Option<String>,
    pub paused: bool,
    /// Its init has the call channel open.
    pub connected: bool,
}

/// Names a disk for one timeline.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct DiskId(pub u64);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct DiskInfo {
    pub id: DiskId,
    pub bytes: u64,
}

impl DiskInfo {
    /// These, and then what each spare drive has.
    pub fn and_spares(lent: &[Self]) -> impl Iterator<Item = Self> {
        let none = Self { id: DiskId(u64::MAX), bytes: 0 };
        lent.iter().copied().chain(std::iter::repeat(none))
    }
}

#[derive(Serialize, Deserialize)]
pub enum DiskChange<'a> {
    Write {
        offset: u64,
        #[serde(with = "serde_bytes", borrow)]
        data: &'a [u8],
    },
    Zero {
        offset: u64,
        len: u64,
    },
    Flush,
}

/// A disk as a block device has it.
pub struct OwnersDisk {
    pub owner: Arc<dyn Owner>,
    pub info: DiskInfo,
}

impl Condition {
    pub fn check_alive(&self) -> Result<()> {
        self.stop_reason.as_deref().map_or(Ok(()), |reason| Err(Error::stopped(reason)))
    }

    pub fn check_running(&self) -> Result<()> {
        self.check_alive()?;
        if self.paused {
            return Err(ErrorKind::WrongState.because("the sandbox is paused; resume it first"));
        }
        Ok(())
    }
}

impl Disk for OwnersDisk {
    fn size(&self) -> u64 {
        self.info.bytes
    }

    fn read(&mut self, offset: u64, buf: &mut [u8]) -> io::Result<()> {
        self.owner.read_disk(self.info.id, offset, buf)
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.owner.change_disk(self.info.id, DiskChange::Write { offset, data })
    }

    fn zero(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.owner.change_disk(self.info.id, DiskChange::Zero { offset, len })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.owner.change_disk(self.info.id, DiskChange::Flush)
    }
}
