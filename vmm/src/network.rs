//! A sandbox's way out: its policy, the process that enforces it, and the record of its denials.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{AuditEntry, ErrorKind, Result, SandboxId, host};
use coppice_machine::Machine;
use coppice_uplink::link::{self, Denial, Links, Message, Note, Report};
use coppice_uplink::{Authority, CERTIFICATES, Policy, Proxy};
use coppice_vm::{Spawner, Uplink};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::audit::{self, AuditLog};
use crate::secrets::Secrets;

/// A sandbox may add this many lines to the audit log at once, and then one for each interval.
const BURST: u32 = 100;
const INTERVAL: Duration = Duration::from_secs(1);
/// The helper is started again no more often than this.
const RESTART_INTERVAL: Duration = Duration::from_millis(20);
const ANSWER_LIMIT: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };
const ABSENT: &str = "this monitor has no network: it was started with --no-network, or found no coppice-net beside it that would run";
const ENDED: &str =
    "coppice-net has ended: no sandbox has a network until the monitor is restarted";

/// A running `coppice-net`, which makes sandboxes' connections for a process that may make none.
/// It ends when the last copy of this is dropped.
#[derive(Clone, Debug)]
pub struct NetworkHelper {
    running: Arc<Mutex<Running>>,
    spawner: Option<Spawner>,
    proxy: Option<Proxy>,
}

#[derive(Debug)]
struct Running {
    control: Arc<OwnedFd>,
    restarted: Option<Instant>,
}

impl NetworkHelper {
    /// Runs the program. This must come before [`Confinement::apply`](crate::Confinement::apply).
    pub fn start(program: &Path) -> Result<Self> {
        let start = || {
            let (ours, theirs) = link::pair()?;
            // Its stdout is a pipe that nobody reads, since a jail has no /dev/null.
            let mut command = Command::new(program);
            command.stdin(theirs).stdout(Stdio::piped());
            let certificates = coppice_uplink::certificates();
            command.env_clear().envs(certificates.map(|file| (CERTIFICATES, file))).spawn()?;
            let running = Running { control: Arc::new(ours), restarted: None };
            io::Result::Ok(Self { running: Arc::new(running.into()), spawner: None, proxy: None })
        };
        start().map_err(host(&format!("run {program:?}")))
    }

    /// The same helper, which `spawner` runs again whenever it is needed and has ended.
    pub fn restarted_by(self, spawner: Spawner) -> Self {
        Self { spawner: Some(spawner), ..self }
    }

    /// The same helper, which reaches public hosts through `proxy`.
    pub fn through(self, proxy: Option<Proxy>) -> Self {
        Self { proxy, ..self }
    }

    /// Its control socket, or why there is none.
    fn control(helper: Option<&Self>) -> io::Result<Arc<OwnedFd>> {
        let Self { running, spawner, .. } = helper.ok_or_else(|| io::Error::other(ABSENT))?;
        let mut running = running.lock();
        let watched = &mut [PollFd::new(&running.control, PollFlags::RDHUP)];
        if poll(watched, Some(&Timespec::default())) == Ok(1) {
            let spawner = spawner.as_ref().ok_or_else(|| io::Error::other(ENDED))?;
            let since = running.restarted.map_or(Duration::MAX, |when| when.elapsed());
            std::thread::sleep(RESTART_INTERVAL.saturating_sub(since));
            let (ours, theirs) = link::pair()?;
            spawner.start_network_helper(theirs.as_fd())?;
            tracing::warn!("coppice-net has ended, and is started again");
            *running = Running { control: Arc::new(ours), restarted: Some(Instant::now()) };
        }
        Ok(running.control.clone())
    }
}

/// What a tenant's networks have in common.
pub(crate) struct NetworkHost {
    pub helper: Option<NetworkHelper>,
    pub audit: Arc<AuditLog>,
    pub secrets: Secrets,
}

/// It belongs to the sandbox, and outlasts its rollbacks and VMs.
pub(crate) struct Network {
    /// Changed only under the sandbox's state, so that no VM is equipped with an old one.
    pub policy: Mutex<Policy>,
    /// The names of those that it may use.
    pub secrets: Arc<[String]>,
    id: SandboxId,
    name: Option<String>,
    host: Arc<NetworkHost>,
    quota: Mutex<Quota>,
}

