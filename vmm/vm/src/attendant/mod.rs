//! The monitor's answer to all that one VM asks and tells. It never waits for that VM, or for its
//! sandbox, and takes nothing that the VM says on trust.

mod disks;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use coppice_api::{ErrorKind, Result};
use coppice_devices::{Metadata, dial_beside};
use coppice_machine::MachineConfig;
use coppice_snapshot::Waiters;
use coppice_uplink::Policy;
use coppice_uplink::link::{Link, Links, Message, Note};
use parking_lot::Mutex;

use crate::call::{CallEnd, CallTable};
use crate::host_resources::{Event, HostResources};
use crate::owner::{Condition, DiskChange, DiskId, Notice, Owner};
use disks::Disks;
pub use disks::LentDrive;

/// How much of a reason that a VM gives is kept.
const LONGEST_REASON: usize = 1000;

pub struct Attendant {
    pub resources: Arc<HostResources>,
    pub calls: Mutex<CallTable>,
    pub disks: Disks,
    /// Only for a guest whose memory comes from a registry.
    pub page_waiters: OnceLock<Waiters>,
    state: Mutex<State>,
    frames_heard: AtomicU64,
    network: Mutex<Network>,
    metadata: Arc<Metadata>,
}

#[derive(Default)]
struct State {
    condition: Condition,
    timeline: u64,
    end: Option<End>,
}

/// Why a VM is heard no more.
pub enum End {
    Stopped(String),
    /// Its worker has ended, or hangs.
    Lost(String),
}

struct Network {
    policy: Policy,
    /// Those of the VM's link, which ends with them.
    rules: Option<Link>,
}

impl Attendant {
    pub fn new(resources: Arc<HostResources>, machine: &MachineConfig) -> Arc<Self> {
        let metadata = machine.mmds.as_ref().map(|_| resources.metadata.clone());
        Arc::new(Self {
            calls: Mutex::default(),
            disks: Disks::default(),
            page_waiters: OnceLock::new(),
            state: Mutex::default(),
            frames_heard: AtomicU64::new(0),
            network: Mutex::new(Network { policy: resources.uplink.policy(), rules: None }),
            metadata: metadata.unwrap_or_default(),
            resources,
        })
    }

    /// Whether it is the host that keeps the guest waiting, for a disk or for a registry.
    pub fn is_stalled(&self) -> bool {
        self.disks.is_stalled() || self.page_waiters.get().is_some_and(Waiters::any)
    }

    pub fn condition(&self) -> Condition {
        let state = self.state.lock();
        let mut condition = state.condition.clone();
        if let Some(End::Stopped(reason) | End::Lost(reason)) = &state.end {
            condition.stop_reason.get_or_insert_with(|| reason.clone());
        }
        condition
    }

    pub fn update(&self, mut condition: Condition) {
        let mut state = self.state.lock();
        if state.end.is_none() && condition.number > state.condition.number {
            condition.stop_reason = condition.stop_reason.map(clip);
            state.condition = condition;
        }
    }

    /// Ends its calls as rolled back, and returns the number of the timeline that comes next.
    pub fn end_timeline(&self) -> u64 {
        let mut state = self.state.lock();
        self.calls.lock().end_all(&CallEnd::RolledBack);
        state.timeline += 1;
        state.timeline
    }

    /// Ends its calls and its connections, and hears no more of it. The first end is the one that
    /// counts.
    pub fn finish(&self, end: End, calls: &CallEnd) {
        let mut state = self.state.lock();
        if state.end.is_some() {
            return;
        }
        let is_news = matches!(end, End::Stopped(_)) && state.condition.stop_reason.is_none();
        state.end = Some(end);
        match calls {
            CallEnd::GuestFailed(reason) if is_news => self.end_calls_of_stopped(reason, true),
            _ => self.calls.lock().end_all(calls),
        }
    }

    /// Fails once it is heard no more.
    pub fn check_attended(&self) -> Result<()> {
        match &self.state.lock().end {
            Some(End::Stopped(reason) | End::Lost(reason)) => Err(ErrorKind::Host.because(reason)),
            None => Ok(()),
        }
    }

