//! The host's end of the call channel. Nothing that arrives on it is trusted.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use coppice_api::{ErrorKind, Result};
use coppice_devices::Devices;
use coppice_machine::Drive;
use coppice_protocol::{Begin, Frame, MAX_REPLY, MAX_REQUEST, Reply, Request, Resource};

use crate::call::{CallEnd, CallInput, CallRequest, CallStream, Finished, Output};
use crate::host_resources::{HostResources, Identity, random};

/// The most bytes that may wait for a guest that is not reading.
const MAX_BACKLOG: usize = 64 << 20;

struct Pending {
    output: Output,
    limit: usize,
    atomic: bool,
    stream: Option<Arc<CallStream>>,
    exceeded: Option<Resource>,
    caller: SyncSender<Option<Finished>>,
}

pub struct Channel {
    resources: Arc<HostResources>,
    /// The present timeline, once init has been told of it.
    epoch: Option<u64>,
    calls: HashMap<u64, Pending>,
    last_call: u64,
    heard: u64,
    busy: Option<bool>,
    /// Init has been told to freeze its processes, and not yet to thaw them.
    frozen: bool,
    /// How many times it has been told to, and who waits to hear that it has done so last.
    freezes: u64,
    freezer: Option<SyncSender<()>>,
}

impl Channel {
    pub fn new(resources: Arc<HostResources>) -> Self {
        Self {
            resources,
            epoch: None,
            calls: HashMap::new(),
            last_call: 0,
            heard: 0,
            busy: None,
            frozen: false,
            freezes: 0,
            freezer: None,
        }
    }

    /// After a restore: ends the old timeline's calls, and begins the new one if the guest is to
    /// run `now`. Otherwise the time that init is told would be stale.
    pub fn restart(&mut self, devices: &mut Devices<Drive>, now: bool) {
        self.end_all(&CallEnd::RolledBack);
        self.epoch = None;
        self.busy = None;
        self.frozen = false;
        if now {
            self.begin(devices);
        }
    }

    /// Has init reseed and set its clock, unless it has in this timeline.
    pub fn begin(&mut self, devices: &mut Devices<Drive>) {
        // If init cannot be told now, it is told ahead of the next call, or that call fails.
        let _ = self.epoch(devices);
    }