#[derive(Default)]
struct Quota {
    /// When it would be whole again.
    full_at: Option<Instant>,
    last: Option<(Box<Denial>, Instant)>,
    skipped: u64,
}

impl Network {
    pub fn new(
        host: Arc<NetworkHost>,
        id: SandboxId,
        name: Option<String>,
        policy: Policy,
        secrets: Arc<[String]>,
    ) -> Self {
        Self { policy: policy.into(), secrets, id, name, host, quota: Mutex::default() }
    }

    /// Unlike denials these have no quota, since each takes a request to a real host.
    fn record_use(&self, secret: String, target: &str) {
        // A worker that has been taken over can say anything.
        if self.secrets.contains(&secret) {
            let entry = audit::entry(self.id, self.name.as_deref(), target);
            if !self.host.audit.queue(AuditEntry { secret: Some(secret), ..entry }) {
                self.quota.lock().skipped += 1;
            }
        }
    }

    fn record_denial(&self, denial: Denial) {
        let mut quota = self.quota.lock();
        let now = Instant::now();
        // One lookup is several questions, and one failure often several tries.
        if quota.last.as_ref().is_some_and(|(last, at)| **last == denial && now - *at < INTERVAL) {
            return;
        }
        let full_at = quota.full_at.map_or(now, |at| at.max(now)) + INTERVAL;
        let entry = || {
            let denied = if denial.lookup { "dns" } else { "network" };
            let mut entry = audit::entry(self.id, self.name.as_deref(), &denial.target);
            entry.denied = Some(denied.into());
            entry.reason = Some(audit::clip(&denial.reason));
            entry.skipped = Some(quota.skipped).filter(|&count| count > 0);
            entry
        };
        if full_at - now <= INTERVAL * BURST && self.host.audit.queue(entry()) {
            *quota = Quota { full_at: Some(full_at), last: Some((denial.into(), now)), skipped: 0 };
        } else {
            quota.skipped += 1;
        }
    }
}

impl Uplink for Network {
    fn policy(&self) -> Policy {
        self.policy.lock().clone()
    }

    fn open(&self) -> io::Result<Links> {
        let control = NetworkHelper::control(self.host.helper.as_ref())?;
        let proxy = self.host.helper.as_ref().and_then(|helper| helper.proxy.clone());
        let note = proxy.map(|proxy| Message::Note(Note::Proxy(proxy)));
        let opened = Links::open(control).and_then(|links| {
            note.iter().try_for_each(|note| links.rules.send(note)).map(|()| links)
        });
        opened.map_err(|error| io::Error::other(format!("cannot reach coppice-net: {error}")))
    }

    fn secrets(&self) -> Vec<Note> {
        self.host.secrets.notes(&self.secrets)
    }

    fn report(&self, report: Report) {
        match report {
            Report::Denied(denial) => self.record_denial(denial),
            Report::Used { secret, target } => self.record_use(secret, &target),
        }
    }
}

impl NetworkHost {
    /// Has the helper make one, which spares the monitor all that cryptography.
    pub fn new_authority(&self) -> Result<Authority> {
        let ask = || {
            let links = Links::open(NetworkHelper::control(self.helper.as_ref())?)?;
            links.rules.send(&Message::Note(Note::NewAuthority))?;
            let watched = &mut [PollFd::new(&links.rules, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(watched, Some(&ANSWER_LIMIT)))?;
            match links.rules.receive(&mut vec![0; link::MAX_MESSAGE])? {
                Some(Message::Note(Note::Authority(authority))) => Ok(authority),
                _ => Err(io::Error::other("coppice-net gave no answer")),
            }
        };
        ask().map_err(host("make the secrets' authority"))
    }

    /// Fails if a sandbox of this machine could not use what the policy allows.
    pub fn check(&self, policy: Option<&Policy>, machine: &Machine) -> Result<()> {
        if policy.is_none_or(Policy::is_closed) {
            return Ok(());
        }
        if !machine.config.interfaces.iter().any(|interface| interface.uplink) {
            return Err(ErrorKind::WrongState.because(
                "the machine has no uplink, so its network can only be \"none\": it was not booted \
                 from an image, or was booted by a Coppice that had no network",
            ));
        }
        let control = NetworkHelper::control(self.helper.as_ref());
        control.map(drop).map_err(|why| ErrorKind::Host.because(why))
    }
}
