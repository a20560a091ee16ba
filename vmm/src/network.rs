//! A sandbox's way out: its policy, the process that enforces it, and the record of its denials.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, Result, SandboxId, host};
use coppice_devices::UplinkConfig;
use coppice_machine::Machine;
use coppice_uplink::Policy;
use coppice_uplink::link::{self, Denial, Link};
use coppice_vm::Uplink;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::audit::{self, AuditLog};

/// A sandbox may add this many lines to the audit log at once, and then one for each interval.
const BURST: u32 = 100;
const INTERVAL: Duration = Duration::from_secs(1);
const ABSENT: &str = "this monitor has no network: it was started with --no-network, or found no coppice-net beside it that would run";
const ENDED: &str =
    "coppice-net has ended: no sandbox has a network until the monitor is restarted";

/// A running `coppice-net`, which makes sandboxes' connections for a process that may make none.
/// It ends when the last copy of this is dropped.
#[derive(Clone, Debug)]
pub struct NetworkHelper(Arc<OwnedFd>);

impl NetworkHelper {
    /// Runs the program. This must come before [`Confinement::apply`](crate::Confinement::apply).
    pub fn start(program: &Path) -> Result<Self> {
        let start = || {
            let (ours, theirs) = link::pair()?;
            // Its stdout is a pipe that nobody reads, since a jail has no /dev/null.
            Command::new(program).env_clear().stdin(theirs).stdout(Stdio::piped()).spawn()?;
            io::Result::Ok(Self(Arc::new(ours)))
        };
        start().map_err(host(&format!("run {program:?}")))
    }

    /// Its control socket, or why there is none.
    fn control(helper: Option<&Self>) -> Result<&OwnedFd, &'static str> {
        let control = &*helper.ok_or(ABSENT)?.0;
        let hung_up =
            poll(&mut [PollFd::new(control, PollFlags::RDHUP)], Some(&Timespec::default()));
        if hung_up == Ok(1) { Err(ENDED) } else { Ok(control) }
    }
}

/// What a tenant's networks have in common.
pub(crate) struct NetworkHost {
    pub helper: Option<NetworkHelper>,
    pub audit: Arc<AuditLog>,
}

/// It belongs to the sandbox, and outlasts its rollbacks and VMs.
pub(crate) struct Network {
    /// Changed only under the sandbox's state, so that no VM is equipped with an old one.
    pub policy: Mutex<Policy>,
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

impl Uplink for Network {
    fn config(self: Arc<Self>) -> UplinkConfig {
        let policy = self.policy.lock().clone();
        let reporter = self.clone();
        UplinkConfig {
            policy,
            open: Box::new(move || self.open()),
            report: Box::new(move |denial| reporter.report(denial)),
        }
    }
}

impl Network {
    pub fn new(
        host: Arc<NetworkHost>,
        id: SandboxId,
        name: Option<String>,
        policy: Policy,
    ) -> Self {
        Self { policy: policy.into(), id, name, host, quota: Mutex::default() }
    }

    fn open(&self) -> io::Result<Link> {
        let helper = self.host.helper.as_ref().ok_or_else(|| io::Error::other(ABSENT))?;
        Link::open(&helper.0).map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => io::Error::other(ENDED),
            _ => io::Error::other(format!("cannot reach coppice-net: {error}")),
        })
    }

    fn report(&self, denial: Denial) {
        let mut quota = self.quota.lock();
        let now = Instant::now();
        // One lookup is several questions, and one failure often several tries.
        if quota.last.as_ref().is_some_and(|(last, at)| **last == denial && now - *at < INTERVAL) {
            return;
        }
        let full_at = quota.full_at.map_or(now, |at| at.max(now)) + INTERVAL;
        let entry = || {
            let denied = if denial.lookup { "dns" } else { "network" };
            let mut entry = audit::entry(self.id, self.name.as_deref(), denied, &denial.target);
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

impl NetworkHost {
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