    fn epoch(&mut self, devices: &mut Devices<Drive>) -> Result<u64> {
        if let Some(epoch) = self.epoch {
            return Ok(epoch);
        }
        let Identity { hostname, machine_id, .. } = &self.resources.identity;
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

    fn can_freeze(&self, devices: &Devices<Drive>) -> bool {
        devices.has_processes.is_some() && !self.resources.identity.frozen
    }

    /// Has init freeze its processes, if it may have any. What this returns is closed once it has.
    pub fn freeze(&mut self, devices: &mut Devices<Drive>) -> Option<Receiver<()>> {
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
    pub fn thaw(&mut self, devices: &mut Devices<Drive>) {
        if let Some(epoch) = self.epoch.filter(|_| self.frozen) {
            self.frozen = send(devices, epoch, 0, [Request::Thaw]).is_err();
        }
    }

    /// Returns the call's id. Its end goes to `caller`.
    pub fn start(
        &mut self,
        devices: &mut Devices<Drive>,
        request: CallRequest,
        input: Weak<dyn CallInput>,
        caller: SyncSender<Option<Finished>>,
    ) -> Result<u64> {
        let id = self.last_call + 1;
        let epoch = self.epoch(devices)?;
        let pending = Pending {
            output: Output::default(),
            limit: request.limit,
            atomic: request.atomic,
            stream: request.stream.clone(),
            exceeded: None,
            caller,
        };
        // Logs and the report on processes came with the same version.
        let keeps_no_log = devices.has_processes.is_none();
        send(devices, epoch, id, request.requests(keeps_no_log, now_ns()))?;
        if let Some(stream) = &pending.stream {
            stream.connect(input, id);
        }
        self.calls.insert(id, pending);
        self.last_call = id;
        self.busy = None;
        Ok(id)
    }

    /// Returns false if the call is over. It is, if a request of its has had to be dropped.
    pub fn tell(&mut self, devices: &mut Devices<Drive>, id: u64, request: Request) -> bool {
        let Some(epoch) = self.epoch.filter(|_| self.calls.contains_key(&id)) else { return false };
        let sent = send(devices, epoch, id, [request]);
        sent.map_err(|error| self.abandon(devices, id, CallEnd::GuestFailed(error.to_string())))
            .is_ok()
    }

    pub fn abandon(&mut self, devices: &mut Devices<Drive>, id: u64, end: CallEnd) {
        let Some(call) = self.calls.remove(&id) else { return };
        if let Some(epoch) = self.epoch {
            let _ = send(devices, epoch, id, [Request::Kill]);
        }
        call.finish(end);
    }

    /// A ping carries the last call's id, so that an answer from before a later call is known.
    pub fn ping(&mut self, devices: &mut Devices<Drive>) -> Result<()> {
        let epoch = self.epoch(devices)?;
        send(devices, epoch, self.last_call, [Request::Ping])
    }

    /// Takes every whole frame that has arrived. A partial one stays in the device, whose state a
    /// checkpoint saves.
    pub fn receive(&mut self, devices: &mut Devices<Drive>) -> Result<()> {
        let broken = |error| ErrorKind::GuestFailed.because(format_args!("the guest sent {error}"));
        let mut taken = 0;
        while let Some((frame, len)) =
            Frame::<Reply>::decode(&devices.channel_received()[taken..], MAX_REPLY)
                .map_err(broken)?
        {
            taken += len;
            self.heard += 1;
            match frame.body {
                // It is true of the guest whichever epoch it was said in.
                Reply::Processes(any) => devices.has_processes = Some(any),
                _ => self.deliver(frame),
            }
        }
        if taken > 0 {
            devices.channel_consume(taken)?;
            // After a boot, the first frame is init's hello.
            self.begin(devices);
        }
        Ok(())
    }

    fn deliver(&mut self, Frame { epoch, call: id, body }: Frame<Reply>) {
        if Some(epoch) != self.epoch {
            return;
        }
        let end = match (body, self.calls.get_mut(&id)) {
            (Reply::Exit(exit), Some(call)) => CallEnd::Exited(exit, call.exceeded),
            (Reply::Failed(why), _) => CallEnd::Refused(why),
            (Reply::Unknown, _) => CallEnd::Unknown,
            (Reply::Stdout(bytes), Some(call)) => {
                return call.append(&bytes, |output| &mut output.stdout);
            }
            (Reply::Stderr(bytes), Some(call)) => {
                return call.append(&bytes, |output| &mut output.stderr);
            }
            (Reply::Offsets(offsets), Some(call)) => return call.output.offsets = Some(offsets),
            (Reply::Frozen, _) if id == self.freezes => return self.freezer = None,
            (Reply::Exceeded(resource), Some(call)) => return call.exceeded = Some(resource),
            (Reply::Credit(bytes), Some(Pending { stream: Some(stream), .. })) => {
                return stream.add_credit(bytes.into());
            }
            (Reply::Pong { busy }, call) => {
                if call.is_none() && id == self.last_call {
                    self.busy = Some(busy);
                }
                return;
            }
            _ => return,
        };
        if let Some(call) = self.calls.remove(&id) {
            call.finish(end);
        }
    }

    pub fn end_all(&mut self, end: &CallEnd) {
        self.freezer = None;
        self.calls.drain().for_each(|(_, call)| call.finish(end.clone()));
    }

    pub fn has_atomic_call(&self) -> bool {
        self.calls.values().any(|call| call.atomic)
    }

    pub fn heard(&self) -> u64 {
        self.heard
    }

    pub fn take_busy(&mut self) -> Option<bool> {
        self.busy.take()
    }
}

impl Pending {
    fn append(&mut self, bytes: &[u8], stream: fn(&mut Output) -> &mut Vec<u8>) {
        let limit = self.limit;
        let append = |output: &mut Output| {
            let kept = stream(output);
            let room = limit - kept.len();
            kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
            output.truncated |= bytes.len() > room;
        };
        match &self.stream {
            // A reader makes room again, but must not get what follows a hole.
            Some(stream) => stream.receive(|unread| {
                if !unread.truncated {
                    append(unread);
                }
            }),
            None => append(&mut self.output),
        }
    }

    fn finish(self, end: CallEnd) {
        // There is room for this one message, and a caller who has gone needs none.
        let _ = self.caller.try_send(Some(Finished { end, output: self.output }));
    }
}

/// Queues all of the requests, or none.
fn send(
    devices: &mut Devices<Drive>,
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
        let mib = MAX_BACKLOG >> 20;
        return Err(ErrorKind::OverBudget
            .because(format_args!("over {mib} MiB of input would be waiting for the guest")));
    }
    devices.channel_send(&bytes).map_err(|error| ErrorKind::GuestFailed.because(error))
}

fn now_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64)
}
