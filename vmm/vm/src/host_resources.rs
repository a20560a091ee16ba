//! What ties a sandbox's machine to the host. It belongs to the sandbox, not to any snapshot, so
//! it outlasts rollbacks and VMs, and a fork has its own.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use coppice_api::{ErrorKind, Result, host};
use coppice_devices::{Counters, DeviceId, Limited, Metadata, RateLimit};
use coppice_machine::{HostEndpoints, Machine};
use coppice_uplink::Policy;
use coppice_uplink::link::{Links, Note, Report};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::journal::Journal;
use crate::tap::Tap;

/// How much of the serial output is kept.
const CONSOLE_BYTES: usize = 64 << 10;

/// Something that a guest did.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// It wrote to its serial console.
    Console(&'a [u8]),
    /// It wrote to the boot timer.
    Booted,
    /// It stopped, other than in an atomic call.
    Stopped {
        /// What happened.
        reason: &'a str,
        /// It did not reset or power off the machine, but broke it.
        failed: bool,
    },
}

/// Hears a sandbox's [`Event`]s while its guest waits, so it must not block or use the sandbox.
pub type Observer = Arc<dyn Fn(Event<'_>) + Send + Sync>;

/// A sandbox's way out. Nothing here may block.
pub trait Uplink: Send + Sync {
    /// Where it may connect now.
    fn policy(&self) -> Policy;

    /// New links to the network helper.
    fn open(&self) -> io::Result<Links>;

    /// What the helper is to know of its secrets now.
    fn secrets(&self) -> Vec<Note>;

    /// Hears of something for the audit log.
    fn report(&self, report: Report);
}

/// What init is told at the start of every timeline.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// The guest's name for itself.
    pub hostname: String,
    /// Its `/etc/machine-id`.
    pub machine_id: [u8; 16],
    /// The processes of its snapshots stay frozen.
    pub frozen: bool,
}

/// A sandbox's ties to the host.
pub struct HostResources {
    /// Who its guest is.
    pub identity: Identity,
    /// Its socket and TAPs.
    pub endpoints: HostEndpoints,
    pub(crate) metadata: Arc<Metadata>,
    pub(crate) uplink: Arc<dyn Uplink>,
    /// The rate limits that have been set since the sandbox was made.
    pub limits: Mutex<BTreeMap<Limited, RateLimit>>,
    /// What its devices have done, in every timeline.
    pub counters: Mutex<BTreeMap<DeviceId, Counters>>,
    /// What its background processes wrote last, in every timeline.
    pub journal: Mutex<Journal>,
    /// Open even while it is suspended, so that nobody else can take them.
    taps: Mutex<BTreeMap<String, Tap>>,
    observer: Option<Observer>,
    console: Mutex<VecDeque<u8>>,
}

impl HostResources {
    /// Opens the TAPs.
    pub fn new(
        identity: Identity,
        machine: &Machine,
        endpoints: HostEndpoints,
        metadata: Arc<Metadata>,
        uplink: Arc<dyn Uplink>,
        observer: Option<Observer>,
    ) -> Result<Self> {
        let open = |(id, name): (&String, &String)| {
            let mut interfaces = machine.config.interfaces.iter();
            if !interfaces.any(|interface| interface.id == *id && !interface.uplink) {
                return Err(ErrorKind::BadRequest.because(format_args!(
                    "the machine has no network interface {id:?} for the TAP {name:?}"
                )));
            }
            Ok((id.clone(), Tap::open(name)?))
        };
        Ok(Self {
            identity,
            taps: Mutex::new(endpoints.taps.iter().map(open).collect::<Result<_>>()?),
            endpoints,
            metadata,
            uplink,
            limits: Mutex::default(),
            counters: Mutex::default(),
            journal: Mutex::default(),
            observer,
            console: Mutex::default(),
        })
    }

    /// A descriptor of each TAP, with its interface's id.
    pub(crate) fn taps(&self) -> Result<Vec<(String, OwnedFd)>> {
        let share =
            |(id, tap): (&String, &Tap)| Ok((id.clone(), tap.as_fd().try_clone_to_owned()?));
        let taps: io::Result<_> = self.taps.lock().iter().map(share).collect();
        taps.map_err(host("share a TAP"))
    }

    /// Closes the TAPs, without waiting for the last handle on the sandbox to go.
    pub fn unplug(&self) {
        self.taps.lock().clear();
    }

    /// The machine, under the sandbox's own rate limits.
    pub fn limited(&self, machine: &Arc<Machine>) -> Result<Arc<Machine>> {
        let limits = self.limits.lock();
        if limits.is_empty() {
            return Ok(machine.clone());
        }
        machine.changed(|config| {
            for (limited, limit) in limits.iter() {
                // A rollback can lead to an unrelated machine, which lacks the device.
                config.limit(limited).into_iter().for_each(|old| *old = *limit);
            }
            Ok(())
        })
    }

    pub(crate) fn report(&self, event: Event<'_>) {
        if let Some(observer) = &self.observer {
            observer(event);
        }
    }

    pub(crate) fn write_console(&self, bytes: &[u8]) {
        let mut console = self.console.lock();
        for &byte in bytes {
            if console.len() == CONSOLE_BYTES {
                console.pop_front();
            }
            console.push_back(byte);
        }
        drop(console);
        self.report(Event::Console(bytes));
    }

    /// The end of the serial output.
    pub fn console(&self) -> Vec<u8> {
        self.console.lock().iter().copied().collect()
    }
}

/// Bytes from the host's generator, which never cuts a request of up to 256 short.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .map_err(host("get random bytes"))?;
    Ok(bytes)
}