    pub fn hang_up(&self) {
        *self.network.lock() = Network { policy: Policy::default(), rules: None };
    }

    /// Why its worker was lost, if it was, and whether its guest had stopped before.
    pub fn loss(&self) -> Option<(String, bool)> {
        let state = self.state.lock();
        let Some(End::Lost(reason)) = &state.end else { return None };
        let stop_reason = &state.condition.stop_reason;
        Some((stop_reason.as_ref().unwrap_or(reason).clone(), stop_reason.is_some()))
    }

    /// How many frames init has sent, or `None` while the user has paused the guest.
    pub fn frames_heard(&self) -> Option<u64> {
        (!self.state.lock().condition.paused).then(|| self.frames_heard.load(Relaxed))
    }

    pub fn has_network(&self) -> bool {
        !self.network.lock().policy.is_closed()
    }

    /// It holds for every packet that the guest sends from now on, as do the secrets as they are now.
    pub fn set_policy(&self, policy: Policy) {
        let mut network = self.network.lock();
        network.rules.take_if(|rules| self.send_rules(rules, &policy).is_err());
        network.policy = policy;
    }

    fn send_rules(&self, rules: &Link, policy: &Policy) -> io::Result<()> {
        let secrets = self.resources.uplink.secrets().into_iter();
        let mut notes = secrets.chain([Note::Policy(policy.clone())]);
        notes.try_for_each(|note| rules.send(&Message::Note(note)))
    }

    fn end_calls_of_stopped(&self, reason: &str, failed: bool) {
        let mut calls = self.calls.lock();
        if !calls.has_atomic_call() {
            self.resources.report(Event::Stopped { reason, failed });
        }
        calls.end_all(&CallEnd::GuestFailed(reason.into()));
    }
}

impl Owner for Attendant {
    fn notify(&self, notice: Notice) {
        match notice {
            Notice::Condition(condition) => self.update(condition),
            Notice::Stopped { timeline, reason, failed } => {
                let state = self.state.lock();
                if state.end.is_none() && timeline == state.timeline {
                    self.end_calls_of_stopped(&clip(reason), failed);
                }
            }
            Notice::Console(bytes) => self.resources.write_console(&bytes),
            Notice::Booted => self.resources.report(Event::Booted),
            Notice::Reply(id, reply) => {
                self.frames_heard.fetch_add(1, Relaxed);
                self.calls.lock().deliver(id, reply);
            }
            Notice::Logged(piece) => self.resources.journal.lock().add(piece),
            Notice::Forgotten(process) => self.resources.journal.lock().forget(process),
            Notice::Heard => drop(self.frames_heard.fetch_add(1, Relaxed)),
            Notice::CallNotStarted(id, fault) => {
                self.calls.lock().end(id, CallEnd::NotStarted(fault))
            }
            Notice::CallFailed(id, why) => {
                self.calls.lock().end(id, CallEnd::GuestFailed(clip(why)));
            }
            Notice::Audit(report) => self.resources.uplink.report(report),
        }
    }

    fn read_disk(&self, disk: DiskId, offset: u64, buf: &mut [u8]) -> io::Result<()> {
        self.disks.read(disk, offset, buf)
    }

    fn change_disk(&self, disk: DiskId, change: DiskChange<'_>) -> io::Result<()> {
        self.disks.change(disk, change)
    }

    fn open_link(&self) -> io::Result<OwnedFd> {
        let mut network = self.network.lock();
        network.rules = None;
        if network.policy.is_closed() {
            return Err(io::Error::other("the sandbox has no network"));
        }
        let Links { traffic, rules } = self.resources.uplink.open()?;
        self.send_rules(&rules, &network.policy)?;
        network.rules = Some(rules);
        Ok(traffic.into())
    }

    fn dial(&self, port: u32) -> io::Result<OwnedFd> {
        let path = self.resources.endpoints.vsock_path.as_deref();
        dial_beside(path.ok_or(io::ErrorKind::ConnectionRefused)?, port)
    }

    fn metadata(self: Arc<Self>) -> Arc<Metadata> {
        self.metadata.clone()
    }
}

fn clip(mut reason: String) -> String {
    reason.truncate(reason.floor_char_boundary(LONGEST_REASON));
    reason
}
