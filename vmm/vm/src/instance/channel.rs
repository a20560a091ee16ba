//! The host's end of the call channel. Nothing that arrives on it is trusted.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::SystemTime;

use coppice_api::{ErrorKind, Result};
use coppice_protocol::{Begin, Frame, MAX_REPLY, MAX_REQUEST, Reply, Request};

use crate::call::{MAX_BACKLOG, Opening, Tell, too_much_input};
use crate::host_resources::{Identity, random};
use crate::owner::{Notice, Owner, OwnersDisk};

pub type Devices = coppice_devices::Devices<OwnersDisk>;

pub struct Channel {
    owner: Arc<dyn Owner>,
    identity: Identity,
    /// The present timeline, once init has been told of it.
    epoch: Option<u64>,
    calls: HashSet<u64>,
    last_call: u64,
    busy: Option<bool>,
    /// Init has been told to freeze its processes, and not yet to thaw them.
    frozen: bool,
    /// How many times it has been told to, and who waits to hear that it has done so last.
    freezes: u64,
    freezer: Option<SyncSender<()>>,
}

impl Channel {
    pub fn new(owner: Arc<dyn Owner>, identity: Identity) -> Self {
        Self {
            owner,
            identity,
            epoch: None,
            calls: HashSet::new(),
            last_call: 0,
            busy: None,
            frozen: false,
            freezes: 0,
            freezer: None,
        }
    }

    /// After a restore: forgets the old timeline's calls, and begins the new one if the guest is to
    /// run `now`. Otherwise the time that init is told would be stale.
    pub fn restart(&mut self, devices: &mut Devices, now: bool) {
        self.forget_calls();
        self.epoch = None;
        self.busy = None;
        self.frozen = false;
        if now {
            self.begin(devices);
        }
    }

    /// Has init reseed and set its clock, unless it has in this timeline.
    pub fn begin(&mut self, devices: &mut Devices) {
        // If init cannot be told now, it is told ahead of the next call, or that call fails.
        let _ = self.epoch(devices);
    }

    fn epoch(&mut self, devices: &mut Devices) -> Result<u64> {
        if let Some(epoch) = self.epoch {
            return Ok(epoch);
        }
        let Identity { hostname, machine_id, .. } = &self.identity;
        let begin = Begin {
            seed: random()?,
            now_ns: now_ns(),
            hostname: hostname.clone(),
            machine_id: *machine_id,
        };
        let epoch = u64::from_le_bytes(random()?);
        let thaw = self.can_freeze(devices).then_some(Request::Thaw);
        send(devices, epoch, 0, [Request::Begin(begin)].into_iter().chain(thaw))?;
        Ok(*self.epoch.insert(epoch))
    }

    fn can_freeze(&self, devices: &Devices) -> bool {
        devices.has_processes.is_some() && !self.identity.frozen
    }

    /// Has init freeze its processes, if it may have any. What this returns is closed once it has.
    pub fn freeze(&mut self, devices: &mut Devices) -> Option<Receiver<()>> {
        let is_idle = devices.has_processes == Some(false) && self.calls.is_empty();
        if is_idle || !self.can_freeze(devices) {
            return None;
        }
        let epoch = self.epoch(devices).ok()?;
        self.freezes += 1;
        send(devices, epoch, self.freezes, [Request::Freeze]).ok()?;
        let (freezer, answer) = mpsc::sync_channel(1);
        self.freezer = Some(freezer);
        self.frozen = true;
        Some(answer)
    }

    /// Undoes [`Self::freeze`], or else leaves that to the next pause.
    pub fn thaw(&mut self, devices: &mut Devices) {
        if let Some(epoch) = self.epoch.filter(|_| self.frozen) {
            self.frozen = send(devices, epoch, 0, [Request::Thaw]).is_err();
        }
    }

    pub fn start(&mut self, devices: &mut Devices, opening: Opening) -> Result<()> {
        let id = opening.id;
        let epoch = self.epoch(devices)?;
        // Logs and the report on processes came with the same version.
        let keeps_no_log = devices.has_processes.is_none();
        send(devices, epoch, id, opening.requests(keeps_no_log, now_ns())?)?;
        self.calls.insert(id);
        self.last_call = id;
        self.busy = None;
        Ok(())
    }

    /// A call is over if a request of its has to be dropped.
    pub fn tell(&mut self, devices: &mut Devices, tell: Tell) {
        match tell {
            Tell::Call(id, request) => {
                if let Some(epoch) = self.epoch.filter(|_| self.calls.contains(&id))
                    && let Err(error) = send(devices, epoch, id, [*request])
                {
                    self.abandon(devices, id);
                    self.owner.notify(Notice::CallFailed(id, error.to_string()));
                }
            }
            Tell::Abandon(id) => self.abandon(devices, id),
            // With no init to ask, the guest is silent all the same.
            Tell::Ping => drop(self.ping(devices)),
        }
    }

    fn abandon(&mut self, devices: &mut Devices, id: u64) {
        if let (true, Some(epoch)) = (self.calls.remove(&id), self.epoch) {
            let _ = send(devices, epoch, id, [Request::Kill]);
        }
    }

    /// A ping carries the last call's id, so that an answer from before a later call is known.
    pub fn ping(&mut self, devices: &mut Devices) -> Result<()> {
        let epoch = self.epoch(devices)?;
        send(devices, epoch, self.last_call, [Request::Ping])
    }

    /// Takes every whole frame that has arrived. A partial one stays in the device, whose state a
    /// checkpoint saves.
    pub fn receive(&mut self, devices: &mut Devices) -> Result<()> {
        let broken = |error| ErrorKind::GuestFailed.because(format_args!("the guest sent {error}"));
        let mut taken = 0;
        let mut notices = Vec::new();
        let decoded = loop {
            match Frame::<Reply>::decode(&devices.channel_received()[taken..], MAX_REPLY) {
                Ok(Some((frame, len))) => {
                    taken += len;
                    let notice = self.take(devices, frame);
                    notices.extend(notice.or((!self.calls.is_empty()).then_some(Notice::Heard)));
                }
                end => break end,
            }
        };
        if !notices.is_empty() {
            self.owner.notify_all(notices);
        }
        decoded.map_err(broken)?;
        if taken > 0 {
            devices.channel_consume(taken)?;
            // After a boot, the first frame is init's hello.
            self.begin(devices);
        }
        Ok(())
    }

    /// Returns what the owner is to hear of it.
    fn take(&mut self, devices: &mut Devices, frame: Frame<Reply>) -> Option<Notice> {
        let Frame { epoch, call: id, body } = frame;
        match body {
            // These are true of the guest whichever epoch they were said in.
            Reply::Processes(any) => devices.has_processes = Some(any),
            Reply::Logged(piece) => return Some(Notice::Logged(piece)),
            Reply::Forgotten(process) => return Some(Notice::Forgotten(process)),
            _ if Some(epoch) != self.epoch => {}
            Reply::Frozen if id == self.freezes => self.freezer = None,
            Reply::Pong { busy } if id == self.last_call && !self.calls.contains(&id) => {
                self.busy = Some(busy);
            }
            Reply::Exit(_) | Reply::Failed(_) | Reply::Unknown => {
                return self.calls.remove(&id).then_some(Notice::Reply(id, body));
            }
            _ => return self.calls.contains(&id).then_some(Notice::Reply(id, body)),
        }
        None
    }

    pub fn forget_calls(&mut self) {
        self.freezer = None;
        self.calls.clear();
    }

    pub fn take_busy(&mut self) -> Option<bool> {
        self.busy.take()
    }
}

/// Queues all of the requests, or none.
fn send(
    devices: &mut Devices,
    epoch: u64,
    call: u64,
    requests: impl IntoIterator<Item = Request>,
) -> Result<()> {
    if !devices.channel_open() {
        return Err(ErrorKind::WrongState.because("the guest's init is not connected"));
    }
    let mut bytes = Vec::new();
    for body in requests {
        let frame = Frame { epoch, call, body }.encode(MAX_REQUEST).map_err(|error| {
            ErrorKind::BadRequest
                .because(format_args!("the command and environment are too long: {error}"))
        })?;
        bytes.extend_from_slice(&frame);
    }
    if devices.channel_backlog() + bytes.len() > MAX_BACKLOG {
        return Err(too_much_input());
    }
    devices.channel_send(&bytes).map_err(|error| ErrorKind::GuestFailed.because(error))
}

fn now_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64)
}
